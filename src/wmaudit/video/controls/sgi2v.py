"""SG-I2V (arXiv 2411.04989): no training, but latents optimised until features follow the boxes."""

from __future__ import annotations

from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from wmaudit.video.boxes import Boxes, misalignment
from wmaudit.video.controls import steered


class Settings(steered.Settings):
    """Steps `first` to `last` are guided. `lr` is in units of the step's noise level."""

    first: int = Field(ge=0)
    iterations: int = Field(ge=0)
    lr: float = Field(ge=0)
    weight_decay: float = Field(ge=0)
    cutoff: float = Field(gt=0)


def keep_detail(optimised: Tensor, original: Tensor, cutoff: float) -> Tensor:
    """Low spatial frequencies from `optimised` and high ones from `original`, by Butterworth."""
    y, x = (2 * torch.fft.fftfreq(n, device=original.device) for n in original.shape[-2:])
    low_pass = 1 / (1 + ((y[:, None] ** 2 + x**2) / cutoff**2) ** 4)
    return original + torch.fft.ifft2(low_pass * torch.fft.fft2(optimised - original)).real


class SGI2V(steered.Steered[Settings]):
    def steer(self, image: Tensor, boxes: Boxes) -> dict[str, Any]:
        s = self.settings

        @torch.enable_grad()
        def guide(step: int, latents: Tensor, sigma: Tensor) -> Tensor:
            if not s.first <= step <= s.last:
                return latents
            free = (latents / sigma).requires_grad_()
            optimiser = torch.optim.AdamW([free], s.lr, weight_decay=s.weight_decay)
            for _ in range(s.iterations):
                features = self.aligned(self.backbone.inputs(free * sigma, sigma, image))
                (free.grad,) = torch.autograd.grad(misalignment(features, boxes).sum(), free)
                optimiser.step()
            return keep_detail(free.detach() * sigma, latents, s.cutoff)

        return {"guide": guide}
