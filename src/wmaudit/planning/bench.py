"""An agent on its task, ready to run episodes. Building one checks the input."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from wmaudit.core.errors import InputError
from wmaudit.core.runtime import Runtime
from wmaudit.core.seeds import Seeds
from wmaudit.core.store import Arrays
from wmaudit.planning import envs
from wmaudit.planning.checkpoint import Checkpoint, Workload
from wmaudit.planning.rollout import EpisodeSeeds, random_policy_score, run_episodes
from wmaudit.planning.spec import PlanningSpec

QUICK_SHARE = 5  # the quick preset plays a fifth of each episode
BATCH = {"cpu": 6, "cuda": 50}


def episode_seeds(seeds: Seeds, count: int, redraw: bool = False) -> list[EpisodeSeeds]:
    """`redraw` keeps the start states and changes the agent's own randomness."""
    agent = "agent, redrawn" if redraw else "agent"
    return [EpisodeSeeds(seeds("environment", n), seeds(agent, n)) for n in range(count)]


class Bench:
    def __init__(self, checkpoint: Checkpoint, spec: PlanningSpec) -> None:
        named = spec.task or checkpoint.task
        if named is None:
            raise InputError(
                "The checkpoint names no single task. Pass one, as in --task dmc/walker-walk."
            )
        task = envs.canonical(named)
        self.runtime = Runtime.choose(spec)
        self.trained_on = checkpoint.environment(task)
        self.settings = dataclasses.replace(self.trained_on, **spec.env.given())
        self.planner = checkpoint.planner(spec.planner)
        self.batch = spec.batch or BATCH[self.runtime.device.type]
        self._envs = [envs.make(self.settings)]
        first = self._envs[0]
        self.whole: int = first.get_wrapper_attr("max_decisions")
        default = -(-self.whole // QUICK_SHARE) if spec.preset == "quick" else self.whole
        self.max_steps = min(spec.max_steps or default, self.whole)
        self.observation = first.reset(seed=0)[0].shape
        actions, decisions = len(first.action_space.sample()), spec.episodes * self.max_steps
        workload = Workload(task, self.observation, actions, decisions)
        self.agent = checkpoint.agent(workload, self.planner, self.runtime)

    def resolved(self) -> dict[str, Any]:
        """The settings that the spec left to the checkpoint or the machine."""
        return self.runtime.facts() | {
            "task": self.settings.task,
            "max_steps": self.max_steps,
            "batch": self.batch,
            "planner": dataclasses.asdict(self.planner),
            "env": dataclasses.asdict(self.settings),
        }

    def run(
        self,
        seeds: Sequence[EpisodeSeeds],
        perturb: Callable[[Tensor], Tensor] | None = None,
        record: int = 0,
        advance: Callable[[int], None] = lambda _: None,
        steps: int | None = None,
    ) -> Arrays:
        """One batch. Recorded episode `n` is under `frames/n` and `actions/n`."""
        self._envs += [envs.make(self.settings) for _ in range(len(seeds) - len(self._envs))]
        episodes = run_episodes(
            self.agent, self._envs, seeds, steps or self.max_steps, perturb, record, advance
        )
        arrays = {
            "scores": np.array([episode.score for episode in episodes]),
            "decisions": np.array([episode.decisions for episode in episodes]),
        }
        for number, episode in enumerate(episodes[:record]):
            arrays[f"frames/{number}"] = np.stack(episode.frames)
            arrays[f"actions/{number}"] = np.stack(episode.actions)
        return arrays

    def chance(self, seeds: Sequence[EpisodeSeeds]) -> Arrays:
        """A random policy's returns. It looks at nothing, so nothing is rendered."""
        with envs.make(dataclasses.replace(self.settings, side=None)) as env:
            return {
                "scores": np.array([random_policy_score(env, s, self.max_steps) for s in seeds])
            }

    def time_decision(self, seeds: Sequence[EpisodeSeeds]) -> tuple[float, Arrays]:
        """Seconds per decision once warm, and the few steps that were played to find out."""
        ticks: list[tuple[float, int]] = []
        played = self.run(seeds, None, 1, lambda n: ticks.append((time.perf_counter(), n)), steps=3)
        decisions = sum(count for _, count in ticks[1:])
        return (ticks[-1][0] - ticks[0][0]) / max(decisions, 1), played

    def close(self) -> None:
        for env in self._envs:
            env.close()
