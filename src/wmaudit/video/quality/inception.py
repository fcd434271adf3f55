"""FID's Inception network of 2015-12-05, from the weights that pytorch-fid publishes."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from wmaudit.core.errors import InputError
from wmaudit.core.weights import Weights
from wmaudit.video.quality.layers import bound, normed

CLASSES = 1008
# Each block's branches: the name, the number of layers, and whether it ends in two side by side.
A = (("1x1", 0, False), ("5x5", 2, False), ("3x3dbl", 3, False))
C = (("1x1", 0, False), ("7x7", 3, False), ("7x7dbl", 5, False))
E = (("1x1", 0, False), ("3x3", 2, True), ("3x3dbl", 3, True))
HALVING = {
    "6a": (("3x3", 0, False), ("3x3dbl", 3, False)),
    "7a": (("3x3", 2, False), ("7x7x3", 4, False)),
}
BLOCKS = {"5b": A, "5c": A, "5d": A, "6a": HALVING["6a"]}
BLOCKS |= dict.fromkeys(("6b", "6c", "6d", "6e"), C) | {"7a": HALVING["7a"], "7b": E, "7c": E}


def _unit(w: Weights, name: str, x: Tensor, stride: int = 1, padded: bool = True) -> Tensor:
    padding = "same" if padded and stride == 1 else "valid"
    return normed(w, name, F.conv2d(x, w[f"{name}.conv.weight"], None, stride, padding), 1e-3)


def _block(w: Weights, block: str, x: Tensor) -> Tensor:
    stem, halves, found = f"Mixed_{block}.branch", block in HALVING, []
    for branch, depth, forked in BLOCKS[block]:
        *body, last = [f"{stem}{branch}_{n + 1}" for n in range(depth)] or [f"{stem}{branch}"]
        y = x
        for name in body:
            y = _unit(w, name, y)
        found += [_unit(w, last + end, y, 1 + halves) for end in ("ab" if forked else [""])]
    if halves:
        return torch.cat([*found, F.max_pool2d(x, 3, 2)], 1)
    pooled = F.max_pool2d(x, 3, 1, 1) if block == "7c" else F.avg_pool2d(x, 3, 1, 1, False, False)
    return torch.cat([*found, _unit(w, f"{stem}_pool", pooled)], 1)


def features(w: Weights, frames: Tensor) -> Tensor:
    x = 2 * F.interpolate(frames, 299, mode="bilinear") - 1
    x = _unit(w, "Conv2d_2a_3x3", _unit(w, "Conv2d_1a_3x3", x, 2), padded=False)
    x = F.max_pool2d(_unit(w, "Conv2d_2b_3x3", x), 3, 2)
    x = F.max_pool2d(_unit(w, "Conv2d_4a_3x3", _unit(w, "Conv2d_3b_1x1", x), padded=False), 3, 2)
    for block in BLOCKS:
        x = _block(w, block, x)
    return x.mean((2, 3))


def load(weights: Weights, device: torch.device) -> Callable[[Tensor], Tensor]:
    if (classes := len(weights["fc.weight"])) != CLASSES:
        raise InputError(
            f"{weights.source} has {classes} classes, so it is not FID's network, which has "
            f"{CLASSES}. Use pytorch-fid's pt_inception-2015-12-05 file."
        )
    return bound(features, weights, device, 1)
