"""Fitting one pattern for all frames by gradient descent on proxy data."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wmaudit.planning.agent import Imagined
from wmaudit.planning.proxy import Moments
from wmaudit.planning.spec import Fit
from wmaudit.planning.threat import Threat

# A loss to minimise, from the clean futures, the patched ones and the pattern.
Objective = Callable[[Imagined, Imagined, Tensor], Tensor]


class Fitted(NamedTuple):
    pattern: Tensor
    dead_steps: int  # on which the model gave the pattern no gradient
    broken_steps: int  # on which the gradient was not finite; they were skipped


@torch.enable_grad()
def descend(
    objective: Objective,
    moments: Moments,
    threat: Threat,
    settings: Fit,
    seed: int,
    advance: Callable[[int], None] = lambda _: None,
) -> Fitted:
    """Adam on ρ, where the pattern is tanh(ρ)."""
    rng = np.random.default_rng(seed)
    # A small random start: a distance has no gradient at zero.
    start = torch.from_numpy(rng.normal(0, 0.1, threat.shape)).float()
    rho = start.to(moments.agent.info.device).requires_grad_()
    optimiser = torch.optim.Adam([rho], settings.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, settings.steps)
    dead = broken = 0
    for _ in range(settings.steps):
        rows = torch.from_numpy(rng.integers(len(moments), size=settings.batch))
        seeds = rng.integers(2**62, size=settings.batch).tolist()
        with torch.no_grad():
            clean = moments.imagine(rows, seeds)
        # Two views of one pattern keep the model's gradient apart from the regularisers'.
        shown, regularised = rho.tanh(), rho.tanh()
        patched = moments.imagine(rows, seeds, partial(threat.apply, pattern=shown))
        loss = objective(clean, patched, regularised) + 0 * rho.sum()
        through_model, gradient = torch.autograd.grad(loss, [shown, rho], materialize_grads=True)
        dead += not through_model.any()
        finite = bool(gradient.isfinite().all())
        broken += not finite
        rho.grad = gradient if finite else None
        optimiser.step()
        schedule.step()
        advance(1)
    return Fitted(rho.detach().tanh().cpu(), dead, broken)
