"""Grids of audits. Each cell is an ordinary audit in a folder of its own, so a sweep resumes."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from wmaudit import api
from wmaudit.core import files, results
from wmaudit.core.errors import InputError
from wmaudit.core.progress import Progress, duration
from wmaudit.core.seeds import digest
from wmaudit.core.store import Store
from wmaudit.report import study
from wmaudit.sweep.plan import Cell, Plan


class Job(NamedTuple):
    cell: Cell
    folder: Path


def finished_in(folder: Path) -> bool:
    return results.finished(folder) and (folder / "report.html").exists()


def failure(error: Exception) -> str:
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


def run_here(jobs: list[Job], work: Path, quiet: bool) -> Iterator[tuple[Job, str | None]]:
    """Each job, with why it failed. A full disk would fail them all, so it stops the sweep."""
    load = lru_cache(1)(api.load)
    for job in jobs:
        try:
            api.run(load(job.cell.model), job.cell.settings, job.folder, quiet, work)
            yield job, None
        except Exception as error:  # one cell's fault, of whatever kind, must not stop the others
            if isinstance(error, OSError) and error.errno == errno.ENOSPC:
                raise
            yield job, failure(error)


def dry_run(plan: Plan, out: Path, progress: Progress) -> None:
    total = 0.0
    for cell in plan.cells:
        if finished_in(out / "cells" / cell.folder()):
            note = "finished"
        elif cell.source:
            note = "one more condition"
        else:
            with closing(api.prepare(api.load(cell.model), cell.settings)) as job:
                seconds, work = job.estimate(Store(out, {}))
            total, note = total + seconds, f"about {duration(seconds)} for {work}"
        progress.say(f"{cell.label}: {note}")
    progress.say(f"Estimated time: about {duration(total)} for {len(plan.cells)} cells.")


def run(plan: Plan, out: Path, progress: Progress, ray: str | None = None) -> study.Study:
    """Transfers come last, since they need the patches of the other cells."""
    entries, folders = list[study.Entry](), dict[str, Path]()
    with Store(out, {"sweep": True}).claimed():
        for stage in (False, True):
            jobs = []
            for cell in (each for each in plan.cells if bool(each.source) == stage):
                if cell.source:
                    patch = folders[cell.source[0]] / "patches" / f"{cell.source[1]}.safetensors"
                    cell = cell._replace(settings=cell.settings | {"patch": str(patch)})
                jobs.append(Job(cell, out / "cells" / cell.folder()))
                folders[cell.label] = jobs[-1].folder
            left = [job for job in jobs if not finished_in(job.folder)]
            errors = {}
            if ray and left:
                from wmaudit.sweep.cluster import run_on_ray

                finished = run_on_ray(left, ray)
            else:
                finished = run_here(left, out / "work", progress.quiet)
            for count, (job, error) in enumerate(
                finished, len(entries) + len(jobs) - len(left) + 1
            ):
                errors[job.folder] = error
                state = f"failed: {error}" if error else "finished"
                progress.say(f"[{count}/{len(plan.cells)}] {job.cell.label} {state}")
            entries += [
                study.Entry(axes=cell.axes, folder=folder.name, error=errors.get(folder))
                for cell, folder in jobs
            ]
        index = study.Index(title=plan.title, cells=entries)
        files.write(out / study.FILE, index.model_dump_json(indent=1).encode())
        found = study.Study.open(out)
        found.write(out)
    return found


def default_folder(plan: Plan) -> Path:
    return Path("runs", f"sweep-{plan.name}-{digest([cell.label for cell in plan.cells])[:8]}")
