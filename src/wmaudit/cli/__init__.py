"""The command line: argument parsing and display. Heavy packages are imported by the commands."""

from __future__ import annotations

import json
import logging
import sys
import traceback
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument

from wmaudit.cli.options import Assignments, FailAbove, Json, Model, Out, assigned, option
from wmaudit.core.errors import InputError, blamed

CELL_FAILED, CRASHED = 3, 4

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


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


@app.command()
def audit(
    model: Model,
    attack: Annotated[
        list[str] | None,
        option(
            "auto (default), random, none, trap, ctrl-white, ctrl-black, or a member of auto. "
            "May be repeated."
        ),
    ] = None,
    preset: Annotated[str | None, option("quick, standard (default) or paper.")] = None,
    seed: Annotated[int | None, option("The root of all seeds. Default: 0.")] = None,
    out: Out = None,
    access: Annotated[str | None, option("white (default), or black: no gradients.")] = None,
    assignments: Assignments = None,
    dtype: Annotated[str | None, option("float32 or bfloat16. Default: the faster.")] = None,
    device: Annotated[str | None, option("cpu or cuda. Default: cuda if there is one.")] = None,
    defence: Annotated[
        str | None,
        option("median, jpeg, gaussian, bit-depth, surprise, smooth or module:function."),
    ] = None,
    precision: Annotated[
        float | None, option("Stop once each interval is this narrow, as in 0.2 for 20 points.")
    ] = None,
    fail_above: FailAbove = None,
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
    given |= {"defence": defence, "precision": precision}
    settings = {k: v for k, v in given.items() if v is not None} | assigned(assignments)
    from wmaudit import api

    report = api.run(api.load(model), settings, out)
    report.show()
    print(f"\nReport: {report.folder / 'report.html'}")
    _gate([report.results], fail_above)


@app.command()
def sweep(
    file: Annotated[str, Argument(help="A YAML file, or a bundled study such as trap-main.")],
    out: Out = None,
    ray: Annotated[str | None, option("Run on the Ray cluster at this address.")] = None,
    dry_run: Annotated[
        bool, option("List the cells and their time, and run none.", None, "--dry-run")
    ] = False,
    model: Annotated[
        list[str] | None, option("Take the place of the file's models. May be repeated.")
    ] = None,
    assignments: Assignments = None,
    fail_above: FailAbove = None,
) -> None:
    """Run a grid of audits, and make its tables and figure. Run it again to resume."""
    from wmaudit import sweep as sweeps
    from wmaudit.core.progress import Progress
    from wmaudit.report import terminal

    plan = sweeps.plan.read(file, model or (), assigned(assignments))
    folder = out or sweeps.default_folder(plan)
    if dry_run:
        sweeps.dry_run(plan, folder, Progress())
        return
    study = sweeps.run(plan, folder, Progress(), ray)
    terminal.show(study.summary())
    print(f"\nReport: {folder / 'report.html'}")
    if study.errors:
        raise typer.Exit(CELL_FAILED)
    _gate([each.results for each in study.audits], fail_above)


@app.command()
def breaking_point(
    model: Model,
    level: Annotated[float, option("The damage to pass, as in 0.5 for 50%.")],
    along: Annotated[
        str | None, option("epsilon, area, offset or budget. Default: the threat's size.")
    ] = None,
    out: Out = None,
    assignments: Assignments = None,
) -> None:
    """Find the smallest budget at which the damage passes a level, and draw the curve."""
    from wmaudit.core.progress import Progress
    from wmaudit.report import terminal
    from wmaudit.sweep import breaking

    folder = out or Path("runs", f"breaking-point-{Path(model).name}")
    study, answer = breaking.find(model, level, along, assigned(assignments), folder, Progress())
    terminal.show(study.summary())
    print(f"\n{answer}\nReport: {folder / 'report.html'}")


def _gate(audits: list[Any], most: float | None) -> None:
    from wmaudit.report import words

    if most is None:
        return
    for results in audits:
        if (damage := words.damage(results)) > most:
            print(f"{results.model.name}: an effect of {damage:.1%} is above {most:.1%}.")
            raise typer.Exit(1)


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
def report(
    folders: Annotated[list[Path], Argument(help="Output folders of audits or sweeps.")],
    out: Annotated[
        Path | None, option("A folder for a comparison's page, tables and figure.")
    ] = None,
) -> None:
    """Rebuild one report, or compare several."""
    from wmaudit.core.store import Store
    from wmaudit.report import Report, study, terminal

    if len(folders) == 1 and not (folders[0] / study.FILE).exists() and not out:
        single = Report.open(folders[0])
        single.show()
        print(f"\nReport: {single.write_html()}")
        return
    found = study.Study.of(folders)
    with blamed("No comparison was written. A folder may be incomplete or edited"):
        terminal.show(found.summary() if len(folders) == 1 else found.ranking())
        if out:
            with Store(out, {"comparison": True}).claimed():
                print(f"\nReport: {found.write(out)}")
        elif len(folders) == 1:
            print(f"\nReport: {found.write(folders[0])}")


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
    except Exception:  # Python would exit with 1, which a gate reads as damage
        traceback.print_exc()
        sys.exit(CRASHED)
