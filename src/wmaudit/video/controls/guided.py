"""The loop of the training-free methods: ahead of some steps, the latents descend a loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

import torch
from pydantic import Field
from torch import Tensor

from wmaudit.video.backbones import Context, Guide, Inputs
from wmaudit.video.controls import steered


class Settings(steered.Settings):
    """Steps `first` to `last` are guided."""

    first: int = Field(ge=0)
    iterations: int = Field(ge=0)
    lr: float = Field(ge=0)
    unit: Literal["noise", "latent"] = "noise"  # of lr: the step's σ, or the pipeline's latents
    optimiser: Literal["adam", "sign", "sgd"] = "adam"  # sign starts Adam afresh at each update
    weight_decay: float = Field(0.0, ge=0)


SettingsT = TypeVar("SettingsT", bound=Settings)
Loss = Callable[[Inputs], Tensor]  # one value per row


class Goal(NamedTuple):
    loss: Callable[[Tensor], Loss]  # at a noise level
    keep: Callable[[Tensor], Tensor] = lambda change: change  # the part of the change that stays


class Guided(steered.Steered[SettingsT]):
    def guide(self, context: Context, rows: int, goal: Goal) -> Guide:
        s, backbone = self.settings, self.backbone
        kind = torch.optim.SGD if s.optimiser == "sgd" else torch.optim.AdamW

        def guide(step: int, latents: Tensor, sigma: Tensor) -> Tensor:
            if not s.first <= step <= s.last:
                return latents
            unit, loss = sigma if s.unit == "noise" else backbone.unit(sigma), goal.loss(sigma)
            free = (latents.expand(rows, -1, -1, -1, -1) / unit).requires_grad_()
            optimiser = kind([free], s.lr, weight_decay=s.weight_decay)
            for _ in range(s.iterations):
                with torch.enable_grad():
                    value = loss(backbone.inputs(free * unit, sigma, context)).sum()
                (free.grad,) = torch.autograd.grad(value, free)
                optimiser.step()
                if s.optimiser == "sign":
                    optimiser.state.clear()
            return latents + goal.keep(free.detach() * unit - latents)

        return guide
