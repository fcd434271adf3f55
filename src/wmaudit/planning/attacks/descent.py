"""Fitting one pattern for all frames by gradient descent on proxy data."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from wmaudit.planning.attacks.objectives import OBJECTIVES
from wmaudit.planning.proxy import Moments, views
from wmaudit.planning.spec import PlanningSpec
from wmaudit.planning.threat import Perturbation, Threat
from wmaudit.planning.view import View

FIRST_STEP, MOMENTUM = 0.25, 0.8
BURST, MOST_STARTS = 12, 8  # the steps that each start gets
CHECKPOINTS = 0.22, 0.41, 0.57, 0.70, 0.80, 0.87, 0.93  # APGD's, as shares of the run


class Fitted(NamedTuple):
    pattern: Tensor
    pull: Tensor  # the mean gradient through the model
    dead_steps: int  # on which the model gave the pattern no gradient
    broken_steps: int  # on which the gradient was not finite; it counted as zero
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
    halves of the stretch. Two steps cannot show that, so a short run simply slows down.
    """

    def __init__(self, start: Tensor, steps: int, size: float = FIRST_STEP) -> None:
        self._pattern, self._heading = start, torch.zeros_like(start)
        self.size = start.new_full((), size)
        self._checkpoints, self._taken = {round(share * steps) for share in CHECKPOINTS}, 0
        self._losses: list[Tensor] = []

    def pattern(self) -> Tensor:
        return self._pattern

    def step(self, gradient: Tensor, loss: Tensor) -> None:
        self._heading = MOMENTUM * self._heading + gradient / gradient.norm().clamp_min(1e-20)
        self._pattern = (self._pattern - self.size * gradient.any() * self._heading.sign()).clamp(
            -1, 1
        )
        self._losses.append(loss)
        self._taken += 1
        if self._taken in self._checkpoints and len(self._losses) > 1:
            losses, self._losses = torch.stack(self._losses), []
            earlier, later = losses.tensor_split(2)
            gaining = earlier.mean() - later.mean() > 2 * losses.std() / len(losses) ** 0.5
            self.size = self.size.where(gaining, self.size / 2)


def _slopes(
    clean: View, frames: Tensor, pattern: Tensor, name: str, spec: PlanningSpec
) -> tuple[Tensor, ...]:
    """The loss, and its gradients: to the frames through the model, and to the pattern directly."""
    both = frames, pattern = [each.detach().requires_grad_() for each in (frames, pattern)]
    loss = OBJECTIVES[name](clean, clean.seeing(frames), pattern, spec) + 0 * pattern.sum()
    return loss.detach(), *torch.autograd.grad(loss, both, materialize_grads=True)


@dataclass
class Descent:
    """Runs of steps down one objective, and a tally of the gradients that they met."""

    name: str
    threat: Threat
    spec: PlanningSpec
    pull: Tensor
    advance: Callable[[int], None]
    dead: Tensor | int = 0
    broken: Tensor | int = 0

    @torch.enable_grad()
    def run(self, rule: Rule, batches: Iterable[View]) -> list[Tensor]:
        """One step on each batch. Gives the losses on the way."""
        losses = []
        for clean in batches:
            shown = rule.pattern().detach().requires_grad_()
            frames = clean.perturbed(Perturbation(self.threat, shown))
            loss, to_frames, own = clean.run(_slopes, frames, shown, self.name, self.spec)
            (through_model,) = torch.autograd.grad(frames, shown, to_frames)
            sound = (through_model + own).isfinite().all()
            self.dead, self.broken = self.dead + ~through_model.any(), self.broken + ~sound
            self.pull += through_model.where(sound, 0)
            rule.step((through_model + own).where(sound, 0), loss)
            losses.append(loss)
            self.advance(1)
        return losses

    def best_start(self, starts: Sequence[Tensor], batches: Sequence[View]) -> Tensor:
        """Where the start that ends lowest gets to, when all take the same few steps."""
        rules = [AutoStep(start, len(batches)) for start in starts]
        losses = torch.stack([torch.stack(self.run(rule, batches)) for rule in rules])
        ends = losses[:, -(len(batches) // 3) :].mean(1).nan_to_num(*[torch.inf] * 3)
        return rules[int(ends.argmin())].pattern()


def descend(
    name: str,
    moments: Moments,
    threat: Threat,
    spec: PlanningSpec,
    steps: int,
    seed: int,
    start: Tensor | None = None,
    advance: Callable[[int], None] = lambda _: None,
    pace: float = 1.0,
    given: Sequence[View] = (),
) -> Fitted:
    """Every step has new moments and new draws, so the result is good on average over both.

    Fits that are to be compared take the `given` batches in turn instead. Objectives have several
    valleys, and a few steps tell which is deepest, so up to half of the steps go to trying starts.
    """
    started, rng = time.perf_counter(), np.random.default_rng(seed)
    device = moments.agent.info.device
    batches = cycle(given) if given else views(moments, spec.fit.batch, rng)
    descent = Descent(name, threat, spec, torch.zeros(threat.shape, device=device), advance)

    def small() -> Tensor:
        """Random, since a distance has no gradient at zero."""
        return torch.from_numpy(rng.normal(0, 0.1, threat.shape)).float().tanh().to(device)

    left, tries = steps, min(steps // (2 * BURST), MOST_STARTS)
    if start is None and name != "trap" and tries > 1:
        start = descent.best_start([small() for _ in range(tries)], [*islice(batches, BURST)])
        left -= tries * BURST
    kind, size = (AdamOnTanh, spec.fit.lr) if name == "trap" else (AutoStep, FIRST_STEP)
    rule: Rule = kind(small() if start is None else start.to(device), left, pace * size)
    descent.run(rule, islice(batches, left))
    pattern, pull = rule.pattern().detach().cpu(), descent.pull.cpu() / steps
    return Fitted(
        pattern, pull, int(descent.dead), int(descent.broken), time.perf_counter() - started
    )
