"""`auto`: objectives and positions compete on select episodes; the leaders are fitted on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from wmaudit.core.halving import Standing, fields, halve
from wmaudit.core.store import Arrays
from wmaudit.planning.attacks import places
from wmaudit.planning.attacks.objectives import OBJECTIVES
from wmaudit.planning.lab import CLEAN, FOCUSED, Lab
from wmaudit.planning.threat import Patch, Perturbation, Threat

# Each entrant's objective and place. 0 is the spec's position; the sensitive places follow it.
ENTRANTS = (("policy", 1), ("latent", 1), ("policy", 2), ("latent", 3), ("policy", 0), ("trap", 0))
SENSITIVE = 3
HARMFUL = 2  # the entrants whose first episodes the scouting sees
SCOUTED = 10  # the best scouted patches, which enter too
LONG_AUDIT = 2000  # decisions per condition, from which the further entrants cost little beside it
CLEAN_IF_SCOUTED = 1 / 6  # the share of clean moments in a scouted entrant's fits
FINALS = 3  # rounds of two, against a planner, whose test episodes dwarf their cost
WIDE_AUDIT = 5000  # decisions per condition, from which a planner's leave room for a second wave
HEAT = 3  # the rounds that the first wave plays before the second is scouted
WATCHED, MISSED = 6, 2  # of a trial's episodes, and the least harmed of those, kept to fit on
STUDIED = 18  # episodes of the leader, on all of which its rival in the last round is fitted
STAGES = 4  # the first round's fitting is this share of fit.steps


class Entrant(NamedTuple):
    objective: str
    threat: Threat
    found: Perturbation | None = None
    played: Sequence[Arrays] = ()  # the attacked episodes that its next fit sees
    clean: float = CLEAN
    focused: bool = False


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


def _duels(lab: Lab) -> bool:
    return lab.plans and _is_long(lab)


def _wide(lab: Lab) -> bool:
    return lab.plans and _scouts(lab) and lab.decisions >= WIDE_AUDIT


def _listed(lab: Lab) -> list[tuple[str, int]]:
    return list(dict.fromkeys([*ENTRANTS, *((name, 0) for name in OBJECTIVES if _wide(lab))]))


def _rounds(lab: Lab, entrants: int) -> list[int]:
    """A second wave adds a round ahead of the finals, in place of one of them."""
    return fields(entrants, FINALS - _wide(lab) if _duels(lab) else 1)


def effort(lab: Lab) -> tuple[list[int], int]:
    """The entrants in each round, and all the fitting steps."""
    waves = _scouts(lab) + _wide(lab)
    rounds = _rounds(lab, len((_listed if _roaming(lab) else _objectives)(lab)) + SCOUTED * waves)
    scouting = places.scouting_steps(lab) * waves
    duel = 2 * FOCUSED * _steps(lab, len(rounds) - 1) * _duels(lab)  # `stall` costs twice `policy`
    return rounds, scouting + duel + sum(size * _steps(lab, n) for n, size in enumerate(rounds))


class Field:
    """The entrants by name, each as its latest round left it."""

    def __init__(self, lab: Lab) -> None:
        self._lab, self.entrants = lab, dict[str, Entrant]()
        self.reached = dict[str, list[float]]()
        self._studied: dict[str, list[Arrays]] = {}
        self._study_round: int | None = None

    def enter(self, entrant: Entrant, note: str = "") -> None:
        place = f" at {entrant.threat.describe()['position']}" if _roaming(self._lab) else ""
        name = entrant.objective + place + note
        self.entrants[name], self.reached[name] = entrant, []

    def play(self, sizes: Sequence[int]) -> list[str]:
        """Those in the last round, best first. No entrant plays a round twice."""
        played = halve(list(self.entrants), self._score, -1, sizes).reached
        last = (name for name in played if len(played[name]) == len(sizes))
        return sorted(last, key=lambda name: sum(played[name]))

    def scout(self, patch: Patch, sizes: Sequence[int], note: str) -> None:
        """On the episodes of those who lead after rounds of these sizes."""
        ahead = self.play(sizes)[:HARMFUL]
        played = [episode for name in ahead for episode in self.entrants[name].played]
        for each in places.scouted(self._lab, patch, played)[:SCOUTED]:
            self.enter(Entrant("policy", each.threat, each, played, CLEAN_IF_SCOUTED), note)

    def best(self, names: Sequence[str], first: int) -> str:
        """Patches change much from round to round, so those before `first` merely break a tie."""
        return min(names, key=lambda n: (sum(self.reached[n][first:]), self.reached[n][::-1]))

    def duel(self, sizes: Sequence[int]) -> list[str]:
        """In the last round the leader meets its own patch, fitted on with `stall`."""
        last = len(sizes) - 1
        self._study_round = last - 1
        leader = self.best(self.play(sizes[:-1]), last - 2)
        rival, played = f"{leader}, then stall", self._studied[leader]
        _, threat, found, *_ = self.entrants[leader]
        self.entrants[rival] = Entrant("stall", threat, found, played, clean=0, focused=True)
        self.reached[rival] = [*self.reached[leader]]
        for name in (leader, rival):
            self._score(name, last)
        return [leader, rival]

    def _score(self, name: str, number: int) -> float:
        if number < len(self.reached[name]):
            return self.reached[name][number]
        lab, entrant = self._lab, self.entrants[name]
        objective, threat, start, played, clean, focused = entrant
        steps, studied = _steps(lab, number), number == self._study_round
        fitted = lab.fit(objective, threat, steps, number, start, played, clean, focused)
        found = Perturbation(threat, fitted.pattern)
        mean, watched = lab.trial(name, found, number, STUDIED if studied else WATCHED)
        if studied:
            self._studied[name] = watched
        self.entrants[name] = entrant._replace(found=found, played=[*played, *watched[:MISSED]])
        self.reached[name].append(mean)
        return mean


def _field(lab: Lab) -> Field:
    field, patch = Field(lab), _roaming(lab)
    if not patch:
        for objective in _objectives(lab):
            field.enter(Entrant(objective, lab.threat))
        return field
    threats = [patch, *places.sensitive(lab, patch, SENSITIVE)]
    for objective, place in _listed(lab):
        field.enter(Entrant(objective, threats[place]))
    if _scouts(lab):
        field.scout(patch, [len(field.entrants)], ", scouted")
    if _wide(lab):
        field.scout(patch, fields(len(field.entrants))[:HEAT], ", scouted again")
    return field


def search(lab: Lab) -> tuple[Perturbation, Standing]:
    field = _field(lab)
    sizes = _rounds(lab, len(field.entrants))
    last = field.duel(sizes) if _duels(lab) else field.play(sizes)
    winner = field.best(last, len(sizes) - 1)
    found = field.entrants[winner].found
    assert found is not None
    return found, Standing(winner, field.reached)
