"""Results on a terminal. Everything is printed as plain text, never as markup."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, Group
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from wmaudit.core.results import Results
from wmaudit.report import tables, words

COLOURS = {"weak": "red", "none-found": "green", "withheld": "yellow", "clean": "default"}


def plain(text: str, style: str = "") -> Text:
    return Text(words.printable(text), style)


def grid(header: Sequence[str], rows: Iterable[Sequence[str]], numeric: bool = False) -> Table:
    table = Table(
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
        show_edge=False,
        show_header=any(header),
    )
    for index, title in enumerate(header):
        table.add_column(
            plain(title),
            justify="right" if numeric and index else "left",
            overflow="fold",
            no_wrap=not index,
        )
    for row in rows:
        table.add_row(*map(plain, row))
    return table


def summary(results: Results) -> Group:
    verdict = words.verdict(results)
    notes = [f"Assumed {name}: {value}" for name, value in results.model.assumed.items()]
    notes += [f"Flag: {f.message}" for f in results.flags if f.message not in verdict.sentences]
    parts = [f(results) for f in (tables.main, tables.members, tables.obedience, tables.quality)]
    return Group(
        plain(f"\n{results.model.name} on {words.setting(results)}"),
        *(Padding(grid(*table, numeric=True), (1, 0), expand=False) for table in parts if table[1]),
        plain(verdict.headline, f"bold {COLOURS[verdict.status]}"),
        plain(" ".join(verdict.sentences)),
        *map(plain, words.instruments(results)),
        *(plain(note, "yellow") for note in notes),
    )


def show(*parts: Group | Table | Text) -> None:
    Console(highlight=False).print(*parts)
