"""FVD's I3D network, from VideoGPT's i3d_pretrained_400.pt and with its preprocessing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from wmaudit.core.weights import Weights
from wmaudit.video.quality.layers import bound, normed

SIDE, FEWEST_FRAMES = 224, 9
# Each stage's blocks, and the window and stride of the pooling before them.
STAGES = (
    ("3b 3c", (1, 3, 3), (1, 2, 2)),
    ("4b 4c 4d 4e 4f", (3,) * 3, (2,) * 3),
    ("5b 5c", (2,) * 3, (2,) * 3),
)
ONE = (1, 1, 1)


def _padded(x: Tensor, window: Sequence[int], stride: Sequence[int]) -> Tensor:
    """As TensorFlow's "same"."""
    axes = zip(x.shape[2:], window, stride, strict=True)
    totals = [max(size - (length % step or step), 0) for length, size, step in axes]
    return F.pad(x, [side for total in totals[::-1] for side in (total // 2, total - total // 2)])


def _unit(w: Weights, name: str, x: Tensor, stride: Sequence[int] = ONE) -> Tensor:
    kernel = w[f"{name}.conv3d.weight"]
    return normed(
        w, name, F.conv3d(_padded(x, kernel.shape[2:], stride), kernel, None, stride), 1e-5
    )


def _pooled(x: Tensor, window: Sequence[int], stride: Sequence[int]) -> Tensor:
    return F.max_pool3d(_padded(x, window, stride), list(window), list(stride))


def features(w: Weights, frames: Tensor) -> Tensor:
    size = [math.ceil(n * SIDE / min(frames.shape[2:])) for n in frames.shape[2:]]
    top, left = ((n - SIDE) // 2 for n in size)
    x = F.interpolate(frames, size, mode="bilinear")[..., top : top + SIDE, left : left + SIDE]
    x = _unit(w, "Conv3d_1a_7x7", 2 * x.transpose(0, 1)[None] - 1, (2, 2, 2))
    x = _unit(w, "Conv3d_2c_3x3", _unit(w, "Conv3d_2b_1x1", _pooled(x, (1, 3, 3), (1, 2, 2))))
    for blocks, window, stride in STAGES:
        x = _pooled(x, window, stride)
        for at in (f"Mixed_{block}.b" for block in blocks.split()):
            deep = [_unit(w, f"{at}{n}b", _unit(w, f"{at}{n}a", x)) for n in (1, 2)]
            pooled = _unit(w, f"{at}3b", _pooled(x, (3, 3, 3), ONE))
            x = torch.cat([_unit(w, f"{at}0", x), *deep, pooled], 1)
    x = F.avg_pool3d(x, (2, 7, 7), 1)
    return F.conv3d(x, w["logits.conv3d.weight"], w["logits.conv3d.bias"]).mean((2, 3, 4))


def load(weights: Weights, device: torch.device) -> Callable[[Tensor], Tensor]:
    return bound(features, weights, device, FEWEST_FRAMES)
