"""How long a planning audit will take, from a few timed decisions and fitting steps."""

from __future__ import annotations

import time

import numpy as np

from wmaudit.core.halving import fields
from wmaudit.planning.attacks import auto, blocks
from wmaudit.planning.attacks.descent import descend
from wmaudit.planning.attacks.objectives import OBJECTIVES
from wmaudit.planning.bench import Bench, episode_seeds
from wmaudit.planning.lab import Lab

TIMED = 2  # fitting steps


def seconds(
    bench: Bench, lab: Lab, conditions: int, searches: list[str], white_box: bool
) -> tuple[float, str]:
    """With what they are for. Episodes that end early make it an overestimate."""
    spec, fit, trials = lab.spec, lab.spec.fit, list[int]()  # the decisions of each
    lab.decisions = spec.episodes * bench.max_steps  # the true number would take whole episodes
    unaware = bool(spec.defence and searches and white_box)
    ranking = fit.steps * (unaware + sum(name in OBJECTIVES for name in searches))
    steps = {"trap": ranking, "policy": 0}  # these two stand for the long and the short objectives
    for name in set(searches) - set(OBJECTIVES):
        white = white_box and name == "auto"
        rounds, fitting = auto.effort(lab) if white else (fields(len(blocks.GRIDS)), 0)
        for number, entrants in enumerate(rounds):
            count, decisions = lab.trial_size(number)
            trials += [decisions] * count * entrants
        steps["policy"] += fitting
    fits = any(steps.values())
    episodes = (conditions + bool(spec.defence) + unaware) * spec.episodes
    episodes += fit.episodes * (fits + unaware)
    each, played = bench.time_decision(episode_seeds(lab.seeds, min(bench.batch, spec.episodes)))
    total = each * (episodes * bench.max_steps + sum(trials))
    if fits:
        sample = {k: np.resize(x, (fit.history + 8, *x.shape[1:])) for k, x in played.items()}
        started = time.perf_counter()
        moments = lab.moments([sample], 8)
        moments.candidates()
        states = min(fit.states, fit.episodes * bench.max_steps)
        total += (time.perf_counter() - started) / len(moments) * states
        for objective in filter(steps.get, steps):
            for count in (bench.runtime.slow_calls, TIMED):
                fitted = descend(objective, moments, lab.threat, spec, count, 0)
            total += fitted.seconds / TIMED * steps[objective]
    episodes += len(trials)
    return total, f"{episodes} episodes of up to {bench.max_steps} decisions, if none ends early"
