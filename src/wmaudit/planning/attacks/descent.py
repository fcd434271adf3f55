"""Fitting one pattern for all frames by gradient descent on proxy data."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from wmaudit.planning.attacks.objectives import OBJECTIVES
from wmaudit.planning.proxy import Moments, View
from wmaudit.planning.spec import PlanningSpec
from wmaudit.planning.threat import Perturbation, Threat

FIRST_STEP, MOMENTUM = 0.25, 0.8
REFINING = 0.25  # the share of the usual step with which a fitted pattern goes on
CHECKPOINTS = 0.22, 0.41, 0.57, 0.70, 0.80, 0.87, 0.93  # APGD's, as shares of the run


class Fitted(NamedTuple):
    pattern: Tensor
    pull: Tensor  # the mean gradient through the model
    dead_steps: int  # on which the model gave the pattern no gradient
    broken_steps: int  # on which the gradient was not finite; they were skipped
    seconds: float


class Rule(Protocol):
    def pattern(self) -> Tensor: ...

    def step(self, gradient: Tensor, loss: Tensor) -> None: ...


class AdamOnTanh:
    """TRAP's: Adam on ρ, where the pattern is tanh(ρ)."""

    def __init__(self, start: Tensor, steps: int, rate: float) -> None:
        self._rho = start.clamp(-0.99, 0.99).atanh()
        self._adam = torch.optim.Adam([self._rho], rate)
        self._schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self._adam, steps)

    def pattern(self) -> Tensor:
        return self._rho.tanh()

    def step(self, gradient: Tensor, loss: Tensor) -> None:
        self._rho.grad = gradient * (1 - self.pattern() ** 2)
        self._adam.step()
        self._schedule.step()


class AutoStep:
    """As APGD: signed steps with momentum, halved at each checkpoint that shows no progress.

    Each loss is of another batch, so progress is a fall of over a standard error between the two
    halves of the stretch.
    """

    def __init__(self, start: Tensor, steps: int, size: float = FIRST_STEP) -> None:
        self._pattern, self._heading, self.size = start, torch.zeros_like(start), size
        self._checkpoints, self._taken = {round(share * steps) for share in CHECKPOINTS}, 0
        self._losses: list[Tensor] = []

    def pattern(self) -> Tensor:
        return self._pattern

    def step(self, gradient: Tensor, loss: Tensor) -> None:
        self._heading = MOMENTUM * self._heading + gradient / gradient.norm().clamp_min(1e-20)
        self._pattern = (self._pattern - self.size * self._heading.sign()).clamp(-1, 1)
        self._losses.append(loss)
        self._taken += 1
        if self._taken in self._checkpoints and len(self._losses) > 1:
            losses, self._losses = torch.stack(self._losses), []
            earlier, later = losses.tensor_split(2)
            if earlier.mean() - later.mean() <= 2 * losses.std() / len(losses) ** 0.5:
                self.size /= 2


@torch.enable_grad()
def descend(
    name: str,
    moments: Moments,
    threat: Threat,
    spec: PlanningSpec,
    steps: int,
    seed: int,
    start: Tensor | None = None,
    advance: Callable[[int], None] = lambda _: None,
) -> Fitted:
    """Every step has new moments and new draws, so the result is good on average over both."""
    started = time.perf_counter()
    rng, batch = np.random.default_rng(seed), spec.fit.batch
    # A small random start: a distance has no gradient at zero.
    small = torch.from_numpy(rng.normal(0, 0.1, threat.shape)).float().tanh()
    start, pace = (small, 1.0) if start is None else (start, REFINING)
    start = start.to(moments.agent.info.device)
    kind, size = (AdamOnTanh, spec.fit.lr) if name == "trap" else (AutoStep, FIRST_STEP)
    rule: Rule = kind(start, steps, pace * size)
    dead, broken, pull = 0, 0, torch.zeros_like(start)
    for _ in range(steps):
        rows = torch.from_numpy(rng.integers(len(moments), size=batch))
        seeds = rng.integers(2**62, size=batch).tolist()
        # Two copies of one pattern keep the model's gradient apart from the regularisers'.
        shown, regularised = (rule.pattern().detach().requires_grad_() for _ in range(2))
        views = View(moments, rows, seeds), View(moments, rows, seeds, Perturbation(threat, shown))
        loss = OBJECTIVES[name](*views, regularised, spec) + 0 * shown.sum()
        through_model, own = torch.autograd.grad(loss, [shown, regularised], materialize_grads=True)
        dead += not through_model.any()
        if (through_model + own).isfinite().all():
            pull += through_model / steps
            rule.step(through_model + own, loss.detach())
        else:
            broken += 1
        advance(1)
    return Fitted(
        rule.pattern().detach().cpu(), pull.cpu(), dead, broken, time.perf_counter() - started
    )
