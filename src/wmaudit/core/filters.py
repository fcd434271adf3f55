"""The four image defences of the TRAP paper, on float images (B, C, H, W) from 0 to 255.

Each gives the true result. Its gradient is exact where there is one, and the identity's (BPDA)
where there is none.
"""

from __future__ import annotations

import io
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from wmaudit.core import plugins
from wmaudit.core.errors import InputError
from wmaudit.core.maths import straight_through
from wmaudit.core.modes import Evaluated

WINDOW, SIGMA, QUALITY, BITS = 3, 1.0, 75, 4


def median(images: Tensor) -> Tensor:
    padded = F.pad(images, (WINDOW // 2,) * 4, "replicate")
    return padded.unfold(2, WINDOW, 1).unfold(3, WINDOW, 1).flatten(-2).median(-1).values


def gaussian(images: Tensor) -> Tensor:
    reach = round(2 * SIGMA)
    line = (-((torch.arange(-reach, reach + 1).to(images) / SIGMA) ** 2) / 2).softmax(0)
    padded = F.pad(images, (reach,) * 4, "replicate").flatten(0, 1)[:, None]
    blurred = F.conv2d(padded, line.outer(line)[None, None]).view_as(images)
    return straight_through(blurred.round(), blurred)


def jpeg(images: Tensor) -> Tensor:
    def coded(pixels: np.ndarray) -> np.ndarray:
        Image.fromarray(pixels.squeeze()).save(buffer := io.BytesIO(), "JPEG", quality=QUALITY)
        return np.array(Image.open(buffer)).reshape(pixels.shape)

    pixels = images.detach().round().byte().movedim(1, -1).cpu().numpy()
    result = torch.from_numpy(np.stack([coded(each) for each in pixels])).movedim(-1, 1)
    return straight_through(result.to(images), images)


def bit_depth(images: Tensor) -> Tensor:
    step = 255 / (2**BITS - 1)
    return straight_through(((images / step).round() * step).round(), images)


FILTERS: dict[str, Callable[[Tensor], Tensor]] = {
    "median": median,
    "jpeg": jpeg,
    "gaussian": gaussian,
    "bit-depth": bit_depth,
}


def users_own(name: str) -> Callable[[Tensor], Tensor]:
    """`module:function`. Where it passes no gradient, it gets the identity's."""
    function = Evaluated(plugins.resolve(name))

    def defence(values: Tensor) -> Tensor:
        try:
            result = function(values.clone())
        except RuntimeError:  # such as from .numpy() on a tensor that needs a gradient
            result = function(values.detach().clone())
        result = torch.as_tensor(result).to(values)
        if result.shape != values.shape or not result.isfinite().all():
            raise InputError(
                f"The defence {name} gave shape {tuple(result.shape)} for {tuple(values.shape)}. "
                "It must give finite values of the same shape."
            )
        return result if result.requires_grad else straight_through(result, values)

    return defence
