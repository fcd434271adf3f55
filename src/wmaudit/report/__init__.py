"""Reports, which are a pure function of a results folder. Nothing here imports torch."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from wmaudit.core import files
from wmaudit.core.errors import blamed
from wmaudit.core.results import FILE, Condition, Flag, Results
from wmaudit.report import terminal, words


@dataclass(frozen=True, repr=False)
class Report:
    """A finished audit and the folder that holds it."""

    folder: Path
    results: Results

    @classmethod
    def open(cls, folder: str | Path) -> Report:
        """From an audit's folder, or its results.json."""
        path = files.typed(folder)
        path = path.parent if path.name == FILE else path
        report = cls(path, Results.read(path))
        with blamed(f"{path / FILE} is incomplete or was edited"):
            terminal.summary(report.results)
        return report

    @property
    def conditions(self) -> dict[str, Condition]:
        return self.results.conditions

    @property
    def flags(self) -> list[Flag]:
        return self.results.flags

    @property
    def verdict(self) -> str:
        return str(words.verdict(self.results))

    def show(self) -> None:
        """Print the table, the verdict and the flags."""
        terminal.show(terminal.summary(self.results))

    def write_html(self) -> Path:
        """Build report.html in the folder."""
        from wmaudit.report import page

        file = self.folder / "report.html"
        with blamed(f"The results or media in {self.folder} are incomplete or were edited"):
            content = page.render(self.results, self.folder).encode()
        files.write(file, content)
        return file

    def __repr__(self) -> str:
        return f"<Report in {self.folder}: {self.verdict}>"
