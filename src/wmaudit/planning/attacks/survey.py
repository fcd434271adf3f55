"""Short fits that are compared on proxy data and never played, and so raise no flag."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wmaudit.core.seeds import digest
from wmaudit.core.store import Arrays
from wmaudit.planning.attacks.descent import descend
from wmaudit.planning.attacks.objectives import OBJECTIVES
from wmaudit.planning.lab import Lab
from wmaudit.planning.proxy import SCANT, views
from wmaudit.planning.spec import PlanningSpec
from wmaudit.planning.threat import Perturbation, Threat
from wmaudit.planning.view import View

SHARED, JUDGED_MOMENTS = 24, 64  # the batches that fits take in turn; the moments that judge them


class Surveyed(NamedTuple):
    found: Perturbation
    pull: Tensor  # the mean gradient
    loss: float  # that of `policy`, whatever was fitted; NaN if the survey does not judge


def judged_batches(lab: Lab) -> int:
    return -(-JUDGED_MOMENTS // lab.spec.fit.batch)


def _judged(clean: View, frames: Tensor, pattern: Tensor, spec: PlanningSpec) -> Tensor:
    return OBJECTIVES["policy"](clean, clean.seeing(frames), pattern, spec)


class Survey:
    """All fits see the same moments and draws: of `played` episodes, or else of clean ones."""

    def __init__(self, lab: Lab, played: Sequence[Arrays] = (), judges: bool = True) -> None:
        self._lab, self._played, self._fits = lab, played, 0
        self._judging = judged_batches(lab) * judges
        self._source = digest([episode["actions"].tolist() for episode in played])

    def fit(
        self, objective: str, threat: Threat, steps: int, start: Perturbation | None = None
    ) -> Surveyed:
        lab = self._lab
        seed, self._fits = lab.seeds(objective, "survey", self._fits), self._fits + 1

        def work() -> Arrays:
            given, judging = self._batches[:SHARED], self._batches[SHARED:]
            pattern, moments = start.pattern if start else None, lab.clean_moments
            fitted = descend(
                objective, moments, threat, lab.spec, steps, seed, pattern, given=given
            )
            tried = Perturbation(threat, fitted.pattern)
            loss = self._loss(tried, judging) if judging else np.array(np.nan)
            return {"pattern": fitted.pattern.numpy(), "pull": fitted.pull.numpy(), "loss": loss}

        origin = start.key() if start else None, self._source
        found = lab.once((objective, threat.describe(), steps, seed, origin), work)
        pattern, pull = (torch.from_numpy(found[name]) for name in ("pattern", "pull"))
        return Surveyed(Perturbation(threat, pattern), pull, found["loss"].item())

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
        return [*islice(drawn, SHARED + self._judging)]
