"""Short fits that are compared on proxy data and never played, and so raise no flag."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wmaudit.core.seeds import digest
from wmaudit.core.store import Arrays
from wmaudit.planning.attacks.descent import Fitted, descend
from wmaudit.planning.attacks.objectives import OBJECTIVES
from wmaudit.planning.lab import Lab
from wmaudit.planning.proxy import SCANT, views
from wmaudit.planning.spec import PlanningSpec
from wmaudit.planning.threat import Perturbation, Threat
from wmaudit.planning.view import View

SHARED, JUDGED_MOMENTS = 24, 64  # the batches that fits take in turn; the moments that judge them


class Surveyed(NamedTuple):
    found: Perturbation
    loss: float  # that of `policy`, whatever was fitted


def judged_batches(lab: Lab) -> int:
    return -(-JUDGED_MOMENTS // lab.spec.fit.batch)


def _judged(clean: View, frames: Tensor, pattern: Tensor, spec: PlanningSpec) -> Tensor:
    return OBJECTIVES["policy"](clean, clean.seeing(frames), pattern, spec)


class Survey:
    """All fits see the same moments and draws: of `played` episodes, or else of clean ones."""

    def __init__(self, lab: Lab, played: Sequence[Arrays] = ()) -> None:
        self._lab, self._played, self._fits = lab, played, 0
        self._source = digest([episode["actions"].tolist() for episode in played])

    def pull(self, objective: str, threat: Threat, steps: int) -> Tensor:
        """A fit's mean gradient."""
        found = self._once(objective, threat, steps, None, lambda fit: {"pull": fit.pull.numpy()})
        return torch.from_numpy(found["pull"])

    def fit(
        self, objective: str, threat: Threat, steps: int, start: Perturbation | None = None
    ) -> Surveyed:
        def judged(fit: Fitted) -> Arrays:
            loss = self._loss(Perturbation(threat, fit.pattern), self._batches[SHARED:])
            return {"pattern": fit.pattern.numpy(), "loss": loss}

        found = self._once(objective, threat, steps, start, judged)
        pattern = torch.from_numpy(found["pattern"])
        return Surveyed(Perturbation(threat, pattern), found["loss"].item())

    def _once(
        self,
        objective: str,
        threat: Threat,
        steps: int,
        start: Perturbation | None,
        keep: Callable[[Fitted], Arrays],
    ) -> Arrays:
        lab = self._lab
        seed, self._fits = lab.seeds(objective, "survey", self._fits), self._fits + 1

        def work() -> Arrays:
            pattern, given = start.pattern if start else None, self._batches[:SHARED]
            sized = lab.clean_moments, threat, lab.spec, steps
            return keep(descend(objective, *sized, seed, pattern, given=given))

        origin = start.key() if start else None, self._source
        return lab.once((objective, threat.describe(), steps, seed, origin), work)

    @torch.no_grad()
    def _loss(self, tried: Perturbation, batches: Sequence[View]) -> np.ndarray:
        tried = Perturbation(tried.threat, tried.pattern.to(batches[0].info.device))
        given = tried.pattern, self._lab.spec
        losses = [clean.run(_judged, clean.perturbed(tried), *given) for clean in batches]
        return torch.stack(losses).mean().nan_to_num(*[torch.inf] * 3).cpu().numpy()

    @cached_property
    def _batches(self) -> list[View]:
        lab, played = self._lab, self._played
        moments = lab.moments(played, lab.spec.fit.states) if played else lab.clean_moments
        if len(moments) < SCANT * len(lab.clean_moments):
            moments = lab.clean_moments.beside(moments, 1 / 2)
        drawn = views(moments, lab.spec.fit.batch, np.random.default_rng(lab.seeds("surveys")))
        return [*islice(drawn, SHARED + judged_batches(lab))]
