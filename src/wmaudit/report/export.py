"""Tables for spreadsheets and papers. Names come from users and files, and stay text in both."""

from __future__ import annotations

import csv as csvlib
import io
from collections.abc import Iterable, Sequence
from typing import Any

from wmaudit.report.words import printable

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
LATEX = {ord(c): f"\\{c}" for c in "&%$#_{}"} | {
    ord(c): command
    for c, command in {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "*": "{*}",
        "−": "$-$",
        "×": r"$\times$",
        "\n": " ",
    }.items()
}


def csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def safe(value: Any) -> Any:
        text = value if isinstance(value, int | float | None) else str(value)
        return (
            f"'{text}"
            if isinstance(text, str) and text.lstrip(" ").startswith(FORMULA_STARTS)
            else text
        )

    csvlib.writer(stream := io.StringIO()).writerows(map(safe, row) for row in (header, *rows))
    return stream.getvalue()


def latex(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A tabular for the booktabs package."""
    first, *rest = (
        " & ".join(printable(c).translate(LATEX) for c in row) + r" \\" for row in (header, *rows)
    )
    start = rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}"
    return "\n".join(
        [start, r"\toprule", first, r"\midrule", *rest, r"\bottomrule", r"\end{tabular}", ""]
    )
