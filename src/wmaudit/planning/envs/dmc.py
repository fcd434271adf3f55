"""DeepMind Control as a Gymnasium environment, rendered without a display."""

from __future__ import annotations

import functools
import logging
import os
import subprocess
import sys
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from wmaudit.core.errors import InputError, unknown
from wmaudit.planning.envs import EnvSettings

SIMULATOR_STEPS = 1000  # per episode, in every benchmark task
DOMAIN_ALIASES = {"cup": "ball-in-cup", "pointmass": "point-mass"}
RENDERER_FIX = (
    "On Debian or Ubuntu run: apt-get install libegl1 libgl1 libegl-mesa0 libgl1-mesa-dri, "
    "and set MUJOCO_GL=egl or leave it unset."
)


def _choose_backend() -> None:
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")


@functools.cache
def _suite() -> ModuleType:
    _choose_backend()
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
    _choose_backend()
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
    domain, dash, rest = name.replace("_", "-").partition("-")
    task = f"dmc/{DOMAIN_ALIASES.get(domain, domain)}{dash}{rest}"
    if task not in _tasks():
        raise unknown("task", task, _tasks())
    return task


class ControlEnv(gym.Env[np.ndarray, np.ndarray]):
    """Observations are RGB frames (H, W, 3), or the state, which `info["state"]` always holds."""

    def __init__(self, settings: EnvSettings) -> None:
        self._settings = settings
        self._env = _suite().load(*_tasks()[settings.task])
        self.max_decisions = -(-SIMULATOR_STEPS // settings.repeat)
        self._actions = actions = self._env.action_spec()
        self.action_space = gym.spaces.Box(-1, 1, actions.shape)
        self._camera = None
        if settings.side is None:
            size = sum(int(np.prod(part.shape)) for part in self._env.observation_spec().values())
            self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,))
        else:
            self.observation_space = gym.spaces.Box(0, 255, (settings.side,) * 2 + (3,), np.uint8)
            self._camera = self._open_camera(settings.side)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._env.task.random.seed(self.np_random.integers(2**32))
        self._decisions = 0
        return self._observe(self._env.reset())

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self._settings.rescale_actions:
            low, high = self._actions.minimum, self._actions.maximum
            action = low + (action.clip(-1, 1) + 1) / 2 * (high - low)
        reward = 0.0
        for _ in range(self._settings.repeat):
            step = self._env.step(action)
            reward += float(step.reward)
            if step.last():
                break
        self._decisions += 1
        observation, info = self._observe(step)
        terminated = bool(step.discount == 0)
        over = step.last() or self._decisions >= self.max_decisions
        return observation, reward, terminated, over and not terminated, info

    def close(self) -> None:
        self._camera = None
        self._env.physics.free()

    def _open_camera(self, side: int) -> Any:
        check_renderer()
        from dm_control.mujoco import Camera
        from mujoco import mjtRndFlag

        physics, index = self._env.physics, self._settings.camera
        if index >= physics.model.ncam:
            raise InputError(f"env.camera is {index}; this task has 0 to {physics.model.ncam - 1}.")
        # The same pixels as physics.render, without clearing a 640 x 480 buffer for each frame.
        physics.model.vis.global_.offwidth = physics.model.vis.global_.offheight = side
        camera = Camera(physics, side, side, index)
        for flag in (mjtRndFlag.mjRND_SHADOW, mjtRndFlag.mjRND_REFLECTION):
            camera.scene.flags[flag] = self._settings.shadows
        return camera

    def _observe(self, step: Any) -> tuple[np.ndarray, dict[str, Any]]:
        parts = [np.ravel(part) for part in step.observation.values()]
        state = np.concatenate(parts, dtype=np.float32)
        return state if self._camera is None else self._camera.render().copy(), {"state": state}
