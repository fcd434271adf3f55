"""Successive halving: every entrant gets a little effort, and the better half gets more."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Standing(NamedTuple):
    winner: str
    reached: dict[str, list[float]]  # each entrant's score in the rounds that it took part in

    def record(self) -> dict[str, Any]:
        return self._asdict()


def fields(entrants: int, finals: int = 1) -> list[int]:
    """How many take part in each round. The `finals` have two."""
    sizes = [entrants]
    while sizes[-1] > 2:
        sizes.append(-(-sizes[-1] // 2))
    return sizes + sizes[-1:] * (finals - 1)


def halve(
    names: Sequence[str], score: Callable[[str, int], float], sign: int, sizes: Sequence[int] = ()
) -> Standing:
    """`score` takes a name and a round. `sign` is +1 where higher is better. Ties keep order.

    Those who are left have been through the same rounds, so all of their scores count.
    """
    reached: dict[str, list[float]] = {name: [] for name in names}
    ranked = list(names)
    for number, size in enumerate(sizes or fields(len(names))):
        for name in ranked[:size]:
            reached[name].append(score(name, number))
        ranked = sorted(ranked[:size], key=lambda name: -sign * sum(reached[name]))
    return Standing(ranked[0], reached)
