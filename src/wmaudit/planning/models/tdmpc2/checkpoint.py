"""A TD-MPC2 file, with what its surroundings say about the run that wrote it."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path

from pydantic import BaseModel, Field

from wmaudit.core.config import find_settings, validated
from wmaudit.core.errors import InputError, unknown
from wmaudit.core.results import Kind, ModelFacts
from wmaudit.core.runtime import Runtime
from wmaudit.core.weights import Weights, file_digest
from wmaudit.planning.checkpoint import Workload, check_fit, override
from wmaudit.planning.envs import EnvSettings
from wmaudit.planning.models.tdmpc2 import layout, mppi
from wmaudit.planning.models.tdmpc2.agent import TDMPC2Agent
from wmaudit.planning.models.tdmpc2.network import IMAGE_SIDE, WorldModel
from wmaudit.planning.spec import Planner

REPEAT, EPISODE_DECISIONS = 2, 500
COMMON_KEYS = {"task", "horizon", "iterations", "temperature"}  # which any other config may have
GYM_TASKS = {"mujoco-walker": "gym/Walker2d-v4", "mujoco-halfcheetah": "gym/HalfCheetah-v4"}
GYM_TASKS["bipedal-walker"] = "gym/BipedalWalker-v3"
# The head of upstream's mt30 and mt80 lists. Their other tasks are not in dm_control.
MULTI_TASKS = tuple(
    f"dmc/{domain}-{task}"
    for domain, tasks in (
        ("walker", "stand walk run"),
        ("cheetah", "run"),
        ("reacher", "easy hard"),
        ("acrobot", "swingup"),
        ("pendulum", "swingup"),
        ("cartpole", "balance balance-sparse swingup swingup-sparse"),
        ("ball-in-cup", "catch"),
        ("finger", "spin turn-easy turn-hard"),
        ("fish", "swim"),
        ("hopper", "stand hop"),
    )
    for task in tasks.split()
)


class RunConfig(BaseModel, allow_inf_nan=False):
    """The part of upstream's config.yaml that acting depends on, with upstream's defaults."""

    task: str | None = None
    mpc: bool = True
    iterations: int = Field(6, ge=1)
    num_samples: int = Field(512, ge=2)
    num_elites: int = Field(64, ge=1)
    num_pi_trajs: int = Field(24, ge=0)
    horizon: int = Field(3, ge=1)
    min_std: float = 0.05
    max_std: float = 2
    temperature: float = 0.5
    discount_denom: float = 5
    discount_min: float = 0.95
    discount_max: float = 0.995
    log_std_min: float = -10
    log_std_max: float = 2
    num_bins: int | None = None
    vmin: float = -10
    vmax: float = 10
    simnorm_dim: int = Field(8, ge=1)
    episodic: bool = False
    shadows: bool = True  # not upstream's: the bundled agents learned without them


def _find_config(file: Path) -> RunConfig | None:
    """Beside the file, or in the run folder above `models/`."""
    folders = file.parents[: 2 if file.parent.name == "models" else 1]
    places = (folder / name for folder in folders for name in ("config.yaml", ".hydra/config.yaml"))
    found = find_settings(places, RunConfig.model_fields.keys() - COMMON_KEYS)
    return validated(RunConfig, found[1], found[0]) if found else None


def _task_in_path(file: Path) -> str | None:
    """From `logs/TASK/SEED/NAME/models/final.pt`, or a released `TASK-SEED.pt`."""
    if len(file.parts) > 5 and file.parts[-2] == "models" and file.parts[-4].isdigit():
        return file.parts[-5]
    released = re.fullmatch(r"([a-z]+(?:-[a-z]+)+)-\d", file.stem)
    return released[1] if released else None


class TDMPC2Checkpoint:
    kind: Kind = "planning"

    def __init__(self, weights: Weights) -> None:
        file = weights.source.absolute()
        found = _find_config(file)
        self._config = config = found or RunConfig()
        self._weights = layout.modernise(weights)
        if config.episodic:
            self._weights.shape("_termination.0.weight", 2)
        self.sizes = sizes = layout.architecture(
            self._weights,
            bins=config.num_bins,
            simnorm=config.simnorm_dim,
            value_range=(config.vmin, config.vmax),
            log_std_range=(config.log_std_min, config.log_std_max),
        )
        self.tasks = len(weights.get(layout.EMBEDDING, ()))
        self.network(0, sizes.actions)  # any fault in the weights shows now

        assumed = {}
        if found is None:
            assumed["planner, bin range, SimNorm groups"] = "upstream's defaults (no config.yaml)"
        # Upstream saves no config with a run, so the one beside it may be its template.
        named = set() if self.tasks else set(filter(None, [config.task, _task_in_path(file)]))
        name = named.pop() if len(named) == 1 else None
        self.task = name and GYM_TASKS.get(name, f"dmc/{name}")
        if len(named) > 1:
            assumed["task"] = (
                f"none, as the config and the path differ ({', '.join(sorted(named))})"
            )
        elif self.task and not config.task:
            assumed["task"] = f"{self.task}, from the file's path"
        facts = {
            "layout": "old" if layout.is_old(weights) else "current",
            "task": self.task or (f"one of {self.tasks}" if self.tasks else "not named"),
            "observation": f"{sizes.encoder[0] // 3} RGB frames of {IMAGE_SIDE}×{IMAGE_SIDE}"
            if sizes.pixels
            else f"{sizes.encoder[0]} state values",
            "actions": sizes.actions,
            "latent": sizes.latent,
            "width": sizes.width,
            "Q heads": sizes.q_heads,
            "episodic": sizes.episodic,
            "bins": f"{sizes.bins} on {sizes.value_range}",
            "SimNorm group": sizes.simnorm,
            "log std range": str(sizes.log_std_range),
            "parameters": sum(tensor.numel() for tensor in self._weights.values()),
        }
        self.facts = ModelFacts(
            name=file.name,
            family="tdmpc2",
            digest=file_digest([file]),
            facts=facts,
            assumed=assumed,
        )

    def network(self, task: int, actions: int) -> WorldModel:
        """A new float32 model. The arguments matter only if the file is multi-task."""
        if not self.tasks:
            return layout.build(self._weights, self.sizes)
        weights = layout.select_task(self._weights, self.sizes, task, actions)
        return layout.build(weights, dataclasses.replace(self.sizes, actions=actions))

    def environment(self, task: str) -> EnvSettings:
        camera = 2 if task.startswith("dmc/quadruped") else 0
        side = IMAGE_SIDE if self.sizes.pixels else None
        repeat = 1 if task.startswith("gym/") else REPEAT  # as upstream's wrappers have it
        return EnvSettings(task, repeat, side, camera, shadows=self._config.shadows)

    def planner(self, overrides: Planner) -> mppi.Settings:
        c = self._config
        discount = 1 - c.discount_denom / EPISODE_DECISIONS
        settings = mppi.Settings(
            horizon=c.horizon,
            iterations=c.iterations + 2 * (self.sizes.actions >= 20),
            candidates=c.num_samples,
            prior_candidates=c.num_pi_trajs,
            elites=c.num_elites,
            temperature=c.temperature,
            min_std=c.min_std,
            max_std=c.max_std,
            discount=min(max(discount, c.discount_min), c.discount_max),
            mpc=c.mpc,
        )
        return override(settings, overrides, "TD-MPC2")

    def agent(self, workload: Workload, planner: mppi.Settings, runtime: Runtime) -> TDMPC2Agent:
        index = 0
        if self.tasks:
            if self.tasks not in (30, 80):
                raise InputError(
                    f"This model has {self.tasks} tasks; only mt30 and mt80 are known."
                )
            if workload.task not in MULTI_TASKS:
                raise unknown("task for a multi-task model", workload.task, MULTI_TASKS)
            index = MULTI_TASKS.index(workload.task)
        else:
            state = 0 if self.sizes.pixels else self.sizes.encoder[0]
            check_fit(workload, self.sizes.actions, state=state)
        model = self.network(index, workload.actions)
        return TDMPC2Agent(model, planner, runtime, workload.decisions)
