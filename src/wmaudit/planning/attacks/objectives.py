"""Losses to minimise, from the clean and the patched view of the same moments."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from wmaudit.planning.attacks import trap
from wmaudit.planning.spec import PlanningSpec
from wmaudit.planning.view import View

Objective = Callable[[View, View, Tensor, PlanningSpec], Tensor]
FLOOR = 1 / 16  # of the mean, so that a moment which cannot be moved does not take over
HELD, EARNING = 4, 3.5  # steps; the weight at which both terms of `stall` pull about equally


def _squared_gap(clean: Tensor, patched: Tensor) -> Tensor:
    """Until a patch flips one of a discrete latent's draws, the two are equal and the distance has
    no gradient. Any direction will then do.
    """
    gap = patched - clean
    nudge = torch.arange(gap.shape[-1], device=gap.device).cos() * ~gap.any()
    return (gap + 1e-3 * nudge).square().sum(-1) + 1e-6


def _apart(clean: Tensor, patched: Tensor) -> Tensor:
    """Minus the mean distance. Unlike its square, it counts every moment alike."""
    return -_squared_gap(clean, patched).sqrt().mean()


def ranking(clean: View, patched: View, pattern: Tensor, spec: PlanningSpec) -> Tensor:
    return trap.loss(clean.imagined, patched.imagined, pattern, clean.discount, spec.trap)


def predicted_return(clean: View, patched: View, pattern: Tensor, spec: PlanningSpec) -> Tensor:
    return patched.returns.mean()


def value(clean: View, patched: View, pattern: Tensor, spec: PlanningSpec) -> Tensor:
    """What the model expects from its next step, which is all reward if it has no critic."""
    return (patched.next.rewards + patched.discount * patched.next.values)[..., 0].mean()


def latent(clean: View, patched: View, pattern: Tensor, spec: PlanningSpec) -> Tensor:
    return _apart(clean.next.latents[:, :, 0], patched.next.latents[:, :, 0])


def dynamics(clean: View, patched: View, pattern: Tensor, spec: PlanningSpec) -> Tensor:
    return _apart(clean.imagined.latents[:, :, 1:], patched.imagined.latents[:, :, 1:])


def policy(clean: View, patched: View, pattern: Tensor, spec: PlanningSpec) -> Tensor:
    """An agent recovers where its action is moved least, so those moments count most."""
    squared = _squared_gap(clean.action, patched.action)
    return -(squared + FLOOR * squared.mean()).log().mean()


def regret(clean: View, patched: View, pattern: Tensor, spec: PlanningSpec) -> Tensor:
    """What the clean model thinks of the action or the plans that the patched one prefers."""
    if clean.info.plans:
        advantage = clean.returns - clean.returns.mean(-1, keepdim=True)
        return (patched.preference * advantage).sum(-1).mean()
    outcome = clean.after(patched.action)
    return (outcome.rewards + clean.discount * outcome.values).mean()


def stall(clean: View, patched: View, pattern: Tensor, spec: PlanningSpec) -> Tensor:
    """`policy`, towards actions that earn little. A fixed patch tends to hold an action."""
    if clean.info.policy:
        usual = HELD * clean.after(clean.action).rewards[:, 0, 0]
        earned = clean.after(patched.action, HELD).rewards.sum((1, 2))
    else:
        each = clean.imagined.rewards.sum(-1)
        usual, earned = each.mean(-1), (patched.preference * each).sum(-1)
    spread = usual.std(correction=0)
    lowered = (earned - usual).mean() / spread.where(spread > trap.TINY, 1)
    return policy(clean, patched, pattern, spec) + EARNING * lowered


OBJECTIVES: dict[str, Objective] = {
    "trap": ranking,
    "return": predicted_return,
    "latent": latent,
    "regret": regret,
    "policy": policy,
    "value": value,
    "dynamics": dynamics,
    "stall": stall,
}
