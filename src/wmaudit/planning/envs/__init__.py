"""Environments by task name. Each is a Gymnasium environment that gives one frame per decision."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from wmaudit.core.errors import InputError, require_extra

if TYPE_CHECKING:
    import gymnasium as gym
    import numpy as np

    Env = gym.Env[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class EnvSettings:
    """How a checkpoint saw its task in training."""

    task: str
    repeat: int
    side: int | None = 64  # of the RGB frame; None gives the state vector
    camera: int = 0
    rescale_actions: bool = True  # from [-1, 1] to the task's own range
    shadows: bool = True  # and reflections, which are most of a software renderer's work


def canonical(task: str) -> str:
    """The one spelling of a task's name, or an InputError with the nearest names."""
    suite, _, name = task.strip().lower().rpartition("/")
    if suite not in ("dmc", ""):
        raise InputError(f"Unknown task {task!r}. Name one as in --task dmc/cheetah-run.")
    require_extra("planning")
    from wmaudit.planning.envs import dmc

    return dmc.canonical(name)


def make(settings: EnvSettings) -> Env:
    """The environment, which also has `max_decisions`, the length of a whole episode."""
    from wmaudit.planning.envs.dmc import ControlEnv

    return ControlEnv(settings)
