"""SG-I2V (arXiv 2411.04989): no training, but latents optimised until features follow the boxes."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from wmaudit.video.backbones import Context, Inputs
from wmaudit.video.boxes import Boxes, misalignment
from wmaudit.video.controls import guided, hooks
from wmaudit.video.scenes import Scene


class Settings(guided.Settings):
    cutoff: float = Field(gt=0)
    finish: guided.Updates | None = None  # after `last`, to align the `detail` layers alone


def low_pass(change: Tensor, cutoff: float) -> Tensor:
    """Butterworth's filter, so that high spatial frequencies stay as they were."""
    y, x = (2 * torch.fft.fftfreq(n, device=change.device) for n in change.shape[-2:])
    response = 1 / (1 + ((y[:, None] ** 2 + x**2) / cutoff**2) ** 4)
    return torch.fft.ifft2(response * torch.fft.fft2(change)).real


class SGI2V(guided.Guided[Settings]):
    def steer(self, scene: Scene, context: Context, normal: Tensor, boxes: Boxes) -> dict[str, Any]:
        s = self.settings
        goal = guided.Goal(lambda _: partial(self._loss, boxes), partial(low_pass, cutoff=s.cutoff))
        move = self.guide(context, boxes.paths, goal)
        if not (s.finish and s.detail and s.iterations * s.lr):
            return {"guide": move}
        # The image's own channels stand still, so they would pull against a moving box.
        goal = guided.Goal(lambda _: partial(self._detail_loss, boxes), conditional=False)
        finish = self.guide(context, boxes.paths, goal, s.finish)
        return {"guide": lambda step, z, sigma: finish(step, move(step, z, sigma), sigma)}

    def _loss(self, boxes: Boxes, inputs: Inputs) -> Tensor:
        maps = self.feature_maps(inputs)
        losses = torch.stack([x.shape[2] * misalignment(x, boxes) for x in maps])
        return losses.sum(0) / sum(x.shape[2] for x in maps)

    def _detail_loss(self, boxes: Boxes, inputs: Inputs) -> Tensor:
        found = self.details(hooks.outputs(self.backbone, inputs, [*self.settings.detail]))
        return torch.stack([misalignment(x, boxes) for x in hooks.as_maps(found, inputs)]).sum(0)
