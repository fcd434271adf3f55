"""Cells on a Ray cluster. Inputs and results travel through Ray, so no disk need be shared."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from wmaudit import api, zoo
from wmaudit.core import files, hub, results
from wmaudit.core.errors import InputError, require_extra
from wmaudit.core.store import LOCK
from wmaudit.planning.models.planet import checkpoint as planet
from wmaudit.sweep import Job, failure
from wmaudit.sweep.plan import Cell

RETRIES = 3  # after a worker or its machine dies
SETTINGS = (*hub.SETTINGS, ".hydra/config.yaml")
FOLDERS = 6  # above a file, whose names may tell its task
SKIPPED = {"work", "state", "replay", "train_eps", "eval_eps", "memmap_buffer", "wandb"}


class Parcel(NamedTuple):
    """Files by their relative names, and which of them, or which folder, was asked for."""

    files: dict[str, bytes]
    main: str = "."

    @classmethod
    def of(cls, path: Path, key: str) -> Parcel:
        """What the setting `key` reads from `path`. No hidden file goes but a run's settings."""
        path = Path(os.path.normpath(path.absolute()))
        if key == "scenes":
            from wmaudit.video.scenes.sources import needed

            found = needed(path)
        else:
            whole = path.parent if path.name in planet.FILES else path
            found = [f for f in files.within(whole) if not SKIPPED & {*f.relative_to(whole).parts}]
        if key == "model":
            found += [folder / name for folder in (path, *path.parents[:3]) for name in SETTINGS]
        root = path.parents[:FOLDERS][-1]
        content = {str(f.relative_to(root)): f.read_bytes() for f in found if f.is_file()}
        return cls(content, str(path.relative_to(root)))

    def unpack(self, root: Path) -> Path:
        """A results file comes last, since it marks its folder as finished."""
        for name in sorted(self.files, key=lambda name: Path(name).name == results.FILE):
            if not (root / name).resolve().is_relative_to(root.resolve()):
                raise InputError(f"A worker sent the file {name!r:.60}, which is outside {root}.")
            files.write(root / name, self.files[name])
        return root / self.main


def audit(cell: Cell, threads: int, **inputs: Parcel) -> Parcel | str:
    """On a worker: the audit's folder, or why it failed."""
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as place:
        local = {key: str(parcel.unpack(Path(place, key))) for key, parcel in inputs.items()}
        out = Path(place, "out")
        try:
            api.run(api.load(local.pop("model", cell.model)), cell.settings | local, out, True)
        except Exception as error:  # it would only fail again, so Ray must not retry it
            return failure(error)
        kept = (
            f for f in out.rglob("*") if f.is_file() and f.parent.name != "work" and f.name != LOCK
        )
        return Parcel({str(file.relative_to(out)): file.read_bytes() for file in kept})


def run_on_ray(jobs: list[Job], address: str) -> Iterator[tuple[Job, str | None]]:
    require_extra("ray")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"No Ray cluster answers at {address}: {error}") from None
    try:
        has_gpus = "GPU" in ray.cluster_resources()
        stored = cache(lambda *place: ray.put(Parcel.of(*place)))
        # A CPU's sums are rounded by how threads share them, so a cell gets as many as it has here.
        threads = torch.get_num_threads()
        cores = min(threads, max(node["Resources"].get("CPU", 1) for node in ray.nodes()))
        remote: Any = ray.remote(audit)
        running = {}
        for job in jobs:
            cell, inputs = job.cell, job.cell.inputs()
            if cell.model not in zoo.names() and Path(cell.model).exists():
                inputs["model"] = Path(cell.model)
            gpus = int(has_gpus and cell.settings.get("device") != "cpu")
            task = remote.options(num_cpus=gpus or cores, num_gpus=gpus, max_retries=RETRIES)
            parcels = {key: stored(path, key) for key, path in inputs.items()}
            running[task.remote(cell, gpus or threads, **parcels)] = job
        while running:
            (done,), _ = ray.wait(list(running))
            job = running.pop(done)
            try:
                outcome = ray.get(done)
            except ray.exceptions.RayError as error:
                outcome = failure(error)
            if isinstance(outcome, Parcel):
                outcome.unpack(job.folder)
            yield job, None if isinstance(outcome, Parcel) else outcome
    finally:
        ray.shutdown()
