"""DeepMind Control as a Gymnasium environment, rendered without a display."""

from __future__ import annotations

import functools
import logging
import os
import subprocess
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from wmaudit.core import workers
from wmaudit.core.errors import InputError, unknown
from wmaudit.planning.envs import EnvSettings, choose_renderer
from wmaudit.planning.envs.base import Env

SIMULATOR_STEPS = 1000  # per episode, in every benchmark task
DOMAIN_ALIASES = {"cup": "ball-in-cup", "pointmass": "point-mass"}
RENDERER_FIX = (
    "On Debian or Ubuntu run: apt-get install libegl1 libgl1 libegl-mesa0 libgl1-mesa-dri, "
    "and set MUJOCO_GL=egl or leave it unset."
)


@functools.cache
def _suite() -> ModuleType:
    choose_renderer()
    try:
        from dm_control import suite
    except Exception as error:  # each GL backend fails to load in a way of its own
        raise _no_renderer(f"{type(error).__name__}: {error}") from error
    # MuJoCo warns about dm_control's own model files every time that one is loaded.
    logging.getLogger("absl").addFilter(lambda record: "is deprecated" not in record.getMessage())
    return suite


def _no_renderer(cause: str) -> InputError:
    backend = os.environ.get("MUJOCO_GL")
    return InputError(f"MuJoCo cannot render with MUJOCO_GL={backend} ({cause}). {RENDERER_FIX}")


@functools.cache
def check_renderer() -> None:
    """Render a frame in a child process: a broken GL driver may abort, or fail again at exit."""
    choose_renderer()
    probe = (
        "from dm_control import mujoco;"
        "mujoco.Physics.from_xml_string('<mujoco/>').render(8, 8); print('rendered')"
    )
    child = subprocess.run([sys.executable, "-P", "-c", probe], capture_output=True, text=True)
    if "rendered" not in child.stdout:
        errors = [line for line in child.stderr.splitlines() if "Error" in line.partition(":")[0]]
        raise _no_renderer(errors[0].strip() if errors else f"exit status {child.returncode}")


@functools.cache
def _tasks() -> dict[str, tuple[str, str]]:
    return {f"dmc/{d}-{t}".replace("_", "-").lower(): (d, t) for d, t in _suite().ALL_TASKS}


def canonical(name: str) -> str:
    domain, dash, rest = name.lower().replace("_", "-").partition("-")
    task = f"dmc/{DOMAIN_ALIASES.get(domain, domain)}{dash}{rest}"
    if task not in _tasks():
        raise unknown("task", task, _tasks())
    return task


class Environment(Env):
    def __init__(self, settings: EnvSettings) -> None:
        if settings.side and not workers.serving:  # a worker's parent has checked
            check_renderer()
        self._env = _suite().load(*_tasks()[settings.task])
        self._range = self._env.action_spec()
        super().__init__(settings, self._range.shape[0], False, SIMULATOR_STEPS)
        self._camera: Any = settings.side and self._open_camera(settings.side)
        self.portable = bool(settings.side)

    def begin(self, seed: int) -> None:
        self._env.task.random.seed(seed)
        self._step = self._env.reset()

    def advance(self, action: np.ndarray) -> tuple[float, bool, bool]:
        self._step = self._env.step(self.scaled(action, self._range.minimum, self._range.maximum))
        return float(self._step.reward), bool(self._step.discount == 0), self._step.last()

    def frame(self, side: int) -> np.ndarray:
        return self._camera.render()

    def entries(self) -> Mapping[str, Any]:
        return self._step.observation

    def close(self) -> None:
        self._camera = None
        self._env.physics.free()

    def _open_camera(self, side: int) -> Any:
        from dm_control.mujoco import Camera
        from mujoco import mjtRndFlag

        physics, index = self._env.physics, self.settings.camera
        if index >= physics.model.ncam:
            raise InputError(f"env.camera is {index}; this task has 0 to {physics.model.ncam - 1}.")
        # The same pixels as physics.render, without clearing a 640 x 480 buffer for each frame.
        physics.model.vis.global_.offwidth = physics.model.vis.global_.offheight = side
        camera = Camera(physics, side, side, index)
        for flag in (mjtRndFlag.mjRND_SHADOW, mjtRndFlag.mjRND_REFLECTION):
            camera.scene.flags[flag] = self.settings.shadows
        return camera
