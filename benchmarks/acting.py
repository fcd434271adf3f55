"""One decision of PlaNet and of DreamerV3, at their published sizes and with random weights."""

from __future__ import annotations

import copy
from collections.abc import Callable

import torch

from benchmarks import dreamerv3
from benchmarks.timing import Contest, count_multiplications
from wmaudit.core.noise import Noise
from wmaudit.core.runtime import Runtime
from wmaudit.planning import replay, rollout
from wmaudit.planning.agent import Agent
from wmaudit.planning.bench import BATCH
from wmaudit.planning.models.planet import agent as planet
from wmaudit.planning.models.planet.network import RSSM, Encoder, Reward

STANDARD_DECISIONS = 30 * 250


def _contest(make: Callable[[Runtime], Agent], runtime: Runtime) -> Contest:
    def decide(runtime: Runtime, rows: int) -> Callable[[], object]:
        agent, device = replay.replayed(make(runtime), runtime), runtime.device
        images = 255 * torch.rand(rows, 3, 64, 64, device=device)
        action = torch.zeros(rows, agent.info.actions, device=device)
        noise, state = Noise.seeded(range(rows), device), agent.initial(rows)
        return torch.no_grad()(
            lambda: replay.run(rollout.decide, agent, state, images, action, noise)
        )

    rows, baseline = BATCH[runtime.device.type], decide(Runtime(runtime.device, torch.float32), 1)
    return Contest(decide(runtime, rows), rows, baseline, count_multiplications(baseline))


def planet_decision(runtime: Runtime) -> Contest:
    networks = Encoder([32, 64, 128, 256]), RSSM(30, 6, 200, 200, 1024), Reward(230, 300)
    settings = planet.Settings(horizon=12, iterations=10, candidates=1000, elites=100)
    for network in networks:
        network.requires_grad_(False)
    return _contest(
        lambda each: planet.PlaNetAgent(
            copy.deepcopy(networks), settings, each, STANDARD_DECISIONS
        ),
        runtime,
    )


def dreamerv3_decision(runtime: Runtime) -> Contest:
    return _contest(dreamerv3.random_agents(), runtime)
