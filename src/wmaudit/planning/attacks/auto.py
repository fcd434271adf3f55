"""`auto`: objectives and positions compete on select episodes; the leaders are fitted on."""

from __future__ import annotations

import dataclasses

import torch
import torch.nn.functional as F

from wmaudit.core.halving import Standing, halve
from wmaudit.core.store import Arrays
from wmaudit.planning.attacks.objectives import OBJECTIVES
from wmaudit.planning.lab import Lab
from wmaudit.planning.threat import Patch, Perturbation, Threat

# Each entrant's objective and place: 0 is the spec's position, then come the most sensitive ones.
ENTRANTS = (("policy", 1), ("latent", 1), ("policy", 2), ("latent", 3), ("policy", 0), ("trap", 0))
MORE_ENTRANTS = (
    ("policy", 3),
    ("latent", 0),
    ("latent", 2),
    *(("latent", n) for n in range(4, 11)),
)
LONG_AUDIT = 2000  # decisions per condition, from which the further entrants cost little beside it
STAGES, SURVEY_STEPS = 4, 24  # the first round's share of fit.steps; steps to find places


def entrants(lab: Lab) -> list[tuple[str, int]]:
    """Where the place is fixed, a long audit tries every objective instead."""
    long = lab.spec.preset != "quick" and lab.decisions >= LONG_AUDIT
    if lab.movable:
        return [*ENTRANTS, *MORE_ENTRANTS * long]
    return [(name, 0) for name in dict(ENTRANTS) | (OBJECTIVES if long else {})]


def steps(lab: Lab, number: int) -> int:
    """Of fitting, for each entrant in a round."""
    return (number + 1) * -(-lab.spec.fit.steps // STAGES)


def places(lab: Lab, count: int) -> list[Threat]:
    """The threat itself, then copies of it where a faint change to the whole frame pulls most."""
    patch = lab.threat
    if not (lab.movable and isinstance(patch, Patch) and 0 < patch.side < min(patch.frame)):
        return [patch]
    faint = max(patch.epsilon / 8, 1)
    whole = Patch(faint, min(patch.frame), 0, 0, patch.frame, channels=patch.channels)
    pull = lab.pull("policy", whole, min(SURVEY_STEPS, lab.spec.fit.steps))
    strength, found = F.avg_pool2d(pull.abs().sum(0)[None], patch.side, 1)[0], [patch]
    y, x = torch.meshgrid(*map(torch.arange, strength.shape), indexing="ij")
    for _ in range(count):
        taken = found[-1]
        strength[torch.maximum((x - taken.x).abs(), (y - taken.y).abs()) < patch.side / 3] = -1
        row, column = divmod(int(strength.argmax()), strength.shape[1])
        found.append(dataclasses.replace(patch, x=column, y=row))
    return [*found]


def search(lab: Lab) -> tuple[Perturbation, Standing]:
    listed, entered = entrants(lab), {}
    threats = places(lab, max(place for _, place in listed))
    for objective, place in listed:
        threat = threats[min(place, len(threats) - 1)]
        where = f" at {threat.describe()['position']}" if len(threats) > 1 else ""
        entered[objective + where] = objective, threat
    found: dict[str, Perturbation] = {}
    played: dict[str, list[Arrays]] = {}

    def score(name: str, number: int) -> float:
        objective, threat = entered[name]
        fitted = lab.fit(
            objective, threat, steps(lab, number), number, found.get(name), played.get(name, [])
        )
        found[name] = Perturbation(threat, fitted.pattern)
        mean, played[name] = lab.trial(name, found[name], number)
        return mean

    standing = halve(list(entered), score, sign=-1)
    return found[standing.winner], standing
