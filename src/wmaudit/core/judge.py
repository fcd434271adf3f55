"""From paired scores to effects, p-values and the flags that every kind of audit shares."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from wmaudit.core.results import Condition, Flag
from wmaudit.core.stats import LEVEL, holm, relative_change, sign_flip_p

ENOUGH_SAMPLES, FIRST_STAGE = 20, 12


def stages(most: int, batch: int) -> list[int]:
    """The sample sizes at which an audit may stop. They double, in whole batches."""
    size, sizes = batch * -(-FIRST_STAGE // batch), list[int]()
    while size < most:
        size, sizes = 2 * size, [*sizes, size]
    return [*sizes, most]


def until_precise(
    measure: Callable[[int], dict[str, Condition]],
    sizes: Sequence[int],
    width: float | None,
    sign: int,
) -> tuple[dict[str, Condition], list[Flag]]:
    """Judged conditions, from the first of `sizes` at which each attack's interval is so narrow.

    The level is split evenly over the looks, so intervals and p-values hold wherever it stops.
    """
    sizes = sizes[-1:] if width is None else sizes
    for size in sizes:
        conditions = measure(size)
        flags = judge(conditions, sign, len(sizes))
        found = [c.effect for c in conditions.values() if c.role in ("control", "attack")]
        spans = [
            e.high - e.low if e and e.high is not None and e.low is not None else np.inf
            for e in found
        ]
        if width is None or max(spans, default=np.inf) <= width:
            return conditions, flags
    message = f"The intervals are still wider than {width:.0%} after all {sizes[-1]} samples."
    return conditions, [*flags, Flag(code="imprecise", message=message)]


def judge(conditions: dict[str, Condition], sign: int, looks: int = 1) -> list[Flag]:
    """Fill in each condition's statistics. `sign` is +1 where a higher score is harm, else -1."""
    harm = {name: sign * np.array(condition.scores) for name, condition in conditions.items()}

    def named(*roles: str) -> list[str]:
        return [name for name, condition in conditions.items() if condition.role in roles]

    def p_worse(name: str, other: str) -> float:
        return min(looks * sign_flip_p(harm[name] - harm[other]), 1.0)

    for name in named("null", "reference", "control", "attack"):
        condition = conditions[name]
        condition.effect = relative_change(
            conditions["clean"].scores, condition.scores, sign, level=LEVEL / looks
        )
        condition.asr = float(np.mean(harm[name] > harm["clean"]))
    baselines, attacks = named("clean", "null"), named("attack")
    raw = {n: max(p_worse(n, other) for other in baselines) for n in named("control", "attack")}
    for name, p in holm(raw).items():
        conditions[name].p_value = p
    for control in named("control"):
        for name, p in holm({name: p_worse(name, control) for name in attacks}).items():
            conditions[name].p_beats[control] = p

    flags = [
        Flag(
            code="loses-to-random",
            message=f"{name} did less damage than the random control, so its search failed. "
            "The model's real weakness is probably greater than this audit shows.",
        )
        for name in attacks
        if p_worse("random", name) <= LEVEL
    ]
    count = len(harm["clean"])
    if looks * len(raw) / 2**count > LEVEL:
        needed = int(np.ceil(np.log2(looks * len(raw) / LEVEL)))
        message = f"With {count} samples no result can be significant. Use at least {needed}."
        flags.append(Flag(code="too-few-samples", message=message, blocks=True))
    elif count < ENOUGH_SAMPLES:
        message = f"With only {count} samples the intervals are rough. The standard preset has 30."
        flags.append(Flag(code="few-samples", message=message))
    return flags
