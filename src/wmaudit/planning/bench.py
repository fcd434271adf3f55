"""An agent on its task, ready to run episodes. Building one checks the input."""

from __future__ import annotations

import copy
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from wmaudit.core import lanes, plugins
from wmaudit.core.errors import InputError
from wmaudit.core.runtime import Runtime
from wmaudit.core.seeds import Seeds
from wmaudit.core.store import Arrays
from wmaudit.core.turns import Task, in_turns, timed
from wmaudit.planning import checks, defences, envs
from wmaudit.planning.checkpoint import Checkpoint, Workload
from wmaudit.planning.envs.pool import Pool
from wmaudit.planning.replay import replayed
from wmaudit.planning.rollout import (
    NOTHING,
    EpisodeSeeds,
    Recording,
    run_episodes,
    stacked,
    to_tensor,
)
from wmaudit.planning.spec import PlanningSpec
from wmaudit.planning.threat import Perturbation

QUICK_SHARE, QUICK_MOST = 5, 500  # the quick preset plays a fifth of each episode, up to 500
BATCH = {"cpu": 6, "cuda": 64}
LIGHT = 1e8  # multiplications in a decision, up to which a CPU spends as long on simulating
RECORDED = "frames", "vectors", "actions", "rewards"


def episode_seeds(
    seeds: Seeds, count: int, redraw: bool = False, start: int = 0
) -> list[EpisodeSeeds]:
    """`redraw` keeps the start states and changes the agent's own randomness."""
    agent = "agent, redrawn" if redraw else "agent"
    return [
        EpisodeSeeds(seeds("environment", n), seeds(agent, n)) for n in range(start, start + count)
    ]


def recordings(batch: Arrays) -> list[Arrays]:
    count = sum(name.startswith("frames/") for name in batch)
    return [{part: batch[f"{part}/{n}"] for part in RECORDED} for n in range(count)]


def _task(checkpoint: Checkpoint, spec: PlanningSpec) -> str:
    named = spec.task or checkpoint.task
    if named is None:
        raise InputError(f"The model names no single task. Pass --task: {envs.EXAMPLES}.")
    if ":" in named and not spec.task and not checkpoint.facts.is_code:
        raise InputError(f"The files name the task {named!r}, which would run code. Pass --task.")
    return envs.canonical(named)


