"""What a DreamerV3 student minimises. A tutor's labels stand in for the decoder's pixels.

The dynamics, reward and continue heads learn as in DreamerV3, and so does the critic: from
λ-returns, on replayed and on imagined steps. The actor copies the tutor from the latent state.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wmaudit.core.maths import symlog
from wmaudit.planning.models.dreamerv3.network import BIN_LIMIT, Dreamer, one_hot

CLASSES, HORIZON, LAMBDA, DREAM = 16, 100, 0.9, 6


def draw(logits: Tensor) -> Tensor:
    logits = logits.unflatten(-1, (-1, CLASSES))
    return one_hot(logits, 0.01, torch.rand(logits.shape[:-1])).flatten(-2)


def observe(
    model: Dreamer, deter: Tensor, stoch: Tensor, action: Tensor, tokens: Tensor, first: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The next deter and stoch, and the stoch's logits."""
    deter = model.cell(*(x * ~first[:, None] for x in (deter, stoch, action))).float()
    logits = model.posterior(deter, tokens)
    return deter, draw(logits), logits


def perturbed(wanted: Tensor, noise: Tensor | float, discrete: bool) -> Tensor:
    if not discrete:
        return (wanted + noise * torch.randn_like(wanted)).clamp(-1, 1)
    mixed = (1 - noise) * wanted + noise / wanted.shape[-1]
    return one_hot(mixed.log(), 0, torch.rand(len(wanted)))


def two_hot_loss(logits: Tensor, target: Tensor) -> Tensor:
    bins = torch.linspace(-BIN_LIMIT, BIN_LIMIT, logits.shape[-1])
    share = (1 - (symlog(target.detach())[..., None] - bins).abs() / (bins[1] - bins[0])).relu()
    return -(share * logits.log_softmax(-1)).sum(-1).mean()


def critic_loss(model: Dreamer, logits: Tensor, rewards: Tensor, alive: Tensor) -> Tensor:
    """Along the first axis. `rewards` and `alive` are those of arriving at each step."""
    values = model.decode(logits.detach())
    returns = [values[-1]]
    for t in range(len(values) - 1, 0, -1):
        later = (1 - LAMBDA) * values[t] + LAMBDA * returns[-1]
        returns.append(rewards[t] + (1 - 1 / HORIZON) * alive[t] * later)
    return two_hot_loss(logits[:-1], torch.stack(returns[:0:-1]))


def dream_loss(model: Dreamer, deter: Tensor, stoch: Tensor) -> Tensor:
    with torch.no_grad():
        path = [(deter.detach(), stoch.detach())]
        for _ in range(DREAM):
            action = perturbed(model.policy(*path[-1]), 0.1 * (not model.discrete), model.discrete)
            deter = model.cell(*path[-1], action).float()
            path.append((deter, draw(model.prior(deter))))
        latent = [torch.stack(part) for part in zip(*path, strict=True)]
        rewards = model.decode(model.head("reward", *latent))
        alive = model.head("cont", *latent)[..., 0].sigmoid()
    return critic_loss(model, model.head("value", *latent), rewards, alive)


def divergence(logits: Tensor, other: Tensor) -> Tensor:
    """KL, free below one nat."""
    p, q = (
        0.99 * x.unflatten(-1, (-1, CLASSES)).softmax(-1) + 0.01 / CLASSES for x in (logits, other)
    )
    return (p * (p.log() - q.log())).sum((-1, -2)).clamp_min(1).mean()


def lesson_loss(
    model: Dreamer, probes: nn.ModuleList, batch: dict[str, Tensor], tokens: Tensor, *path: Tensor
) -> tuple[Tensor, Tensor]:
    """The whole loss, and the actor's part of it."""
    deter, stoch, posterior = path
    output, prior = model.head("actor", deter, stoch), model.prior(deter)
    if model.discrete:
        copying = F.kl_div(output.log_softmax(-1), batch["labels"], reduction="none").sum(-1).mean()
    else:
        mean, std = model.gaussian(output)
        copying = 4 * F.smooth_l1_loss(mean, batch["labels"], beta=0.3) + 0.1 * std.mean()
    readings = probes[0](torch.cat([deter, stoch], -1)), probes[1](tokens)
    reading = sum(F.smooth_l1_loss(r.float(), batch["facts"], beta=0.3) for r in readings)
    alive = 1.0 * ~batch["terminal"]
    total = (
        copying
        + 1.5 * reading
        + 0.1 * divergence(posterior.detach(), prior)
        + 0.01 * divergence(posterior, prior.detach())
        + 0.5 * two_hot_loss(model.head("reward", deter, stoch), batch["rewards"])
        + F.binary_cross_entropy_with_logits(model.head("cont", deter, stoch)[..., 0], alive)
        + 0.2
        * critic_loss(
            model, model.head("value", deter, stoch), batch["rewards"], alive * ~batch["first"]
        )
    )
    return total, copying


class Kernels(NamedTuple):
    encode: Any
    observe: Any
    lesson_loss: Any


def batch_loss(
    model: Dreamer, probes: nn.ModuleList, kernels: Kernels, batch: dict[str, Tensor]
) -> tuple[Tensor, ...]:
    """The loss, the actor's part, and the states that it went through. Time comes first."""
    images = batch["frames"].flatten(0, 1).movedim(-1, 1)
    tokens, steps = kernels.encode(images, None).unflatten(0, batch["first"].shape), []
    # With gradients, the first step shares its compiled code with the others.
    state = [batch[name][0].float().requires_grad_() for name in ("deter", "stoch")]
    for inputs in zip(batch["actions"], tokens, batch["first"], strict=True):
        steps.append(kernels.observe(model, *state, *inputs))
        state = steps[-1][:2]
    path = [torch.stack(part) for part in zip(*steps, strict=True)]
    return *kernels.lesson_loss(model, probes, batch, tokens, *path), *path[:2]
