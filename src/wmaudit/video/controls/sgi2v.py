"""SG-I2V (arXiv 2411.04989): no training, but latents optimised until features follow the boxes."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from wmaudit.video.backbones import Context, Inputs
from wmaudit.video.boxes import Boxes, misalignment
from wmaudit.video.controls import guided
from wmaudit.video.scenes import Scene


class Settings(guided.Settings):
    cutoff: float = Field(gt=0)


def low_pass(change: Tensor, cutoff: float) -> Tensor:
    """Butterworth's filter, so that high spatial frequencies stay as they were."""
    y, x = (2 * torch.fft.fftfreq(n, device=change.device) for n in change.shape[-2:])
    response = 1 / (1 + ((y[:, None] ** 2 + x**2) / cutoff**2) ** 4)
    return torch.fft.ifft2(response * torch.fft.fft2(change)).real


class SGI2V(guided.Guided[Settings]):
    def steer(self, scene: Scene, context: Context, normal: Tensor, boxes: Boxes) -> dict[str, Any]:
        def loss(inputs: Inputs) -> Tensor:
            maps = self.feature_maps(inputs)
            losses = torch.stack([x.shape[2] * misalignment(x, boxes) for x in maps])
            return losses.sum(0) / sum(x.shape[2] for x in maps)

        goal = guided.Goal(lambda _: loss, partial(low_pass, cutoff=self.settings.cutoff))
        return {"guide": self.guide(context, boxes.paths, goal)}
