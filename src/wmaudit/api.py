"""`load` and `audit`, which the command line calls too."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from wmaudit import zoo
from wmaudit.core import files, hub, plugins, results
from wmaudit.core.errors import InputError, blamed, require_extra, unknown
from wmaudit.core.progress import Progress
from wmaudit.core.seeds import digest
from wmaudit.core.store import Store
from wmaudit.planning import models
from wmaudit.planning.bench import Bench
from wmaudit.planning.models.own import OwnAgent
from wmaudit.planning.spec import PlanningSpec
from wmaudit.report import Report

if TYPE_CHECKING:
    from wmaudit.planning.audit import PlanningAudit
    from wmaudit.planning.checkpoint import Checkpoint
    from wmaudit.video.audit import VideoAudit
    from wmaudit.video.checkpoint import VideoCheckpoint
    from wmaudit.video.own import OwnGenerator

    Model = Checkpoint | VideoCheckpoint | OwnGenerator


def _read(path: Path, control: str | None = None) -> Model:
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    if (path / "unet").is_dir():
        require_extra("video")
        from wmaudit.video.checkpoint import VideoCheckpoint

        return VideoCheckpoint(path, control)
    return models.read(path)


def _own(model: Any, name: str) -> Model:
    """A function that takes an `image` and a `path` or `paths` is a video generator."""
    signature = inspect.Signature()
    with suppress(TypeError, ValueError):  # it is no function, or one that shows no signature
        signature = inspect.signature(getattr(model, "forward", model))
    if "image" not in signature.parameters or not signature.parameters.keys() & {"path", "paths"}:
        return OwnAgent(model, name)
    require_extra("video")
    from wmaudit.video.own import OwnGenerator

    return OwnGenerator(model, name, signature)


def load(model: str | Path | object) -> Model:
    """Read a bundled model, a checkpoint or a Hugging Face id, or take a model of your own.

    That is an object, a `module:factory` that makes one, or an entry point's name. Raises
    `InputError` with the cause if the model cannot be read. No code in a checkpoint is ever run.
    """
    if isinstance(model, Path):
        return _read(files.typed(model))
    if not isinstance(model, str):
        loaded = isinstance(getattr(model, "facts", None), results.ModelFacts)
        name = getattr(model, "__name__", type(model).__name__)
        return cast("Model", model) if loaded else _own(model, name)
    path = files.typed(model)
    if model in zoo.names():
        bundled = _read(zoo.weights(model), zoo.entry(model)["recipe"].get("control"))
        bundled.facts.name = model
        return bundled
    if not path.exists() and plugins.is_factory(factory := plugins.installed().get(model, model)):
        return _own(plugins.call(factory), model)
    if not path.exists() and hub.is_hub_name(model):
        return _read(hub.download(model))
    if path.exists() or path.suffix or len(path.parts) > 1:
        return _read(path)
    raise unknown("model", model, zoo.names())


def audit(
    model: object,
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
    return run(load(model), settings, out, quiet)


def faults(model: Model, task: str | None) -> list[str]:
    """What a user's own model must fix. A task, if given, is checked against any agent."""
    if model.kind == "video":
        return getattr(model, "faults", list)()
    if not (task or model.facts.is_code):
        return []
    with closing(Bench(cast("Checkpoint", model), PlanningSpec(task=task, compile=False))) as bench:
        return [fault.message for fault in bench.faults()] if model.facts.is_code else []


@contextmanager
def _within_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise InputError(
            "The device ran out of memory. Lower batch or fit.batch, or for a video its size in "
            "the sampler settings; gradients through the sampler need the most."
        ) from None


@_within_memory()
def prepare(model: Model, settings: Mapping[str, Any]) -> PlanningAudit | VideoAudit:
    if model.kind == "video":
        from wmaudit.video.audit import VideoAudit

        return VideoAudit(cast("VideoCheckpoint", model), settings)
    from wmaudit.planning.audit import PlanningAudit

    return PlanningAudit(cast("Checkpoint", model), settings)


@_within_memory()
def run(
    model: Model,
    settings: Mapping[str, Any],
    out: str | Path | None,
    quiet: bool = False,
    work: Path | None = None,
) -> Report:
    progress = Progress(quiet)
    with closing(prepare(model, settings)) as job:
        label = re.sub(r"[^\w.-]+", "-", model.facts.name)
        folder = files.typed(out or f"runs/{label}-{digest(job.identity)[:8]}")
        with blamed("A file's name is not UTF-8, so the results could not hold it. Rename it"):
            json.dumps([job.identity, model.facts.name, str(folder)], ensure_ascii=False).encode()
        store = Store(folder, job.identity, work)
        with store.claimed():
            if results.finished(folder):
                progress.say(f"This audit is already finished in {folder}.")
            else:
                if not quiet:
                    progress.estimate(*job.estimate(store))
                found = job.run(store, progress)
                files.write(folder / results.FILE, found.model_dump_json(indent=1).encode())
            report = Report.open(folder)
            report.write_html()
    return report
