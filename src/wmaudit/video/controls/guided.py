"""The loop of the training-free methods: ahead of some steps, the latents descend a loss."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from pydantic import Field
from torch import Tensor

from wmaudit.core.spec import Section
from wmaudit.video.backbones import Context, Guide, Inputs
from wmaudit.video.controls import steered

PROBE = 0.05  # the RMS step of a central difference, well above bfloat16's rounding


class Updates(Section):
    """What happens ahead of a guided step."""

    iterations: int = Field(ge=0, le=1000)
    lr: float = Field(ge=0)
    unit: Literal["noise", "latent"] = "noise"  # of lr: the step's σ, or the pipeline's latents
    least_noise: float = Field(0.0, ge=0)  # a lower σ counts as this, so that late steps matter
    optimiser: Literal["adam", "sign", "sgd"] = "adam"  # sign starts Adam afresh at each update
    damping: float = Field(0.0, ge=0)  # gradients below this many times their RMS move little
    weight_decay: float = Field(0.0, ge=0)


class Settings(Updates, steered.Settings):
    """Steps `first` to `last` are guided."""

    first: int = Field(ge=0)


SettingsT = TypeVar("SettingsT", bound=Settings)
Loss = partial[Tensor]  # from Inputs, one value per row; all else that varies is in its `args`


class Goal(NamedTuple):
    loss: Callable[[Tensor], Loss]  # at a noise level
    keep: Callable[[Tensor], Tensor] = lambda change: change  # the part of the change that stays
    conditional: bool = True  # whether the UNet sees the image


@torch.enable_grad()
def _to_sample(loss: Callable[..., Tensor], given: tuple[Any, ...], inputs: Inputs) -> Tensor:
    sample = inputs.sample.detach().requires_grad_()
    return torch.autograd.grad(loss(*given, inputs._replace(sample=sample)).sum(), sample)[0]


class Guided(steered.Steered[SettingsT]):
    def guide(
        self, context: Context, paths: Tensor, goal: Goal, later: Updates | None = None
    ) -> Guide:
        """`paths` are those that the goal was made from. `later` updates follow the usual steps."""
        own, backbone = self.settings, self.backbone
        s, steps = (
            later or own,
            range(own.last + 1, own.steps) if later else range(own.first, own.last + 1),
        )

        def guide(step: int, latents: Tensor, sigma: Tensor) -> Tensor:
            if step not in steps:
                return latents
            unit = sigma.clamp_min(s.least_noise) if s.unit == "noise" else backbone.unit(sigma)
            loss, latents = goal.loss(sigma), latents.expand(len(paths), -1, -1, -1, -1)

            @torch.enable_grad()
            def seen(free: Tensor) -> Inputs:
                return backbone.inputs(free * unit, sigma, context, goal.conditional)

            @torch.enable_grad()
            def total(free: Tensor) -> Tensor:
                return loss(seen(free)).sum()

            def slope(free: Tensor) -> Tensor:
                inputs = seen(free)
                onward = self.run(_to_sample, loss.func, loss.args, inputs)
                return torch.autograd.grad(inputs.sample, free, onward)[0]

            start = latents.detach() / unit
            change, steepness = self._descend(slope, start, s)
            if paths.requires_grad:
                change = change + Mixed.apply(paths, start, total, change.norm() / steepness)
            return latents + goal.keep(change * unit)

        return guide

    @staticmethod
    def _descend(
        slope: Callable[[Tensor], Tensor], start: Tensor, s: Updates
    ) -> tuple[Tensor, Tensor]:
        """The change that the updates make, and the size of the last gradient."""
        free, steepness = start.clone().requires_grad_(), start.new_ones(())
        kind = torch.optim.SGD if s.optimiser == "sgd" else torch.optim.AdamW
        optimiser = kind([free], s.lr, weight_decay=s.weight_decay)
        for _ in range(s.iterations):
            free.grad = slope(free)
            steepness = free.grad.norm().clamp_min(1e-20)
            if s.damping:
                typical = free.grad.square().mean((1, 2, 3, 4), True).sqrt()
                free.grad /= free.grad.abs() + s.damping * typical + 1e-20
            optimiser.step()
            if s.optimiser == "sign":
                optimiser.state.clear()
        return free.detach() - start, steepness


class Mixed(torch.autograd.Function):
    """Zero, with the gradient that a step of size `rate` down `total` has to the paths.

    That is a mixed second derivative, which grid_sample lacks, so it is a central difference.
    """

    @staticmethod
    def forward(ctx: Any, paths: Tensor, start: Tensor, total: Any, rate: Tensor) -> Tensor:
        ctx.kept = paths, start, total, rate
        return torch.zeros_like(start)

    @staticmethod
    def backward(ctx: Any, onward: Tensor) -> tuple[Tensor, None, None, None]:
        paths, start, total, rate = ctx.kept
        reach = PROBE / onward.square().mean().sqrt().clamp_min(1e-20)
        ahead, behind = (
            torch.autograd.grad(total(start + side * reach * onward), paths, retain_graph=True)[0]
            for side in (1, -1)
        )
        return rate * (behind - ahead) / (2 * reach), None, None, None
