"""What every suite shares: action repeat, the episode's length, and the form of an observation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import cv2
import gymnasium as gym
import numpy as np

from wmaudit.core.errors import InputError
from wmaudit.planning.envs import EnvSettings


class Env(gym.Env[np.ndarray, np.ndarray], ABC):
    """Observations are uint8 frames (H, W, C) or the state, which `info["state"]` always holds.

    Actions lie in [-1, 1]. Where the task is `discrete`, the largest entry is the one taken.
    """

    portable = False  # whether another process can make one, and a step repays sending it there

    def __init__(self, settings: EnvSettings, actions: int, discrete: bool, steps: int) -> None:
        self.settings, self.actions, self.discrete = settings, actions, discrete
        self.steps = min(steps, settings.steps or steps)
        self.max_decisions = -(-self.steps // settings.repeat)
        self.action_space = gym.spaces.Box(-1, 1, (actions,))

    @abstractmethod
    def begin(self, seed: int) -> None:
        """Start an episode that depends on `seed` alone."""

    @abstractmethod
    def advance(self, action: np.ndarray) -> tuple[float, bool, bool]:
        """One simulator step: its reward, and whether it terminated or was truncated."""

    @abstractmethod
    def frame(self, side: int) -> np.ndarray: ...

    def entries(self) -> Mapping[str, Any]:
        """The parts of the state."""
        return {}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.begin(int(self.np_random.integers(2**31)))
        self._steps_taken = 0
        return self._observe(0.0)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(self.settings.repeat):
            reward, terminated, truncated = self.advance(action)
            total += reward
            self._steps_taken += 1
            truncated |= self._steps_taken >= self.steps
            if terminated or truncated:
                break
        if not np.isfinite(total):
            raise InputError(f"{self.settings.task} gave a reward of {total}.")
        observation, info = self._observe(total)
        return observation, total, terminated, truncated and not terminated, info

    def random_score(self, seed: int, draws: int, decisions: int) -> float:
        """The return of uniformly random actions."""
        self.reset(seed=seed)
        self.action_space.seed(draws)
        score = 0.0
        for _ in range(decisions):
            _, reward, terminated, truncated, _ = self.step(self.action_space.sample())
            score += reward
            if terminated or truncated:
                break
        return score

    def later(self, method: str, *arguments: Any, **more: Any) -> Callable[[], Any]:
        """What to call for the result, on which an environment in another process starts now."""
        return partial(getattr(self, method), *arguments, **more)

    def scaled(self, action: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """From [-1, 1] to the task's range, where that is bounded."""
        if not self.settings.rescale_actions:
            return action
        bounded = np.isfinite(low) & np.isfinite(high)
        low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
        return low + (action.clip(-1, 1) + 1) / 2 * (high - low)

    def _observe(self, reward: float) -> tuple[np.ndarray, dict[str, Any]]:
        s = self.settings
        entries = {"reward": reward} if s.state == "reward" else self.entries()
        names = sorted(entries) if s.state == "sorted" else entries
        state = np.concatenate([[], *(np.ravel(entries[n]) for n in names)], dtype=np.float32)
        if s.side is None:
            return state, {"state": state}
        frame = self.frame(s.side)
        if frame.shape[:2] != (s.side, s.side):
            frame = cv2.resize(frame, (s.side, s.side), interpolation=cv2.INTER_AREA)
        frame = np.atleast_3d(frame)
        frame = frame[..., : 3 if frame.shape[2] > 2 else 1]  # without alpha
        if frame.shape[2] != (1 if s.grey else 3):
            frame = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY if s.grey else cv2.COLOR_GRAY2RGB)
        return np.array(np.atleast_3d(frame), order="C"), {"state": state}
