"""Timing that stays fair on a shared machine: the contenders take turns."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from wmaudit.core.runtime import Runtime

PEAK_SIDE = {"cpu": 1024, "cuda": 8192}


class Contest(NamedTuple):
    """`ours` does `items` of the work at once and `baseline` does one."""

    ours: Callable[[], object]
    items: int
    baseline: Callable[[], object]
    multiplications: float  # that one item needs


def count_multiplications(work: Callable[[], object]) -> float:
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops() / 2


def measure(contest: Contest, runtime: Runtime, turns: int) -> dict[str, float]:
    """Median seconds per item, warm. The limit is its multiplications at the best rate seen."""
    side = PEAK_SIDE[runtime.device.type]
    matrix = torch.randn(side, side, device=runtime.device, dtype=runtime.dtype)

    def seconds(work: Callable[[], object]) -> float:
        started = time.perf_counter()
        work()
        if runtime.device.type == "cuda":
            torch.cuda.synchronize(runtime.device)
        return time.perf_counter() - started

    slow = runtime.slow_calls + 1
    entries = contest.ours, contest.baseline, lambda: matrix @ matrix
    rounds = [[seconds(work) for work in entries] for _ in range(slow + turns)][slow:]
    ours, baseline, product = zip(*rounds, strict=True)
    return {
        "seconds": statistics.median(ours) / contest.items,
        "baseline_seconds": statistics.median(baseline),
        "limit_seconds": min(product) * contest.multiplications / side**3,
    }
