"""TD-MPC2's planner, for many episodes at once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from wmaudit.core.noise import Noise
from wmaudit.planning.models.tdmpc2.network import WorldModel


@dataclass(frozen=True)
class Settings:
    """Upstream's defaults."""

    horizon: int = 3
    iterations: int = 6
    candidates: int = 512
    prior_candidates: int = 24
    elites: int = 64
    temperature: float = 0.5
    min_std: float = 0.05
    max_std: float = 2.0
    discount: float = 0.99
    mpc: bool = True  # False acts from the policy prior alone
    explore: bool = False  # upstream's action noise, which its eval_mode leaves out


class Plan(NamedTuple):
    action: Tensor  # (B, A): the first action of one elite, drawn by weight
    mean: Tensor  # (B, H, A): warm-starts the next decision
    std: Tensor  # (B, H, A)
    populations: list[Tensor]  # (B, N, H, A) for each iteration


def draw_q_pair(model: WorldModel, noise: Noise) -> Tensor:
    """Two distinct Q heads per row."""
    return noise.uniform(model.architecture.q_heads).argsort(-1)[:, :2]


def estimate_value(
    model: WorldModel, z: Tensor, actions: Tensor, normal: Tensor, q_pair: Tensor, discount: float
) -> Tensor:
    """Score `actions` (B, N, H, A) from `z` (B, 1, L); `normal` drives the prior's last action."""
    total: Tensor | float = 0.0
    weight: Tensor | float = 1.0
    for action in actions.unbind(2):
        total = total + weight * model.decode(model.reward_logits(z, action))
        z = model.next(z, action)
        weight = weight * discount * model.survives(z)
    return total + weight * model.value(z, model.sample_action(z, normal), q_pair)


def prior_sequences(model: WorldModel, z: Tensor, normal: Tensor) -> Tensor:
    """Roll the sampled prior through the dynamics; `normal` and the result are (B, N, H, A)."""
    actions = [model.sample_action(z, normal[:, :, 0])]
    for draw in normal.unbind(2)[1:]:
        z = model.next(z, actions[-1])
        actions.append(model.sample_action(z, draw))
    return torch.stack(actions, 2)


def plan(
    model: WorldModel,
    settings: Settings,
    z: Tensor,
    previous_mean: Tensor,
    noise: Noise,
    score: Callable[..., Tensor] = estimate_value,
) -> Plan:
    """MPPI from latents `z` (B, L). `score` is `estimate_value` or a compiled copy of it."""
    s, z, size = settings, z[:, None], model.architecture.actions
    rows = torch.arange(len(z), device=z.device)
    from_prior = prior_sequences(model, z, noise.normal(s.prior_candidates, s.horizon, size))
    mean = torch.cat([previous_mean[:, 1:], torch.zeros_like(previous_mean[:, :1])], 1)
    std = torch.full_like(mean, s.max_std)
    populations = []
    for _ in range(s.iterations):
        normal = noise.normal(s.candidates - s.prior_candidates, s.horizon, size)
        actions = torch.cat([from_prior, (mean[:, None] + std[:, None] * normal).clamp(-1, 1)], 1)
        populations.append(actions)
        draws = noise.normal(s.candidates, size), draw_q_pair(model, noise)
        best = score(model, z, actions, *draws, s.discount).nan_to_num(0).topk(s.elites)
        elites = actions[rows[:, None], best.indices]
        weights = (s.temperature * best.values).softmax(1)[..., None, None]
        mean = (weights * elites).sum(1)
        std = (weights * (elites - mean[:, None]) ** 2).sum(1).sqrt().clamp(s.min_std, s.max_std)
    action = elites[rows, noise.categorical(weights.flatten(1)), 0]
    if s.explore:
        action = (action + std[:, 0] * noise.normal(size)).clamp(-1, 1)
    return Plan(action, mean, std, populations)
