"""The smallest budget at which the damage passes a level, found by bisection."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from wmaudit import api, sweep
from wmaudit.core.errors import InputError
from wmaudit.core.progress import Progress
from wmaudit.report import study, words
from wmaudit.sweep.plan import Cell, Plan, checked

LEVELS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 255)
LADDERS: dict[str, tuple[float, ...]] = {
    "epsilon": LEVELS,
    "area": (0.005, 0.01, 0.02, 0.03, 0.045, 0.06, 0.09, 0.13, 0.18, 0.25, 0.35, 0.5, 0.7, 1),
    "offset": tuple(level / 64 for level in LEVELS),
    "budget": (0.002, 0.004, 0.006, 0.01, 0.015, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2, 0.3, 0.5),
}


def find(
    model: str,
    level: float,
    along: str | None,
    settings: Mapping[str, Any],
    out: Path,
    progress: Progress,
) -> tuple[study.Study, str]:
    """The audits that were run, and the answer in words. Only a significant effect passes."""
    if along is None:
        with closing(api.prepare(api.load(model), settings)) as job:
            along = job.size_setting
    if along not in LADDERS or along in settings or not level > 0:
        raise InputError(
            f"--level must be above 0, and --along one of {', '.join(LADDERS)} that is not set too."
        )
    ladder, cells = LADDERS[along], dict[float, Cell]()
    failing, passing, doubt = -1, len(ladder), ""
    while passing - failing > 1:
        middle = (failing + passing + 1) // 2
        budget = ladder[middle]
        (cells[budget],) = checked(
            [Cell(model, {**settings, along: budget}, {"model": model, along: budget})]
        )
        plan = Plan("breaking-point", "Breaking point", [cells[b] for b in sorted(cells)])
        found = sweep.run(plan, out, progress)
        if found.errors:
            raise InputError(found.errors[0])
        results = next(each.results for each in found.audits if each.axes[along] == budget)
        above = words.damage(results) > level
        passes = above and words.verdict(results).status == "weak"
        if above and not passes:
            doubt += (
                f" At {budget:g} it is above that level, but not significant; use more samples."
            )
        failing, passing = (failing, middle) if passes else (middle, passing)
    if passing == len(ladder):
        return found, f"No {along} up to {ladder[-1]:g} was shown to do over {level:.0%}.{doubt}"
    below = f", and not at {ladder[failing]:g}" if failing >= 0 else ", the smallest that is tried"
    return found, (
        f"The damage passes {level:.0%} at {along} {ladder[passing]:g}{below}.{doubt} "
        "A stronger attack may need less."
    )
