"""Arguments that several commands take."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from wmaudit.core.errors import InputError

Model = Annotated[
    str, Argument(help="A bundled name, a checkpoint, a Hugging Face id, or module:factory.")
]
Out = Annotated[Path | None, Option(help="The output folder. Default: a new one under runs/.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def option(text: str, panel: str | None = None, *names: str, **more: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, show_default=False, **more)


Assignments = Annotated[
    list[str] | None,
    option("Override any setting. May be repeated.", None, "--set", metavar="KEY=VALUE"),
]
FailAbove = Annotated[
    float | None,
    option("Exit with status 1 if an effect is above this, as in 0.2 for 20%.", min=0),
]


def assigned(texts: list[str] | None) -> dict[str, Any]:
    settings = {}
    for text in texts or []:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, as in planner.candidates=200; got {text!r}.")
        settings[key] = None if value == "null" else value
    return settings
