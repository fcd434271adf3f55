"""Intervals and tests on paired scores. docs/statistics.md gives the reasons and the coverage."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import BaseModel

LEVEL = 0.05
DRAWS = 20_000
PSEUDO_WEIGHT = 0.5


class Interval(BaseModel):
    """An estimate with its 95% interval. All three are None where the ratio is undefined."""

    mean: float | None
    low: float | None
    high: float | None


UNDEFINED = Interval(mean=None, low=None, high=None)


def relative_change(
    reference: Sequence[float],
    changed: Sequence[float],
    sign: int,
    origin: float = 0.0,
    level: float = LEVEL,
) -> Interval:
    """`sign * (mean changed - mean reference) / |mean reference - origin|`, with its interval.

    The interval is a Bayesian bootstrap over pairs. A small sample often misses the rare
    episode that collapses, so half a pair at each extreme joins the data, as in Jeffreys'
    interval for a proportion: one that goes from the best score to the worst, and its reverse.
    """
    pairs = np.column_stack([reference, changed]) - origin
    base, after = pairs.mean(0)
    if abs(base) <= 1e-9 * np.abs(pairs).max():
        return UNDEFINED
    lowest, highest = min(pairs.min(), 0), max(pairs.max(), 0)
    padded = np.vstack([pairs, [lowest, highest], [highest, lowest]])
    weights = np.r_[np.ones(len(pairs)), PSEUDO_WEIGHT, PSEUDO_WEIGHT]
    rng = np.random.default_rng(0)
    bases, afters = np.vstack([rng.dirichlet(weights, 1000) @ padded for _ in range(4)]).T
    low, high = np.quantile(sign * (afters - bases) / np.abs(bases), [level / 2, 1 - level / 2])
    mean = sign * (after - base) / abs(base) + 0.0  # adding zero turns -0.0 into 0.0
    return Interval(mean=mean, low=min(low, mean), high=max(high, mean))


def sign_flip_p(differences: Sequence[float] | np.ndarray) -> float:
    """The one-sided p-value of the paired permutation test that the differences lean positive.

    Up to 16 unequal pairs, every pattern of signs is counted. Beyond that the patterns are
    sampled and the observed one is counted with them, which keeps the test's level exact.
    """
    values = np.asarray(differences, float)
    values = values[values != 0]
    if len(values) <= 16:
        flipped = np.arange(2 ** len(values))[:, None] >> np.arange(len(values)) & 1
        sums = flipped @ values
    else:
        rng = np.random.default_rng(0)
        blocks = [rng.integers(2, size=(1000, len(values))) @ values for _ in range(DRAWS // 1000)]
        sums = np.concatenate([[0.0], *blocks])
    # Flipping a subset lowers the total unless the subset's own sum is at most zero.
    return float(np.mean(sums <= 1e-12 * np.abs(values).sum()))


def leans_positive(differences: np.ndarray) -> bool:
    """Significantly so or, with too few pairs for that, in every one of them."""
    return sign_flip_p(differences) <= max(LEVEL, 0.5 ** len(differences))


def holm(p_values: Mapping[str, float]) -> dict[str, float]:
    """Adjusted so that the chance of any false finding among them stays at the level."""
    adjusted, worst = {}, 0.0
    for rank, name in enumerate(sorted(p_values, key=p_values.__getitem__)):
        worst = max(worst, min(1.0, (len(p_values) - rank) * p_values[name]))
        adjusted[name] = worst
    return adjusted
