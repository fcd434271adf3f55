"""From paired scores to effects, p-values and the flags that every kind of audit shares."""

from __future__ import annotations

import numpy as np

from wmaudit.core.results import Condition, Flag
from wmaudit.core.stats import LEVEL, holm, relative_change, sign_flip_p

ENOUGH_SAMPLES = 20


def judge(conditions: dict[str, Condition], sign: int) -> list[Flag]:
    """Fill in each condition's statistics. `sign` is +1 where a higher score is harm, else -1."""
    harm = {name: sign * np.array(condition.scores) for name, condition in conditions.items()}

    def named(*roles: str) -> list[str]:
        return [name for name, condition in conditions.items() if condition.role in roles]

    def p_worse(name: str, other: str) -> float:
        return sign_flip_p(harm[name] - harm[other])

    for name in named("null", "reference", "control", "attack"):
        condition = conditions[name]
        condition.effect = relative_change(conditions["clean"].scores, condition.scores, sign)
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
    if len(raw) / 2**count > LEVEL:
        needed = int(np.ceil(np.log2(len(raw) / LEVEL)))
        message = f"With {count} samples no result can be significant. Use at least {needed}."
        flags.append(Flag(code="too-few-samples", message=message, blocks=True))
    elif count < ENOUGH_SAMPLES:
        message = f"With only {count} samples the intervals are rough. The standard preset has 30."
        flags.append(Flag(code="few-samples", message=message))
    return flags
