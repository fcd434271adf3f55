"""What both Inception networks share. They run straight from their files' tensors."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from wmaudit.core.errors import InputError
from wmaudit.core.weights import Weights

Network = Callable[[Weights, Tensor], Tensor]


def normed(w: Weights, name: str, x: Tensor, epsilon: float) -> Tensor:
    parts = (w[f"{name}.bn.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
    mean, variance, scale, shift = parts
    return F.batch_norm(x, mean, variance, scale, shift, eps=epsilon).relu()


def bound(
    network: Network, weights: Weights, device: torch.device, frames: int
) -> Callable[[Tensor], Tensor]:
    """A dry run on the meta device shows that the weights fit, before any video is made."""
    try:
        shapes = Weights(
            weights.source, {name: x.float().to("meta") for name, x in weights.items()}
        )
        network(shapes, torch.empty(frames, 3, 64, 64, device="meta"))
    except RuntimeError as error:
        raise InputError(f"The weights in {weights.source} do not fit together: {error}") from None
    placed = Weights(weights.source, {n: weights.finite(n).float().to(device) for n in weights})
    return lambda frames: network(placed, frames)
