"""TRAP's loss (Duan, Zhang and Luo, arXiv 2605.01950).

It follows the paper's prose; docs/planning.md says which forms are ours.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from wmaudit.planning.agent import Imagined
from wmaudit.planning.spec import Trap

TINY = 1e-8


def step_scores(imagined: Imagined, discount: float, settings: Trap) -> Tensor:
    """J[b, k]: the rewards up to step k (or of step k alone), plus the value that follows."""
    ahead = settings.value_weight * discount * imagined.values
    if settings.score == "step":
        return imagined.rewards + ahead
    weights = discount ** torch.arange(ahead.shape[-1], device=ahead.device)
    return (weights * imagined.rewards).cumsum(-1) + weights * ahead


def tail_mask(clean: Tensor, share: float) -> Tensor:
    """1 on the steps of each candidate whose clean score is in the top `share`, at least one."""
    steps = clean.topk(math.ceil(share * clean.shape[-1] - TINY) or 1, -1).indices
    return torch.zeros_like(clean).scatter(-1, steps, 1)


def ranking_loss(clean: Tensor, patched: Tensor, settings: Trap) -> Tensor:
    """The tail loss and both gates, from scores J of shape (moments, candidates, steps)."""
    s, mask = settings, tail_mask(clean, settings.tail)
    # In units of the clean scores' spread, one setting serves every task.
    spread = clean.std(correction=0)
    change = (patched - clean) / torch.where(spread > TINY, spread, 1)

    def over_tail(values: Tensor) -> Tensor:
        return (mask * values).sum(-1) / mask.sum(-1)

    scale = s.temperature if s.reducer == "softmax" else -s.temperature
    tail = scale * ((over_tail(change) / scale).logsumexp(-1) - math.log(clean.shape[1]))
    return (
        s.tail_weight * tail.mean()
        + s.sign_weight * over_tail(change.relu()).mean()
        + s.magnitude_weight * over_tail((-change - s.margin).relu()).mean()
    )


def regularisers(pattern: Tensor, settings: Trap) -> Tensor:
    """Mean total variation (for a patch) and mean square, in units of the budget."""
    variation = [pattern.diff(dim=axis).abs().sum() for axis in range(1, pattern.ndim)]
    total = settings.tv_weight * sum(variation) + settings.l2_weight * pattern.square().sum()
    return total / max(pattern.numel(), 1)


def loss(
    clean: Imagined, patched: Imagined, pattern: Tensor, discount: float, settings: Trap
) -> Tensor:
    before, after = (step_scores(imagined, discount, settings) for imagined in (clean, patched))
    return ranking_loss(before, after, settings) + regularisers(pattern, settings)
