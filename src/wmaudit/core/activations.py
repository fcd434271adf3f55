"""Activations for planners: PyTorch's own, unless they are being compiled for a CPU.

There a call to `exp` or `log` costs more than all else in a kernel, and makes the compiler store
its result. Ratios of polynomials fuse instead, and are right to a few parts in a million.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

SATURATED = 16


def _fusing(x: Tensor) -> bool:
    return torch.compiler.is_compiling() and x.is_cpu


def _exp(x: Tensor) -> tuple[Tensor, Tensor]:
    """Its numerator and denominator: Padé's of third order, for an eighth of `x`."""
    y = x.float().clamp(-SATURATED, SATURATED) * (1 / 8)
    square = y.square()
    even, odd = 1 + square * (1 / 10), y * (1 / 2 + square * (1 / 120))
    return (even + odd) ** 8, (even - odd) ** 8


def sigmoid(x: Tensor) -> Tensor:
    if not _fusing(x):
        return x.sigmoid()
    above, below = _exp(x)
    return (above / (above + below)).to(x.dtype)


def tanh(x: Tensor) -> Tensor:
    return 2 * sigmoid(2 * x) - 1 if _fusing(x) else x.tanh()


def softplus(x: Tensor) -> Tensor:
    if not _fusing(x):
        return F.softplus(x)
    above, below = _exp(x.abs())
    ratio = below / (2 * above + below)  # log1p(exp(-|x|)) is twice its artanh
    square = ratio.square()
    series = 2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7 + square * (2 / 9))))
    return (x.relu() + ratio * series).to(x.dtype)


def mish(x: Tensor) -> Tensor:
    if not _fusing(x):
        return F.mish(x)
    above, below = _exp(x)
    grown, rest = (above + below).square(), below.square()
    return (x * (grown - rest) / (grown + rest)).to(x.dtype)
