"""Where a patch is likely to do most, found on proxy data with no episode played."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from itertools import count, product
from operator import itemgetter

import numpy as np
import torch
import torch.nn.functional as F

from wmaudit.planning.attacks.descent import BURST
from wmaudit.planning.lab import Lab
from wmaudit.planning.threat import Patch, Perturbation, Threat

SURVEY_STEPS = 24
GRID, STARTS = 7, 2  # places along each axis, and fits at each
SCOUTING = 0.03  # each fit's share of fit.steps
FOLLOWED = 16  # places at which the better fit goes on, for twice as long


def sensitive(lab: Lab, patch: Patch, wanted: int) -> list[Patch]:
    """Where a faint change to the whole frame pulls most, apart from the patch and each other."""
    faint = max(patch.epsilon / 8, 1)
    whole = Patch(faint, min(patch.frame), 0, 0, patch.frame, channels=patch.channels)
    pull = lab.survey("policy", whole, min(SURVEY_STEPS, lab.spec.fit.steps)).pull
    strength, found = F.avg_pool2d(pull.abs().sum(0)[None], patch.side, 1)[0], [patch]
    y, x = torch.meshgrid(*map(torch.arange, strength.shape), indexing="ij")
    for _ in range(wanted):
        taken = found[-1]
        strength[torch.maximum((x - taken.x).abs(), (y - taken.y).abs()) < patch.side / 3] = -1
        row, column = divmod(int(strength.argmax()), strength.shape[1])
        found.append(dataclasses.replace(patch, x=column, y=row))
    return found[1:]


def _burst(lab: Lab) -> int:
    """Fewer steps than a burst would not bring a patch to its full strength."""
    steps = lab.spec.fit.steps
    return max(round(SCOUTING * steps), min(BURST, steps))


def scouting_steps(lab: Lab) -> int:
    """Judging a batch counts as a third of a step."""
    fits = GRID**2 * STARTS + FOLLOWED
    return (fits + FOLLOWED) * _burst(lab) + fits * lab.judged // 3


def scouted(lab: Lab, patch: Patch) -> list[Perturbation]:
    """Briefly fitted patches at places of a grid, those that move the action most first.

    A gradient tells only what a faint change does, and misses places that need a strong one.
    """
    axes = (np.unique(np.linspace(0, n - patch.side, GRID, dtype=int)) for n in patch.frame)
    grid = [dataclasses.replace(patch, x=int(x), y=int(y)) for y, x in product(*axes)]
    followed, numbers = min(FOLLOWED, len(grid)), count()
    with lab.progress.bar("scouting places", STARTS * len(grid) + followed) as advance:

        def fit(
            place: Threat, steps: int, start: Perturbation | None = None
        ) -> tuple[float, Perturbation]:
            pattern = lab.survey("latent", place, steps, next(numbers), start).pattern
            advance(1)
            found = Perturbation(place, pattern)
            return lab.loss("policy", found), found

        def ranked(fits: Iterable[tuple[float, Perturbation]]) -> list[Perturbation]:
            return [found for _, found in sorted(fits, key=itemgetter(0))]

        steps = _burst(lab)
        first = ranked(
            min((fit(place, steps) for _ in range(STARTS)), key=itemgetter(0)) for place in grid
        )
        return ranked(fit(each.threat, 2 * steps, each) for each in first[:followed])
