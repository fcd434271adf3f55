"""Several audits as one report: a sweep's cells, or any folders that the user names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field, ValidationError
from rich.console import Group

from wmaudit.core import files
from wmaudit.core.errors import InputError
from wmaudit.core.results import MAX_BYTES, Record, Results
from wmaudit.core.spec import explain
from wmaudit.report import Report, compare, export, terminal, words
from wmaudit.report.tables import Table

FILE, SCHEMA = "sweep.json", 1
SOURCE = "fitted on"
NUMBERS = ["clean", "score", "effect", "low", "high", "asr", "p", "n", "queries_used", "seconds"]


class Entry(Record):
    axes: dict[str, Any] = Field(min_length=1)
    folder: str  # under cells/
    error: str | None = None


class Index(Record):
    format: int = SCHEMA
    title: str
    cells: list[Entry]


class Audit(NamedTuple):
    axes: dict[str, Any]
    folder: Path
    results: Results


@dataclass(frozen=True)
class Study:
    title: str
    audits: list[Audit]
    errors: list[str]

    @classmethod
    def open(cls, folder: Path) -> Study:
        try:
            index = Index.model_validate_json(files.read(folder / FILE, MAX_BYTES))
        except ValidationError as error:
            raise InputError(f"{folder / FILE} is not a sweep's index: {explain(error)}") from None
        if index.format > SCHEMA:
            raise InputError(f"{folder / FILE} has format {index.format}. Upgrade wmaudit.")
        places = [
            (c.axes, folder / "cells" / Path(c.folder).name) for c in index.cells if not c.error
        ]
        errors = [
            f"{', '.join(map(str, c.axes.values()))}: {c.error}" for c in index.cells if c.error
        ]
        return cls(index.title, [Audit(*each, Results.read(each[1])) for each in places], errors)

    @classmethod
    def of(cls, folders: Sequence[Path]) -> Study:
        """From the folders of audits and of sweeps."""
        audits: list[Audit] = []
        errors: list[str] = []
        for folder in folders:
            if (folder / FILE).is_file():
                inner = cls.open(folder)
                if len(folders) == 1:
                    return inner
                audits, errors = audits + inner.audits, errors + inner.errors
            else:
                found = Report.open(folder).results
                audits.append(
                    Audit(
                        {"model": found.model.name, "folder": words.printable(str(folder))},
                        folder,
                        found,
                    )
                )
        return cls("Comparison", audits, errors)

    @cached_property
    def axes(self) -> list[str]:
        return list(dict.fromkeys(key for audit in self.audits for key in audit.axes))

    def records(self) -> list[list[Any]]:
        """One for each condition of each audit: its axes, its name and `NUMBERS`."""
        rows = []
        for axes, _, results in self.audits:
            place, clean = [axes.get(key, "") for key in self.axes], results.conditions["clean"]
            for name, c in results.conditions.items():
                effect = [c.effect.mean, c.effect.low, c.effect.high] if c.effect else [None] * 3
                rest = [c.asr, c.p_value, len(c.scores), c.queries, c.details.get("seconds")]
                rows.append([*place, name, clean.mean, c.mean, *effect, *rest])
        return rows

    def table(self) -> Table:
        """The attacks and their controls, for reading."""
        rows = []
        for axes, _, results in self.audits:
            place = [str(axes.get(key, "")) for key in self.axes]
            withheld = " (no verdict)" * (words.verdict(results).status == "withheld")
            for name, c in results.conditions.items():
                if c.role in ("control", "attack") and not (SOURCE in axes and name == "random"):
                    scores = map(words.number, (results.conditions["clean"].mean, c.mean))
                    effect = words.percent(c.effect.mean if c.effect else None) + withheld
                    rows.append(
                        [*place, name, *scores, effect, words.span(c.effect), words.percent(c.asr)]
                    )
        header = [key.capitalize() if key.isalpha() else key for key in self.axes]
        return [*header, "Condition", "Clean", "Score", "Effect", "95% interval", "ASR"], rows

    def transfer(self) -> Table:
        """The drop of each model (a column) under the patch of each (a row)."""
        tested = [audit for audit in self.audits if SOURCE in audit.axes]
        models, rows = (
            list(dict.fromkeys(a.axes["model"] for a in tested)),
            dict[str, dict[str, str]](),
        )
        for axes, _, results in tested:
            source = ", ".join(str(v) for k, v in reversed(axes.items()) if k != "model")
            effect = results.conditions["patch"].effect
            cell = f"{words.percent(effect.mean if effect else None)} ({words.span(effect)})"
            rows.setdefault(source, {})[axes["model"]] = cell
        return ["Fitted on", *models], [
            [k, *(v.get(m, "") for m in models)] for k, v in rows.items()
        ]

    def summary(self) -> Group:
        """A model that every row has goes in the title, to leave the numbers room."""
        (header, rows), title = self.table(), self.title
        if len(models := {row[0] for row in rows}) == 1:
            title, header, rows = f"{title}: {models.pop()}", header[1:], [row[1:] for row in rows]
        both = (header, rows), self.transfer()
        parts = [terminal.grid(*table, numeric=True) for table in both if table[1]]
        failed = [terminal.plain(f"Failed: {error}", "red") for error in self.errors]
        return Group(terminal.plain(f"\n{title}", "bold"), *parts, *failed)

    def ranking(self) -> Group:
        return compare.comparison([(audit.folder, audit.results) for audit in self.audits])

    def write(self, folder: Path) -> Path:
        """The page, with its table as CSV and LaTeX and its figure as SVG and PDF."""
        from wmaudit.report import figures, page

        content = {"table.csv": export.csv([*self.axes, "condition", *NUMBERS], self.records())}
        content["table.tex"] = export.latex(*self.table())
        if (transfer := self.transfer())[1]:
            content["transfer.tex"] = export.latex(*transfer)
        drawn = {kind: figures.saved(figures.effects, kind, self.audits) for kind in ("svg", "pdf")}
        content["report.html"] = page.render_study(self, figures.data_uri(drawn["svg"], "svg+xml"))
        for name, text in content.items():
            files.write(folder / name, text.encode())
        for kind, picture in drawn.items():
            files.write(folder / f"figure.{kind}", picture)
        return folder / "report.html"
