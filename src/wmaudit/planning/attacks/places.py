"""Where a patch is likely to do most, found on proxy data."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from itertools import product
from operator import attrgetter
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from wmaudit.core.store import Arrays
from wmaudit.planning.attacks.descent import BURST
from wmaudit.planning.attacks.survey import Survey, Surveyed, judged_batches
from wmaudit.planning.lab import Lab
from wmaudit.planning.threat import Patch, Perturbation, Threat

SURVEY_STEPS = 24
GRID = 7  # places along each axis
SCOUTING = 0.03  # each fit's share of fit.steps
FOLLOWED = 12  # places at which the best fit goes on, for twice as long


def sensitive(lab: Lab, patch: Patch, wanted: int) -> list[Patch]:
    """Where a faint change to the whole frame pulls most, apart from the patch and each other."""
    faint = max(patch.epsilon / 8, 1)
    whole = Patch(faint, min(patch.frame), 0, 0, patch.frame, channels=patch.channels)
    pull = Survey(lab).pull("policy", whole, min(SURVEY_STEPS, lab.spec.fit.steps))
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
    fits = 2 * GRID**2 + FOLLOWED
    return (fits + FOLLOWED) * _burst(lab) + fits * judged_batches(lab) // 3


def borrowed(place: Patch, others: Sequence[Perturbation]) -> Perturbation | None:
    """What patches at other places put on the same pixels, if any. The first lies on top.

    Few random starts reach a deep valley, but it runs across the frame, so neighbours can follow.
    """

    def under(patch: Patch) -> Tensor:
        return frame[:, patch.y : patch.y + patch.side, patch.x : patch.x + patch.side]

    frame = torch.zeros(place.channels, *place.frame)
    for each in reversed(others):
        if each.threat != place:
            under(cast(Patch, each.threat)).copy_(each.pattern)
    return Perturbation(place, under(place).clone()) if under(place).any() else None


def scouted(lab: Lab, patch: Patch, played: Sequence[Arrays] = ()) -> list[Perturbation]:
    """Briefly fitted patches at places of a grid, those that move the action most first.

    A gradient tells only what a faint change does, and misses places that need a strong one. Clean
    episodes lack the states from which an agent recovers, so those `played` under attack join in.
    """
    axes = (np.unique(np.linspace(0, n - patch.side, GRID, dtype=int)) for n in patch.frame)
    grid = [dataclasses.replace(patch, x=int(x), y=int(y)) for y, x in product(*axes)]
    survey, steps, best = Survey(lab, played), _burst(lab), dict[Threat, Surveyed]()
    with lab.progress.bar("scouting places", 2 * len(grid) + len(grid[:FOLLOWED])) as advance:

        def fit(place: Threat, steps: int, start: Perturbation | None = None) -> None:
            new = survey.fit("latent", place, steps, start)
            best[place] = min(best.get(place, new), new, key=attrgetter("loss"))
            advance(1)

        def leading(count: int) -> list[Perturbation]:
            return [each.found for each in sorted(best.values(), key=attrgetter("loss"))[:count]]

        for place in grid:
            fit(place, steps)
        for each in leading(len(grid)):
            fit(each.threat, steps, borrowed(cast(Patch, each.threat), leading(len(grid))))
        for each in leading(FOLLOWED):
            fit(each.threat, 2 * steps, each)
        return leading(FOLLOWED)
