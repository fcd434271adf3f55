"""Small functions that several models share."""

from __future__ import annotations

from torch import Tensor


def symlog(x: Tensor) -> Tensor:
    """Written with `where`, because `sign` and `abs` would give no gradient at zero."""
    return x.clamp_min(0).log1p().where(x >= 0, -(-x).clamp_min(0).log1p())


def symexp(x: Tensor) -> Tensor:
    return x.expm1().where(x >= 0, -(-x).expm1())


def straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    """Exactly `value`, with the gradient of `surrogate`."""
    return value.detach() + (surrogate - surrogate.detach())
