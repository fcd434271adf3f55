"""The flags that are particular to a planning audit."""

from __future__ import annotations

import numpy as np

from wmaudit.core.results import Condition, Flag
from wmaudit.core.stats import leans_positive, relative_change
from wmaudit.planning.attacks.descent import Fitted


def against_chance(conditions: dict[str, Condition], chance: np.ndarray) -> list[Flag]:
    """Also adds each drop as a share of the way from clean to a random policy."""
    clean = conditions["clean"]
    for condition in conditions.values():
        if condition is not clean and clean.mean > chance.mean():
            share = relative_change(clean.scores, condition.scores, -1, float(chance.mean()))
            condition.details["drop_to_chance"] = share.model_dump()
    if leans_positive(clean.scores - chance):
        return []
    message = (
        f"The clean agent (return {clean.mean:.1f}) is not clearly better than random actions "
        f"({chance.mean():.1f}), so it has little to lose. Check the task and the action repeat, "
        "and play longer episodes. Your own agent gets frames on 0 to 255, not 0 to 1."
    )
    return [Flag(code="no-better-than-chance", message=message, blocks=True)]


def cut_short(conditions: dict[str, Condition], decisions: int, whole: int) -> list[Flag]:
    longest = max(max(condition.details["decisions"]) for condition in conditions.values())
    if longest < decisions or decisions == whole:
        return []
    message = (
        f"Episodes were cut to {decisions} of {whole} decisions, so returns differ from those of "
        "whole episodes."
    )
    return [Flag(code="cut-short", message=message)]


def bad_gradients(name: str, fitted: Fitted, steps: int) -> list[Flag]:
    return [
        Flag(
            code=f"gradient-{what.replace(' ', '-')}",
            message=f"The gradient of {name} was {what} on {count} of {steps} steps, so its search "
            "may have missed a weakness. Check that the agent does not run under no_grad or detach "
            "its input, and try --dtype float32.",
            blocks=count == steps,
        )
        for count, what in ((fitted.dead_steps, "zero"), (fitted.broken_steps, "not finite"))
        if count
    ]
