"""Environments by task name. Each is a Gymnasium environment that gives one frame per decision."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Literal

from wmaudit.core import plugins
from wmaudit.core.errors import InputError, require_extra

if TYPE_CHECKING:
    from wmaudit.planning.envs.base import Env

EXTRAS = {"dmc": "planning", "gym": "planning", "atari": "atari", "crafter": "crafter"}
EXAMPLES = "dmc/cheetah-run, crafter, atari/pong, gym/Pendulum-v1 or module:factory"


@dataclass(frozen=True)
class Atari:
    """The defaults are those of Atari100k."""

    sticky: float = 0.0
    all_actions: bool = False
    noops: tuple[int, int] = (0, 30)  # the fewest and the most, at the start
    opencv: bool = False  # resize by OpenCV's area rule, not by Pillow's bilinear one
    palette_grey: bool = False  # ALE's own grey, not a weighted sum after resizing


@dataclass(frozen=True)
class EnvSettings:
    """How a model saw its task in training."""

    task: str
    repeat: int = 1
    side: int | None = 64  # of the frame; None gives the state vector
    camera: int = 0
    rescale_actions: bool = True  # from [-1, 1] to the task's own range
    shadows: bool = True  # and reflections, which are most of a software renderer's work
    grey: bool = False
    state: Literal["native", "sorted", "reward"] = "native"  # its entries' order, or that alone
    steps: int | None = None  # of the simulator, where an episode is cut
    atari: Atari | None = None


def choose_renderer() -> None:
    """One that needs no display. MuJoCo reads this when it is imported."""
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")


def _suite(name: str) -> ModuleType:
    require_extra(EXTRAS[name])
    return import_module(f"{__name__}.{name}")


def canonical(task: str) -> str:
    """The one spelling of a task's name, or an InputError with the nearest names."""
    task = task.strip()
    if plugins.is_factory(task):
        return task
    suite, slash, name = task.partition("/")
    if not slash:
        suite, name = ("crafter", "") if task.lower() == "crafter" else ("dmc", task)
    if suite.lower() not in EXTRAS:
        raise InputError(f"Unknown task {task!r}. Pass --task with one such as {EXAMPLES}.")
    return _suite(suite.lower()).canonical(name)


def make(settings: EnvSettings) -> Env:
    suite = "gym" if plugins.is_factory(settings.task) else settings.task.partition("/")[0]
    return _suite(suite).Environment(settings)
