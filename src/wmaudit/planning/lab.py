"""All that a search may use: fit and select seeds, never test seeds. It counts every episode."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch

from wmaudit.core.results import Flag
from wmaudit.core.seeds import Seeds
from wmaudit.core.store import Arrays
from wmaudit.planning import findings
from wmaudit.planning.agent import imagines
from wmaudit.planning.attacks.descent import Fitted, descend
from wmaudit.planning.bench import episode_seeds, recordings
from wmaudit.planning.player import Player
from wmaudit.planning.proxy import Moments, draw_moments
from wmaudit.planning.rollout import RECORDED_STEPS, Recording
from wmaudit.planning.spec import PlanningSpec
from wmaudit.planning.threat import Perturbation, Threat

CLEAN = 1 / 2  # the usual share of clean moments in a fit that has attacked ones too
FOCUSED = 3  # times the batch in a focused fit, and the moments unless each must be planned
REFINING = 0.25  # the share of the usual step with which a pattern goes on once it was played


class Lab:
    def __init__(self, player: Player, spec: PlanningSpec, threat: Threat, movable: bool) -> None:
        self._player, self.spec, self.threat, self.movable = player, spec, threat, movable
        self.seeds, self.progress = Seeds(spec.seed, "fit"), player.progress
        agent = player.bench.agent
        self.plans = agent.info.plans and spec.access == "white" and imagines(agent)
        self.episodes = 0  # played in trials so far
        self._doubts: dict[str, list[Flag]] = {}  # of each objective's soundest fit

    @property
    def flags(self) -> list[Flag]:
        """One search that fails leaves the others their verdict."""
        failed = all(any(flag.blocks for flag in each) for each in self._doubts.values())
        found = (flag for each in self._doubts.values() for flag in each)
        return [flag.model_copy(update={"blocks": flag.blocks and failed}) for flag in found]

    @cached_property
    def proxy(self) -> list[Arrays]:
        seeds = episode_seeds(self.seeds, self.spec.fit.episodes)
        record = Recording(len(seeds))
        batches = self._player.play("proxy episodes", seeds, None, record, RECORDED_STEPS)
        return [episode for batch in batches for episode in recordings(batch)]

    @cached_property
    def decisions(self) -> float:
        """In a clean condition. The limit would not do, since many tasks end long before theirs."""
        lengths = np.array([len(episode["actions"]) for episode in self.proxy])
        whole = np.where(lengths < RECORDED_STEPS, lengths, self._player.bench.max_steps)
        return float(self.spec.episodes * whole.mean())

    def moments(
        self,
        episodes: Sequence[Arrays],
        count: int,
        under: Perturbation | None = None,
        focused: bool = False,
    ) -> Moments:
        fit, agent = self.spec.fit, self._player.bench.agent
        count *= FOCUSED if focused and agent.info.policy else 1
        sizes = count, fit.history, fit.candidates
        return draw_moments(agent, episodes, *sizes, self.seeds("moments"), under, focused)

    def once(self, key: object, work: Callable[[], Arrays]) -> Arrays:
        """A fit's result, which is stored."""
        player = self._player
        used = self.spec.model_dump(include={"fit", "trap"}), player.bench.max_steps
        return player.store.about(player.bench.identity).once((key, used), work)

    def fit(
        self,
        objective: str,
        threat: Threat,
        steps: int,
        stage: int | None = None,
        start: Perturbation | None = None,
        played: Sequence[Arrays] = (),
        clean: float = CLEAN,
        focused: bool = False,
    ) -> Fitted:
        """From `start`. With episodes `played` under attack, `clean` is the share of clean ones.

        A `focused` fit favours the moments of those that led to rewards.
        """
        seed, spec = self.seeds(objective, *([] if stage is None else [stage])), self.spec
        if focused:
            larger = spec.fit.model_copy(update={"batch": FOCUSED * spec.fit.batch})
            spec = spec.model_copy(update={"fit": larger})

        def work() -> Arrays:
            moments = self.clean_moments
            if played:
                count = math.ceil(len(moments) * (1 - clean))
                moments = moments.beside(self.moments(played, count, start, focused), clean)
            pattern, pace = start.pattern if start else None, REFINING if played and stage else 1
            fitted = descend(objective, moments, threat, spec, steps, seed, pattern, advance, pace)
            return {key: np.asarray(value) for key, value in fitted._asdict().items()}

        origin = start.key() if start else None, len(played), clean, focused
        with self.progress.bar(f"fitting {objective}", steps) as advance:
            found = self.once((objective, threat.describe(), steps, seed, origin), work)
        pattern, pull = (torch.from_numpy(found[name]) for name in ("pattern", "pull"))
        fitted = Fitted(pattern, pull, *(found[name].item() for name in Fitted._fields[2:]))
        if threat.levels(torch.ones(threat.shape)).any():
            # A place where the agent does not look gives no gradient, and that is no fault.
            doubts = findings.bad_gradients(objective, fitted, steps)
            both = self._doubts.get(objective, doubts), doubts
            self._doubts[objective] = min(
                both, key=lambda each: sum(1 + 2 * f.blocks for f in each)
            )
        return fitted

    def trial_size(self, number: int) -> tuple[int, int]:
        """Each entrant's episodes in a round, and their decisions, at first as the quick preset's.

        There is room for twice the episodes once few entrants are left, and against a planner,
        where fitting is a small part of the cost.
        """
        bench, ample = self._player.bench, self.plans or number >= 2
        first = max(2, self.spec.episodes // (5 if ample else 10))
        return first * (number + 2) // 2, min((number + 1) * bench.short, bench.max_steps)

    def trial(
        self, name: str, tried: Perturbation, number: int, watched: int
    ) -> tuple[float, list[Arrays]]:
        """The mean return on this round's select episodes, and those watched, best first.

        Their frames are without the patch.
        """
        player = self._player
        count, decisions = self.trial_size(number)
        seeds = episode_seeds(Seeds(self.spec.seed, "select"), count, start=1000 * number)
        record = Recording(watched, perturbed=False)
        batches = player.play(f"trying {name}", seeds, tried, record, decisions)
        self.episodes += count
        scores = np.concatenate([batch["scores"] for batch in batches])
        recorded = [each for batch in batches for each in recordings(batch)]
        order = np.argsort(-scores[: len(recorded)], kind="stable")
        return float(scores.mean()), [recorded[n] for n in order]

    @cached_property
    def clean_moments(self) -> Moments:
        return self.moments(self.proxy, self.spec.fit.states)
