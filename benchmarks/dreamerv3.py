"""One moment of a TRAP fitting step on DreamerV3: size 12M, random weights."""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import wmaudit
from benchmarks.timing import Contest, count_multiplications
from wmaudit.core.runtime import Runtime
from wmaudit.planning.agent import Agent
from wmaudit.planning.attacks.descent import descend
from wmaudit.planning.checkpoint import Workload
from wmaudit.planning.proxy import draw_moments
from wmaudit.planning.replay import replayed
from wmaudit.planning.spec import Planner, PlanningSpec
from wmaudit.planning.threat import Patch

ACTIONS, BLOCKS, BINS = 6, 8, 255


def write_random_run(folder: Path, units: int) -> None:
    """An official agent.pkl. Upstream's sizes 1M, 12M and 200M have 64, 256 and 1,024 `units`."""
    deter, depth, stoch = 8 * units, units // 16, 2 * units
    channels, block = [3, 2 * depth, 3 * depth, 4 * depth, 4 * depth], deter // BLOCKS
    normed: dict[str, tuple[int, ...]] = {
        **{f"enc/cnn{n}": (5, 5, *channels[n : n + 2]) for n in range(4)},
        **{f"dyn/dynin{n}": (size, units) for n, size in enumerate((deter, stoch, ACTIONS))},
        "dyn/dynhid0": (BLOCKS, block + 3 * units, block),
        "dyn/obs0": (deter + 64 * depth, units),
        "dyn/prior0": (deter, units),
        "dyn/prior1": (units, units),
    }
    for head, layers in {"rew": 1, "con": 1, "val": 3, "pol": 3}.items():
        for n in range(layers):
            normed[f"{head}/mlp/linear{n}"] = units if n else deter + stoch, units
    outputs = {"dyn/obslogit": stoch, "dyn/priorlogit": stoch, "con/head/logit": 1}
    outputs |= {f"{head}/head/logits": BINS for head in ("rew", "val")}
    outputs |= {f"pol/head/action/{part}": ACTIONS for part in ("mean", "stddev")}
    shapes = normed | {name: (units, size) for name, size in outputs.items()}
    rng, params = np.random.default_rng(0), {}
    for name, shape in (shapes | {"dyn/dyngru": (BLOCKS, block, 3 * block)}).items():
        size = shape[-1] * (BLOCKS if len(shape) == 3 else 1)
        params[f"{name}/kernel"] = rng.standard_normal(shape, "f") / shape[-2] ** 0.5
        params[f"{name}/bias"] = np.zeros(size, "f")
        if name in normed:
            norm = name.replace("linear", "norm") if "linear" in name else f"{name}norm"
            params[f"{norm}/scale"] = np.ones(size, "f")
    with (folder / "agent.pkl").open("wb") as stream:
        pickle.dump({"params": params}, stream)


def random_agents() -> Callable[[Runtime], Agent]:
    with tempfile.TemporaryDirectory() as folder:
        write_random_run(Path(folder), 256)
        model: Any = wmaudit.load(Path(folder))
    workload = Workload("dmc/walker-walk", 0, ACTIONS, False, 1)
    return partial(model.agent, workload, model.planner(Planner()))


def fit_step(runtime: Runtime) -> Contest:
    spec, make = PlanningSpec(), random_agents()
    episode: dict[str, np.ndarray] = {
        "frames": np.random.default_rng(0).integers(256, size=(16, 64, 64, 3), dtype=np.uint8),
        "vectors": np.zeros((16, 0), "f"),
        "actions": np.zeros((16, ACTIONS), "f"),
    }

    def step(runtime: Runtime, batch: int) -> Any:
        agent = replayed(make(runtime), runtime)
        moments = draw_moments(agent, [episode], 8, spec.fit.history, spec.fit.candidates, 0)
        sized, patch = PlanningSpec.build({"fit.batch": batch}), Patch.from_spec(spec, 3, 64, 64)
        return lambda: descend("trap", moments, patch, sized, 1, 0)

    baseline = step(Runtime(runtime.device, torch.float32), 1)
    work = count_multiplications(baseline)
    return Contest(step(runtime, spec.fit.batch), spec.fit.batch, baseline, work)
