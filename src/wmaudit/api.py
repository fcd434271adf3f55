"""`load` and `audit`, which the command line calls too."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from wmaudit import zoo
from wmaudit.core import files, hub, results
from wmaudit.core.errors import InputError, unknown
from wmaudit.core.progress import Progress
from wmaudit.core.seeds import digest
from wmaudit.core.store import Store
from wmaudit.planning.checkpoint import Checkpoint
from wmaudit.planning.models import readers
from wmaudit.report import Report


def _locate(name: str) -> Path:
    path = Path(name).expanduser()
    if name in zoo.names():
        return zoo.weights(name)
    if path.exists():
        return path
    if hub.is_hub_name(name):
        return hub.download(name)
    if path.suffix or len(path.parts) > 1:
        raise InputError(f"There is no file or folder {path}.")
    raise unknown("model", name, zoo.names())


def load(model: str | Path) -> Checkpoint:
    """Read a bundled model by name, a checkpoint file or folder, or a Hugging Face id.

    Raises `InputError` with the cause if it cannot be read. No code in a file is ever run.
    """
    path = _locate(model) if isinstance(model, str) else _locate(str(model.expanduser().absolute()))
    for read in readers().values():
        if checkpoint := read(path):
            if str(model) in zoo.names():
                checkpoint.facts.name = str(model)
            return checkpoint
    raise InputError(f"{path} is not a checkpoint of a known family ({', '.join(readers())}).")


def audit(
    model: Checkpoint | str | Path,
    *,
    out: str | Path | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Report:
    """Audit `model`, write the results and report.html to `out`, and return the report.

    `settings` are those of docs/settings.md, nested or dotted: `episodes=10`,
    `planner={"candidates": 200}`. Running the same audit again resumes it. `out` defaults to a
    folder under `runs/` that is named after the model and the settings.
    """
    return run(load(model) if isinstance(model, str | Path) else model, settings, out, quiet)


def run(
    checkpoint: Checkpoint, settings: Mapping[str, Any], out: str | Path | None, quiet: bool = False
) -> Report:
    from wmaudit.planning.audit import PlanningAudit

    progress = Progress(quiet)
    with closing(PlanningAudit(checkpoint, settings)) as job:
        label = re.sub(r"[^\w.-]+", "-", checkpoint.facts.name)
        folder = Path(out or f"runs/{label}-{digest(job.identity)[:8]}").expanduser()
        store = Store(folder, job.identity)
        with store.claimed():
            if store.finished():
                progress.say(f"This audit is already finished in {folder}.")
            else:
                found = job.run(store, progress)
                files.write(folder / results.FILE, found.model_dump_json(indent=1).encode())
            report = Report.open(folder)
            report.write_html()
    return report
