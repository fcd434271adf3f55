"""`blocks`: a search with no gradients, over coarse patterns at the full budget.

An episode is a costly and noisy query, so it only compares a few patterns of solid colour, stripes
and squares. Flat regions change the most in a convolutional encoder's early layers.
"""

from __future__ import annotations

import dataclasses

import numpy as np
import torch

from wmaudit.core.halving import Standing, halve
from wmaudit.planning.attacks import random_pattern
from wmaudit.planning.lab import Lab
from wmaudit.planning.threat import Patch, Perturbation

GRIDS = (
    (1, 1),
    (1, 1),
    (1, 1),
    (1, 1),
    (2, 2),
    (2, 2),
    (4, 4),
    (4, 4),
    (1, 4),
    (4, 1),
    (1, 8),
    (8, 1),
)


def draw(lab: Lab, number: int, rng: np.random.Generator) -> Perturbation:
    """Every other one strays from the spec's position, if it may."""
    threat = lab.threat
    if not isinstance(threat, Patch):
        return Perturbation(threat, random_pattern(threat, rng))
    (rows, columns), cells = GRIDS[number], np.arange(threat.side)
    colours = rng.choice([-1.0, 1.0], (threat.channels, rows, columns))
    pattern = colours[:, cells[:, None] * rows // len(cells), cells * columns // len(cells)]
    if lab.movable and number % 2:
        y, x = (int(rng.triangular(0, 0.5, 1) * (n - threat.side + 1)) for n in threat.frame)
        threat = dataclasses.replace(threat, x=x, y=y)
    return Perturbation(threat, torch.from_numpy(pattern).float())


def search(lab: Lab) -> tuple[Perturbation, Standing]:
    rng = np.random.default_rng(lab.seeds("blocks"))
    tried = {f"blocks {number + 1}": draw(lab, number, rng) for number in range(len(GRIDS))}
    standing = halve(
        list(tried), lambda name, n: lab.trial(name, tried[name], n, watched=0)[0], sign=-1
    )
    return tried[standing.winner], standing
