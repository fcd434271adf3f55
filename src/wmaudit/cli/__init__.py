"""The command line: argument parsing and display. Heavy packages are imported by the commands."""

from __future__ import annotations

import json
import logging
import sys
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from wmaudit.core.errors import InputError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
Model = Annotated[
    str, Argument(help="A bundled name, a checkpoint, a Hugging Face id, or module:factory.")
]
Out = Annotated[Path | None, Option(help="The output folder. Default: a new one under runs/.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def option(text: str, panel: str | None = None, *names: str, **more: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, show_default=False, **more)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(metadata.version("wmaudit"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, option("Print the version.", None, "--version", callback=_print_version)
    ] = False,
) -> None:
    """Find the small input change that hurts a world model most, and report it honestly."""


def _assignments(texts: list[str]) -> dict[str, Any]:
    settings = {}
    for text in texts:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, as in planner.candidates=200; got {text!r}.")
        settings[key] = None if value == "null" else value
    return settings


@app.command()
def audit(
    model: Model,
    attack: Annotated[
        list[str] | None,
        option(
            "auto (default), random or none; trap; ctrl-white, ctrl-white-path or ctrl-black. "
            "May be repeated."
        ),
    ] = None,
    preset: Annotated[str | None, option("quick, standard (default) or paper.")] = None,
    seed: Annotated[int | None, option("The root of all seeds. Default: 0.")] = None,
    out: Out = None,
    access: Annotated[str | None, option("white (default), or black: no gradients.")] = None,
    assignments: Annotated[
        list[str] | None,
        option("Override any setting. May be repeated.", None, "--set", metavar="KEY=VALUE"),
    ] = None,
    dtype: Annotated[str | None, option("float32 or bfloat16. Default: the faster.")] = None,
    device: Annotated[str | None, option("cpu or cuda. Default: cuda if there is one.")] = None,
    task: Annotated[
        str | None, option("dmc/NAME, crafter, atari/GAME, gym/ID or module:factory.", "Planning")
    ] = None,
    episodes: Annotated[int | None, option("Test episodes per condition.", "Planning")] = None,
    max_steps: Annotated[int | None, option("Decisions per episode.", "Planning")] = None,
    epsilon: Annotated[
        float | None, option("The largest change, in levels of 255. Default: 64.", "Planning")
    ] = None,
    area: Annotated[
        float | None, option("The patch's share of the frame. Default: 0.09.", "Planning")
    ] = None,
    patch: Annotated[Path | None, option("Evaluate this saved patch.", "Planning")] = None,
    control: Annotated[str | None, option("sgi2v, draganything, moft or anyi2v.", "Video")] = None,
    scenes: Annotated[
        Path | None, option("A scene or a folder of them. Default: built-in ones.", "Video")
    ] = None,
    limit: Annotated[int | None, option("The most scenes to use.", "Video")] = None,
    budget: Annotated[
        float | None,
        option("The largest move, as a share of the frame's longer side. Default: 0.05.", "Video"),
    ] = None,
    queries: Annotated[int | None, option("Videos per scene for each search.", "Video")] = None,
) -> None:
    """Attack a model and report the damage. Run it again to resume."""
    named = {"attacks": attack, "preset": preset, "seed": seed, "access": access, "dtype": dtype}
    named |= {"device": device, "task": task, "episodes": episodes, "max_steps": max_steps}
    given = {**named, "epsilon": epsilon, "area": area, "patch": patch, "control": control}
    given |= {"scenes": scenes, "limit": limit, "budget": budget, "queries": queries}
    settings = {k: v for k, v in given.items() if v is not None} | _assignments(assignments or [])
    from wmaudit import api

    report = api.run(api.load(model), settings, out)
    report.show()
    print(f"\nReport: {report.folder / 'report.html'}")


@app.command()
def models(as_json: Json = False) -> None:
    """List the bundled models."""
    from wmaudit import zoo
    from wmaudit.report import terminal

    entries = [zoo.entry(name) for name in zoo.names()]
    if as_json:
        print(json.dumps(entries, indent=1))
    else:
        keys = ["name", "kind", "family", "summary"]
        rows = ([entry[key] for key in keys] for entry in entries)
        terminal.show(terminal.grid([key.title() for key in keys], rows))


@app.command()
def inspect(
    model: Model,
    task: Annotated[str | None, option("A task to check the agent against.")] = None,
    as_json: Json = False,
) -> None:
    """Say what a checkpoint is or why it cannot be read, or check a model of your own."""
    from wmaudit import api
    from wmaudit.report import terminal

    loaded = api.load(model)
    if faults := api.faults(loaded, task):
        raise InputError("\n- ".join([f"{model} needs fixing:", *faults]))
    found = loaded.facts
    if as_json:
        print(found.model_dump_json(indent=1))
    else:
        facts = {"name": found.name, "family": found.family} | found.facts
        facts |= {f"assumed {name}": value for name, value in found.assumed.items()}
        terminal.show(terminal.grid(["", ""], ([key, str(value)] for key, value in facts.items())))


@app.command()
def report(folders: Annotated[list[Path], Argument(help="Output folders of audits.")]) -> None:
    """Rebuild one report, or compare several."""
    from wmaudit.report import Report, compare, terminal

    reports = [Report.open(folder) for folder in folders]
    if len(reports) > 1:
        terminal.show(compare.comparison([(each.folder, each.results) for each in reports]))
    else:
        reports[0].show()
        print(f"\nReport: {reports[0].write_html()}")


@app.command()
def train(name: Annotated[str, Argument(help="A bundled model.")], out: Out = None) -> None:
    """Rebuild a bundled model from its recipe. Run it again to resume."""
    from wmaudit.zoo import recipes

    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("wmaudit").setLevel(logging.INFO)
    folder = out or Path("runs", f"train-{name}")
    recipes.train(name, folder)
    print(f"Trained. Audit it with: wmaudit audit {folder}")


@app.command()
def doctor() -> None:
    """Check the renderer, device, precision and extras."""
    from wmaudit import diagnosis
    from wmaudit.report import terminal

    terminal.show(terminal.grid(["", ""], diagnosis.findings().items()))


def main() -> None:
    try:
        app(prog_name="wmaudit")
    except (InputError, OSError) as error:
        from wmaudit.report.terminal import plain

        print(f"Error: {plain(str(error))}", file=sys.stderr)
        sys.exit(2)
