"""DragAnything's ControlNet: a copy of the UNet's way down that also reads two control maps."""

from __future__ import annotations

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wmaudit.video import unet
from wmaudit.video.backbone import Backbone
from wmaudit.video.boxes import Boxes, gaussian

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


def entities(backbone: Backbone, image: Tensor, boxes: Boxes) -> Tensor:
    """Each object's diffusion features (B, N, C): the UNet's last, on the image, over its disc."""
    inputs = backbone.inputs(image, image.new_tensor(ENTITY_NOISE), image)
    features = unet.ascend(backbone.unet, unet.descend(backbone.unet, inputs)).float()
    first = boxes._replace(paths=boxes.paths[: len(image), :, :1], warps=None)
    # An object smaller than a cell takes the features of the nearest cells.
    weights = (-2 * first.places(features.shape[-2:]).square().sum(-1)).flatten(2).softmax(-1)
    return F.layer_norm(weights @ features.flatten(2).mT, features.shape[1:2])


class ControlNet(nn.Module):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        source = backbone.unet
        for name in COPIED.split():
            self.add_module(name, copy.deepcopy(getattr(source, name)))
        self._side, self._stride = source.config.sample_size, backbone.stride
        first = width = source.conv_in.out_channels
        self.heat_embedding, self.entity_embedding = (
            nn.Sequential(nn.Conv2d(inputs, first, 1), nn.SiLU(), nn.Conv2d(first, first, 1))
            for inputs in (self._stride**2, first)
        )
        skips = [first]
        for block, width in zip(source.down_blocks, source.config.block_out_channels, strict=True):
            skips += [width] * (len(block.resnets) + (block.downsamplers is not None))
        self.controlnet_down_blocks = nn.ModuleList(zero_convolution(n, n) for n in skips)
        self.controlnet_mid_block = zero_convolution(width, width)

    def embed(self, boxes: Boxes, vectors: Tensor, present: Tensor | float = 1.0) -> Tensor:
        """Both maps, encoded: Gaussians at full size, and discs that hold the entity `vectors`.

        `present` (B, N, 1, 1, 1) is 0 for the objects that only pad a training batch.
        """
        fine, coarse = (boxes.places((n, n)) for n in (self._side * self._stride, self._side))
        heat = (present * gaussian(fine)).amax(1).flatten(0, 1)[:, None]
        vectors = vectors.expand(len(boxes.paths), -1, -1)
        filled = torch.einsum("bnfhw,bnc->bfchw", present * discs(coarse), vectors).flatten(0, 1)
        dtype = self.controlnet_mid_block.weight.dtype
        heat = F.pixel_unshuffle(4 * heat, self._stride)
        return self.heat_embedding(heat.to(dtype)) + self.entity_embedding(filled.to(dtype))

    def forward(self, frozen: Any, inputs: unet.Inputs, embedded: Tensor) -> Tensor:
        """The output of the UNet `frozen`, with this network's residuals added."""
        own, state = unet.descend(self, inputs, embedded), unet.descend(frozen, inputs)
        parts = zip(state.skips, self.controlnet_down_blocks, own.skips, strict=True)
        skips = tuple(skip + layer(residual) for skip, layer, residual in parts)
        hidden = state.hidden + self.controlnet_mid_block(own.hidden)
        return unet.predict(frozen, state._replace(hidden=hidden, skips=skips))
