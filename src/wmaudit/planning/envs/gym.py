"""Any Gymnasium environment, by its id or from a user's `module:factory`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

import gymnasium as gym
import numpy as np

from wmaudit.core import plugins
from wmaudit.core.errors import InputError
from wmaudit.planning.envs import EnvSettings, choose_renderer
from wmaudit.planning.envs.base import Env

STEPS = 10_000  # where the environment states no limit
API = "Gymnasium's API: reset(seed=) gives 2 values and step gives 5"
OPEN: WeakSet[Environment] = WeakSet()


def canonical(name: str) -> str:
    return f"gym/{name}"


def _open(settings: EnvSettings) -> Any:
    choose_renderer()
    if plugins.is_factory(settings.task):
        return plugins.call(settings.task)
    rendered = {"render_mode": "rgb_array"} if settings.side else {}
    try:
        return gym.make(settings.task.removeprefix("gym/"), **rendered)  # type: ignore[arg-type]
    except (gym.error.Error, ImportError) as error:
        raise InputError(f"Gymnasium cannot make {settings.task}: {error}") from None


class Environment(Env):
    """The frame is the observation's image if it has one, and what `render` gives if not."""

    def __init__(self, settings: EnvSettings) -> None:
        self._env = env = _open(settings)
        self._inner = getattr(env, "unwrapped", env)
        if any(self._inner is other._inner for other in OPEN):
            raise InputError(
                f"{settings.task} gave the same environment twice. Episodes run side by side, "
                "so it must make a new one at each call."
            )
        self._space = space = getattr(env, "action_space", None)
        if not isinstance(space, gym.spaces.Box | gym.spaces.Discrete):
            raise InputError(
                f"{settings.task} has the action space {space}. It needs a Gymnasium Box or "
                f"Discrete, and {API}."
            )
        steps = getattr(getattr(env, "spec", None), "max_episode_steps", None) or STEPS
        discrete = isinstance(space, gym.spaces.Discrete)
        super().__init__(settings, gym.spaces.flatdim(space), discrete, steps)
        try:
            self.reset(seed=0)
            self.step(np.zeros(self.actions, np.float32))
        except InputError:
            raise
        except (TypeError, ValueError, gym.error.Error) as error:
            raise InputError(
                f"{settings.task} failed a first step ({error}). It needs {API}."
            ) from None
        OPEN.add(self)

    def begin(self, seed: int) -> None:
        self._observation, _ = self._env.reset(seed=seed)

    def advance(self, action: np.ndarray) -> tuple[float, bool, bool]:
        space: Any = self._space
        if self.discrete:
            chosen: Any = int(space.start + action.argmax())
        else:
            chosen = self.scaled(action.reshape(space.shape), space.low, space.high).astype(
                space.dtype
            )
        self._observation, reward, terminated, truncated, _ = self._env.step(chosen)
        return float(reward), bool(terminated), bool(truncated)

    def frame(self, side: int) -> np.ndarray:
        task, images = self.settings.task, [x for x in self._parts().values() if _is_image(x)]
        if len(images) > 1:
            raise InputError(f"{task} gives {len(images)} images. Wrap it so that it gives one.")
        image = np.asarray(images[0] if images else self._env.render())
        if image.ndim < 2:
            raise InputError(f"{task} gives no image. Make it with render_mode='rgb_array'.")
        if image.dtype != np.uint8:
            raise InputError(
                f"{task} gives {image.dtype} frames from {image.min():g} to {image.max():g}. "
                "They must be uint8 on 0 to 255; an agent scales them itself."
            )
        return image if image.ndim == 2 or image.shape[2] <= 4 else np.moveaxis(image, 0, -1)

    def entries(self) -> Mapping[str, Any]:
        return {name: x for name, x in self._parts().items() if not _is_image(x)}

    def close(self) -> None:
        OPEN.discard(self)
        self._env.close()

    def _parts(self) -> Mapping[str, Any]:
        seen = self._observation
        return seen if isinstance(seen, Mapping) else {"": seen}


def _is_image(value: Any) -> bool:
    return np.ndim(value) == 3 or (np.ndim(value) == 2 and np.asarray(value).dtype == np.uint8)
