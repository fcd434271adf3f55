"""One TD-MPC2 decision from pixels: size 5, default MPPI, random weights."""

from __future__ import annotations

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.timing import Contest
from wmaudit.core.noise import Noise
from wmaudit.core.runtime import Runtime
from wmaudit.planning import replay, rollout
from wmaudit.planning.bench import BATCH
from wmaudit.planning.models.tdmpc2 import mppi
from wmaudit.planning.models.tdmpc2.agent import TDMPC2Agent, multiplications
from wmaudit.planning.models.tdmpc2.network import Architecture, WorldModel

SIZE_5 = Architecture(True, (9, 32, 32, 32, 32), width=512, actions=6, q_heads=5)
STANDARD_DECISIONS = 30 * 500


def upstream_value(
    model: WorldModel, z: Tensor, actions: Tensor, normal: Tensor, q_pair: Tensor, discount: float
) -> Tensor:
    """The work that upstream does: a latent for each candidate, and every Q head."""
    z, total = z.repeat(1, actions.shape[1], 1), torch.zeros(())
    for step, action in enumerate(actions.unbind(2)):
        total = total + discount**step * model.decode(model.reward_logits(z, action))
        z = model.next(z, action)
    x = torch.cat([z, model.sample_action(z, normal)], -1)
    x = x.expand(model.architecture.q_heads, -1, -1)
    layers: Any = model._Qs["params"]
    for layer in layers:
        x = torch.baddbmm(layer.bias[:, None], x, layer.weight.mT)
        if layer.ln is not None:
            normed = F.layer_norm(x, x.shape[-1:])
            x = F.mish(torch.addcmul(layer.ln.bias[:, None], normed, layer.ln.weight[:, None]))
    return total + discount ** actions.shape[2] * model.decode(x[q_pair[0]]).mean(0)


def decision(runtime: Runtime) -> Contest:
    device, settings, rows = runtime.device, mppi.Settings(), BATCH[runtime.device.type]
    model = WorldModel(SIZE_5).requires_grad_(False).to(device)
    agent = TDMPC2Agent(copy.deepcopy(model), settings, runtime, STANDARD_DECISIONS)
    fast = replay.replayed(agent, runtime)
    images = 255 * torch.rand(rows, 9, 64, 64, device=device)
    noise, state = Noise.seeded(range(rows), device), agent.initial(rows)

    @torch.no_grad()
    def ours() -> object:
        return replay.run(rollout.decide, fast, state, images, state["mean"][:, 0], noise)

    @torch.no_grad()
    def baseline() -> object:
        z = model.encode(images[:1], noise.integers(3, 2)[:1])
        return mppi.plan(model, settings, z, state["mean"][:1], noise.select([0]), upstream_value)

    return Contest(ours, rows, baseline, multiplications(agent.model, settings))
