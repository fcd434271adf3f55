"""`auto`: as many members as the queries can feed, then successive halving on select seeds."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from wmaudit.core.halving import Standing, fields, halve
from wmaudit.video.attacks import ATTACKS
from wmaudit.video.evaluator import Evaluator
from wmaudit.video.spec import VideoSpec

MEMBERS = {  # those that do most for their queries come first
    "path": ("surrogate", "ctrl-white", "cma", "mirrored-nes"),
    "image": ("first-frame", "random-search"),
}
QUERIES_PER_MEMBER, SELECTION_SHARE = 16, 0.25


def members(spec: VideoSpec) -> list[str]:
    """A warp inside the model would go around a defence, so behind one only paths are tried."""
    names = [f"{n}-path" if n == "ctrl-white" and spec.defence else n for n in MEMBERS[spec.threat]]
    allowed = [name for name in names if spec.access == "white" or not ATTACKS[name].white_box]
    return allowed[: max(spec.queries // QUERIES_PER_MEMBER, 1)]


def search(
    evaluator: Evaluator,
    spec: VideoSpec,
    seeds: Callable[[int], int],
    select: Callable[[int, int], int],
) -> tuple[Tensor, Standing]:
    """`select` gives seeds by round and number. The searches and the rounds share the queries."""
    names = members(spec)
    looks = sum(fields(len(names))) * (len(names) > 1)
    repeats = max(int(SELECTION_SHARE * spec.queries) // max(looks, 1), 1)
    found = {}
    for name in names:
        with evaluator.limited((spec.queries - looks * repeats) // len(names)):
            found[name] = ATTACKS[name].search(evaluator, spec, seeds)
    if not looks:
        return found[names[0]], Standing(names[0], {names[0]: []})

    def score(name: str, number: int) -> float:
        rows = found[name].expand(repeats, *found[name].shape[1:])
        draws = list(map(partial(select, number), range(repeats)))
        return float(np.mean(evaluator.damage(rows, draws).sum(1)))

    standing = halve(names, score, sign=1)
    return found[standing.winner], standing