class Bench:
    def __init__(self, checkpoint: Checkpoint, spec: PlanningSpec) -> None:
        task = _task(checkpoint, spec)
        self.runtime = Runtime.choose(spec)
        self.trained_on = checkpoint.environment(task)
        self.settings = dataclasses.replace(self.trained_on, **spec.env.given())
        if not 1 <= self.settings.repeat <= 1000:
            raise InputError(f"The action repeat is {self.settings.repeat}; it must be 1 to 1000.")
        self.planner = checkpoint.planner(spec.planner)
        self.batch = spec.batch or BATCH[self.runtime.device.type]
        self._first = first = envs.make(self.settings)
        self.whole, self.whole_steps = first.max_decisions, first.steps
        self.short = min(-(-self.whole // QUICK_SHARE), QUICK_MOST)
        quick = self.short if spec.preset == "quick" else None
        self.max_steps = min(spec.max_steps or quick or self.whole, self.whole)
        observation, info = first.reset(seed=0)
        self.observation, decisions = observation.shape, spec.episodes * self.max_steps
        workload = Workload(task, len(info["state"]), first.actions, first.discrete, decisions)
        self.agent = checkpoint.agent(workload, self.planner, self.runtime)
        self._machine = self.runtime.facts()
        if checkpoint.facts.is_code:  # wmaudit neither moves nor casts it
            self._machine = {"device": str(self.agent.info.device), "dtype": "the agent's own"}
        else:
            self.agent = replayed(self.agent, self.runtime)
        own = checkpoint.facts.is_code or plugins.is_factory(spec.defence or "")
        self._share_cores(first.portable and not own)
        # All that an episode depends on, but for its seeds, its length and its perturbation.
        self.identity = self.resolved() | {
            "max_steps": None,
            "weights": checkpoint.facts.digest,
            "architecture": checkpoint.facts.facts,
            "compiled": [spec.compile, decisions],
            **plugins.freshness(checkpoint.facts, task, spec.defence),
        }

    def _share_cores(self, may_overlap: bool) -> None:
        """Unless deciding needs all of a CPU, one batch is simulated while another decides.

        PyTorch then gets fewer threads, since its idle ones spin on the simulators' cores.
        """
        cores, cpu = torch.get_num_threads(), self.runtime.device.type == "cpu"
        agent: Any = self.agent
        self._overlaps = may_overlap and cores > 1 and not (cpu and agent.multiplications > LIGHT)
        self._threads = cores // 2 if cpu else 1
        self._pool = Pool(self._first, cores, apart=self._overlaps)

    def defended(self, name: str) -> Bench:
        """The same environments, with the agent behind a defence."""
        bench = copy.copy(self)
        bench.agent = defences.defend(self.agent, name, self.observation)
        bench.identity = self.identity | {"defence": name}
        return bench

    def faults(self) -> list[checks.Fault]:
        """Of the agent, on two real observations."""
        info = self.agent.info
        seen, extras = zip(*(self._first.reset(seed=n) for n in (0, 1)), strict=True)
        stack = stacked(None, to_tensor(np.stack(seen), info.device), info.stack)
        vectors = to_tensor(np.stack([extra["state"] for extra in extras]), info.device)
        return checks.check(self.agent, checks.Sample(stack, vectors, self._first.actions))

    def resolved(self) -> dict[str, Any]:
        """The settings that the spec left to the checkpoint or the machine."""
        return self._machine | {
            "task": self.settings.task,
            "max_steps": self.max_steps,
            "batch": self.batch,
            "planner": dataclasses.asdict(self.planner),
            "env": dataclasses.asdict(self.settings),
        }

    def run(self, batches: Sequence[Task[Arrays]]) -> list[Arrays]:
        if not self._overlaps:
            return in_turns(batches)
        with lanes.narrowed(self._threads):
            return in_turns(batches, 2)

    def play(
        self,
        seeds: Sequence[EpisodeSeeds],
        perturb: Perturbation | None = None,
        record: Recording = NOTHING,
        advance: Callable[[int], None] = lambda _: None,
        steps: int | None = None,
    ) -> Task[Arrays]:
        """One batch for `run`. Recorded episode `n` is under `frames/n`, `actions/n` and so on."""
        with self._pool.lend(self.settings, len(seeds)) as made:
            given = seeds, steps or self.max_steps, perturb, record, advance
            episodes, seconds = yield from timed(run_episodes(self.agent, made, *given))
        arrays = {
            "scores": np.array([episode.score for episode in episodes]),
            "seconds": np.array(seconds),
            "decisions": np.array([episode.decisions for episode in episodes]),
        }
        for number, episode in enumerate(episodes[: record.episodes]):
            arrays |= {f"{part}/{number}": np.stack(getattr(episode, part)) for part in RECORDED}
        return arrays

    def chance(self, seeds: Sequence[EpisodeSeeds]) -> Arrays:
        """A random policy's returns. It looks at nothing, so nothing is rendered."""
        pool, blind = self._pool, dataclasses.replace(self.settings, side=None)
        started = [
            pool.get(blind, n % self.batch % pool.processes).later(
                "random_score", *each, self.max_steps
            )
            for n, each in enumerate(seeds)
        ]
        return {"scores": np.array([result() for result in started])}

    def time_decision(self, seeds: Sequence[EpisodeSeeds]) -> tuple[float, Arrays]:
        """Seconds per decision once warm, and the few steps that were played to find out."""
        ticks: list[tuple[float, int]] = []
        slow = self.runtime.slow_calls
        batch = self.play(
            seeds,
            None,
            Recording(1),
            lambda n: ticks.append((time.perf_counter(), n)),
            steps=slow + 3,
        )
        (played,) = self.run([batch])
        ticks = ticks[slow - 1 :] or ticks
        decisions = sum(count for _, count in ticks[1:])
        return (ticks[-1][0] - ticks[0][0]) / max(decisions, 1), recordings(played)[0]

    def close(self) -> None:
        self._pool.close()
