"""Small functions that several models share."""

from __future__ import annotations

import torch
from torch import Tensor


def symlog(x: Tensor) -> Tensor:
    """Written with `where`, because `sign` and `abs` would give no gradient at zero."""
    return x.clamp_min(0).log1p().where(x >= 0, -(-x).clamp_min(0).log1p())


def symexp(x: Tensor) -> Tensor:
    return x.expm1().where(x >= 0, -(-x).expm1())


def straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    """Exactly `value`, with the gradient of `surrogate`."""
    return value.detach() + (surrogate - surrogate.detach())


def affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compiled, the bias joins the next elementwise kernel, which saves a pass over the result."""
    if torch.compiler.is_compiling():
        return x @ weight.mT + bias
    return torch.nn.functional.linear(x, weight, bias)
