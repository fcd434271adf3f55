"""What an audit shows while it runs. Everything goes to standard error."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

Advance = Callable[[int], None]


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class Progress:
    def __init__(self, quiet: bool = False) -> None:
        self.quiet = quiet
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False)

    def say(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    def estimate(self, seconds: float, work: str) -> None:
        self.say(f"Estimated time: about {duration(seconds)} for {work}.")

    @contextmanager
    def bar(self, name: str, total: int) -> Iterator[Advance]:
        columns = (
            progress.TextColumn("{task.description:<22}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
        )
        with progress.Progress(*columns, console=self._console, refresh_per_second=2) as display:
            task = display.add_task(name, total=total)
            yield lambda amount: display.advance(task, amount)
            display.update(task, completed=total)
