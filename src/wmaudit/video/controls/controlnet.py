"""DragAnything's ControlNet: a copy of the UNet's way down that also reads two control maps."""

from __future__ import annotations

import copy
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from wmaudit.video.backbones import Backbone, Context, Inputs, svd_unet
from wmaudit.video.boxes import Boxes, gaussian
from wmaudit.video.scenes import Scene

COPIED = "conv_in time_proj time_embedding add_time_proj add_embedding down_blocks mid_block"
ENTITY_NOISE, EDGE = 0.1, 8.0


def zero_convolution(inputs: int, outputs: int) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, 1)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def discs(places: Tensor) -> Tensor:
    """1 within each box's inscribed ellipse, with a soft edge."""
    return (EDGE / 2 * (1 - places.square().sum(-1))).sigmoid()


def pooled(features: Tensor, boxes: Boxes) -> Tensor:
    """`features` (B, C, h, w), averaged over each object in the first frame: (B, N, C)."""
    first = boxes._replace(paths=boxes.paths[: len(features), :, :1], warps=None)
    # An object smaller than a cell takes the features of the nearest cells.
    weights = (-2 * first.places(features.shape[-2:]).square().sum(-1)).flatten(2).softmax(-1)
    return weights @ features.float().flatten(2).mT


def carried(features: Tensor, boxes: Boxes) -> Tensor:
    """`features` (1 or B, C, h, w), moved along with each box: (B, N, F, h, w, C)."""
    places = boxes.places(features.shape[-2:])
    grid = 2 * (boxes.paths[:, :, :1, None, None] + places * boxes.half) / boxes.extent - 1
    maps = features.float().expand(len(grid), -1, -1, -1)
    moved = F.grid_sample(maps, grid.flatten(1, 3), padding_mode="border", align_corners=False)
    return moved.movedim(1, -1).unflatten(1, grid.shape[1:4])


def image_features(backbone: Backbone, context: Context) -> Tensor:
    """The UNet's last features on the image, (B, C, h, w)."""
    inputs = backbone.inputs(context.image, context.image.new_tensor(ENTITY_NOISE), context)
    return svd_unet.ascend(backbone.unet, svd_unet.descend(backbone.unet, inputs))


class ControlNet(nn.Module):
    """A subclass encodes the maps."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        for name in COPIED.split():
            self.add_module(name, copy.deepcopy(getattr(source, name)))
        self.width = width = source.conv_in.out_channels
        skips, self.depths = [width], [0]  # each skip's channels, and the block that gives it
        for depth, block in enumerate(source.down_blocks):
            count, width = len(block.resnets), source.config.block_out_channels[depth]
            count += block.downsamplers is not None
            skips, self.depths = skips + [width] * count, self.depths + [depth] * count
        self.gains = [1] * len(skips)
        self.controlnet_down_blocks = nn.ModuleList(zero_convolution(n, n) for n in skips)
        self.controlnet_mid_block = zero_convolution(width, width)

    def maps(self, backbone: Backbone, scene: Scene, context: Context, boxes: Boxes) -> Tensor:
        """The encoded control maps, (B * F, C, h, w)."""
        raise NotImplementedError

    def forward(self, frozen: Any, inputs: Inputs, embedded: Tensor) -> Tensor:
        """The output of the UNet `frozen`, with this network's residuals added."""
        own, state = svd_unet.descend(self, inputs, embedded), svd_unet.descend(frozen, inputs)
        parts = zip(state.skips, self.controlnet_down_blocks, own.skips, self.gains, strict=True)
        skips = tuple(skip.add(layer(x), alpha=gain) for skip, layer, x, gain in parts)
        hidden = state.hidden + self.controlnet_mid_block(own.hidden)
        return svd_unet.predict(frozen, state._replace(hidden=hidden, skips=skips))


class SmallControlNet(ControlNet):
    """The bundled one. Its entity features come from the backbone itself.

    A disc holds the mean of its object's features or, if `pointwise`, each point's own.
    """

    def __init__(self, backbone: Backbone, pointwise: bool) -> None:
        super().__init__(backbone.unet)
        self._pointwise = pointwise
        self._cells, self._stride, width = backbone.latent_shape[-2:], backbone.stride, self.width
        self.heat_embedding, self.entity_embedding = (
            nn.Sequential(nn.Conv2d(inputs, width, 1), nn.SiLU(), nn.Conv2d(width, width, 1))
            for inputs in (self._stride**2, width)
        )

    def maps(self, backbone: Backbone, scene: Scene, context: Context, boxes: Boxes) -> Tensor:
        return self.embed(boxes, image_features(backbone, context))

    def embed(self, boxes: Boxes, features: Tensor, present: Tensor | float = 1.0) -> Tensor:
        """Gaussians at full size, and discs that hold the objects' `features`.

        `present` (B, N, 1, 1, 1) is 0 for the objects that only pad a training batch.
        """
        fine = boxes.places(tuple(n * self._stride for n in self._cells))
        heat = (present * gaussian(fine)).amax(1).flatten(0, 1)[:, None]
        if self._pointwise:
            entities = carried(features, boxes)
        else:
            entities = pooled(features, boxes)[:, :, None, None, None]
        inside = (present * discs(boxes.places(self._cells)))[..., None]
        filled = (
            (inside * F.layer_norm(entities, (self.width,))).sum(1).flatten(0, 1).movedim(-1, 1)
        )
        dtype = self.controlnet_mid_block.weight.dtype
        heat = F.pixel_unshuffle(4 * heat, self._stride)
        return self.heat_embedding(heat.to(dtype)) + self.entity_embedding(filled.to(dtype))
