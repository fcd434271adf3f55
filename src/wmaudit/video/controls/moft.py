"""MOFT (arXiv 2405.14864): latents optimised until their motion features match a reference's.

A motion feature is a UNet feature less its mean over the frames, on the channels that respond most
to panning. The release takes a direction and no path. Here the reference is the image's latent,
panned along the path wherever the box is or began. It is a target for features, and is never shown.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from wmaudit.core.noise import Noise
from wmaudit.video.backbones import Backbone, Context, Inputs
from wmaudit.video.boxes import Boxes, unit_grid
from wmaudit.video.controls import guided, hooks
from wmaudit.video.controls.memo import LastImage
from wmaudit.video.scenes import Scene

PAN = 0.35  # how far the calibration clips travel, as a share of the frame
CALIBRATION_NOISE = 0.6  # about σ at the release's timestep 200
MARGIN, EDGE = 1.25, 8.0  # of a box's region, in half sides


class Settings(guided.Settings):
    feature: str  # the layer whose output is the feature
    channels: int = Field(ge=1)


def shifted(image: Tensor, offsets: Tensor) -> Tensor:
    """`image` (1 or B, 1, C, h, w), moved by `offsets` (B, F, h, w, 2) in shares of the frame."""
    rows, frames, height, width, _ = offsets.shape
    grid = (unit_grid(height, width, image.device) - 2 * offsets).flatten(1, 2)
    maps = image[:, 0].expand(rows, -1, -1, -1)
    moved = F.grid_sample(maps, grid, padding_mode="border", align_corners=False)
    return moved.unflatten(2, (frames, height)).transpose(1, 2)


def cover(boxes: Boxes, side: tuple[int, ...]) -> Tensor:
    """About 1 in and just around each box, and 0 elsewhere: (B, N, F, h, w)."""
    return (EDGE * (MARGIN - boxes.places(side).abs().amax(-1))).sigmoid()


def reference(image: Tensor, boxes: Boxes) -> Tensor:
    """A latent video whose regions pan as their boxes do. A box covers what another has left."""
    side = image.shape[-2:]
    places, inside = boxes.places(side), cover(boxes, side)[..., None]
    offsets = (places[:, :, :1] - places) * boxes.half / boxes.extent
    field = torch.zeros_like(offsets[:, 0])
    for weights in (inside[:, :, :1].expand_as(inside), inside):
        for offset, weight in zip(offsets.unbind(1), weights.unbind(1), strict=True):
            field = field.lerp(offset, (weight > 0.5).float())
    return shifted(image, field)


def motion_channels(features: Tensor, count: int) -> Tensor:
    """Those that weigh most in the two main components of the panning clips' first frames."""
    samples = features[:, 0].movedim(1, -1).flatten(0, -2)
    _, components = torch.linalg.eigh(torch.cov(samples.T))
    return components[:, -2:].norm(dim=1).topk(min(count, len(components))).indices


class MOFT(guided.Guided[Settings]):
    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__(backbone, settings)
        self._calibrated = LastImage[Tensor]()

    def hooked(self) -> list[str]:
        return [*super().hooked(), self.settings.feature]

    def motion(self, inputs: Inputs) -> Tensor:
        found = hooks.outputs(self.backbone, inputs, [self.settings.feature])
        features = hooks.as_maps(found, inputs)[0].float()
        return features - features.mean(1, keepdim=True)

    def steer(self, scene: Scene, context: Context, normal: Tensor, boxes: Boxes) -> dict[str, Any]:
        seen = torch.tensor(np.append(scene.image, bytearray(scene.prompt, "utf-8")))
        channels = self._calibrated(seen, lambda: self._channels(scene))
        panned = reference(context.image, boxes)

        def region(side: tuple[int, ...]) -> Tensor:
            return cover(boxes, side).amax((1, 2))[:, None, None]

        def loss_at(sigma: Tensor) -> guided.Loss:
            noisy = self.backbone.inputs(panned + sigma * normal, sigma, context)
            target = self.run(self.motion, noisy)[:, :, channels]
            return partial(self._loss, channels, target, region(target.shape[-2:]))

        goal = guided.Goal(loss_at, lambda change: change * region(change.shape[-2:]))
        return {"guide": self.guide(context, boxes.paths, goal)}

    def _loss(self, channels: Tensor, target: Tensor, mask: Tensor, inputs: Inputs) -> Tensor:
        error = (self.motion(inputs)[:, :, channels] - target).square()
        return (mask * error).mean((1, 2, 3, 4)) / mask.mean((1, 2, 3, 4))

    @torch.no_grad()
    def _channels(self, scene: Scene) -> Tensor:
        """From the scene's image, panned in four directions."""
        backbone, noise = self.backbone, Noise.seeded([0])
        context, (frames, _, *side) = backbone.context(scene, noise), backbone.latent_shape
        image, clips, normal = context.image, [], noise.normal(*backbone.latent_shape)
        sigma = image.new_tensor(CALIBRATION_NOISE)
        travel = torch.linspace(0, PAN, frames).view(1, -1, 1, 1, 1).expand(-1, -1, *side, 2)
        for direction in torch.cat([torch.eye(2), -torch.eye(2)]):
            clip = shifted(image, (travel * direction).to(image)) + sigma * normal.to(image)
            clips.append(self.motion(backbone.inputs(clip, sigma, context))[:, :1])
        return motion_channels(torch.cat(clips), self.settings.channels)
