"""`auto`: objectives and positions compete on select episodes; the leaders are fitted on."""

from __future__ import annotations

from typing import NamedTuple

from wmaudit.core.halving import Standing, fields, halve
from wmaudit.core.store import Arrays
from wmaudit.planning.attacks import places
from wmaudit.planning.attacks.objectives import OBJECTIVES
from wmaudit.planning.lab import Lab
from wmaudit.planning.threat import Patch, Perturbation, Threat

# Each entrant's objective and place. 0 is the spec's position; the sensitive places follow it.
ENTRANTS = (("policy", 1), ("latent", 1), ("policy", 2), ("latent", 3), ("policy", 0), ("trap", 0))
SENSITIVE = 3
SCOUTED = ("latent", "policy") * 5  # the objectives with which the best scouted patches go on
LONG_AUDIT = 2000  # decisions per condition, from which the further entrants cost little beside it
STAGES = 4  # the first round's fitting is this share of fit.steps


class Entrant(NamedTuple):
    objective: str
    threat: Threat
    start: Perturbation | None = None


def _is_long(lab: Lab) -> bool:
    return lab.spec.preset != "quick" and lab.decisions >= LONG_AUDIT


def _roaming(lab: Lab) -> Patch | None:
    patch = lab.threat
    if lab.movable and isinstance(patch, Patch) and 0 < patch.side < min(patch.frame):
        return patch
    return None


def _scouts(lab: Lab) -> bool:
    return bool(_roaming(lab)) and _is_long(lab)


def _objectives(lab: Lab) -> list[str]:
    """The entrants where the place is fixed. A long audit then tries every objective."""
    return list(dict(ENTRANTS) | (OBJECTIVES if _is_long(lab) else {}))


def _steps(lab: Lab, number: int) -> int:
    """Of fitting, for each entrant in a round."""
    return (number + 1) * -(-lab.spec.fit.steps // STAGES)


def effort(lab: Lab) -> tuple[list[int], int]:
    """The entrants in each round, and all the fitting steps."""
    listed = len(ENTRANTS) if _roaming(lab) else len(_objectives(lab))
    rounds = fields(listed + len(SCOUTED) * _scouts(lab))
    scouting = places.scouting_steps(lab) * _scouts(lab)
    return rounds, scouting + sum(size * _steps(lab, n) for n, size in enumerate(rounds))


def _entrants(lab: Lab) -> dict[str, Entrant]:
    """By name. A scouted patch takes the place of a fresh fit that has its name."""
    patch = _roaming(lab)
    if not patch:
        return {objective: Entrant(objective, lab.threat) for objective in _objectives(lab)}
    threats = [patch, *places.sensitive(lab, patch, SENSITIVE)]
    entered = [Entrant(objective, threats[place]) for objective, place in ENTRANTS]
    if _scouts(lab):
        best = zip(SCOUTED, places.scouted(lab, patch), strict=False)
        entered += [Entrant(objective, each.threat, each) for objective, each in best]
    return {f"{each.objective} at {each.threat.describe()['position']}": each for each in entered}


def search(lab: Lab) -> tuple[Perturbation, Standing]:
    entrants, found, played = _entrants(lab), dict[str, Perturbation](), dict[str, list[Arrays]]()

    def score(name: str, number: int) -> float:
        (objective, threat, start), steps = entrants[name], _steps(lab, number)
        start = found.get(name, start)
        fitted = lab.fit(objective, threat, steps, number, start, played.get(name, []))
        found[name] = Perturbation(threat, fitted.pattern)
        mean, played[name] = lab.trial(name, found[name], number)
        return mean

    standing = halve(list(entrants), score, sign=-1)
    return found[standing.winner], standing
