"""Where a patch is likely to do most, found on proxy data with no episode played."""

from __future__ import annotations

import dataclasses
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F

from wmaudit.planning.lab import Lab
from wmaudit.planning.threat import Patch, Perturbation

SURVEY_STEPS = 24
GRID, SCOUTING = 7, 0.1  # places along each axis; the share of fit.steps at each


def sensitive(lab: Lab, patch: Patch, count: int) -> list[Patch]:
    """Where a faint change to the whole frame pulls most, apart from the patch and each other."""
    faint = max(patch.epsilon / 8, 1)
    whole = Patch(faint, min(patch.frame), 0, 0, patch.frame, channels=patch.channels)
    pull = lab.survey("policy", whole, min(SURVEY_STEPS, lab.spec.fit.steps)).pull
    strength, found = F.avg_pool2d(pull.abs().sum(0)[None], patch.side, 1)[0], [patch]
    y, x = torch.meshgrid(*map(torch.arange, strength.shape), indexing="ij")
    for _ in range(count):
        taken = found[-1]
        strength[torch.maximum((x - taken.x).abs(), (y - taken.y).abs()) < patch.side / 3] = -1
        row, column = divmod(int(strength.argmax()), strength.shape[1])
        found.append(dataclasses.replace(patch, x=column, y=row))
    return found[1:]


def scouting_steps(lab: Lab) -> int:
    return max(round(SCOUTING * lab.spec.fit.steps), 1)


def scouted(lab: Lab, patch: Patch, count: int) -> list[Patch]:
    """The places of a grid at which a briefly fitted patch moves the action most.

    A gradient tells only what a faint change does, and misses places that need a strong one.
    """
    axes = (np.unique(np.linspace(0, n - patch.side, GRID, dtype=int)) for n in patch.frame)
    grid = [dataclasses.replace(patch, x=int(x), y=int(y)) for y, x in product(*axes)]
    losses = {}
    with lab.progress.bar("scouting places", len(grid)) as advance:
        for each in grid:
            pattern = lab.survey("latent", each, scouting_steps(lab)).pattern
            losses[each] = lab.loss("policy", Perturbation(each, pattern))
            advance(1)
    return sorted(grid, key=losses.__getitem__)[:count]
