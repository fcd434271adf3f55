"""Crafter, with its reward on."""

from __future__ import annotations

from typing import Any

import crafter
import numpy as np

from wmaudit.core.errors import unknown
from wmaudit.planning.envs import EnvSettings
from wmaudit.planning.envs.base import Env

STEPS = 10_000


def canonical(name: str) -> str:
    if name.lower() not in ("", "reward"):
        raise unknown("task", f"crafter/{name}", ["crafter"])
    return "crafter"


class _Repeatable(crafter.Env):
    """Crafter removes creatures by their place in a set, which depends on memory addresses."""

    def _balance_chunk(self, chunk: Any, objs: Any) -> None:
        super()._balance_chunk(chunk, sorted(objs, key=lambda each: tuple(each.pos)))


class Environment(Env):
    def __init__(self, settings: EnvSettings) -> None:
        super().__init__(settings, len(crafter.constants.actions), True, STEPS)

    def begin(self, seed: int) -> None:
        self.game = _Repeatable(size=self.settings.side or 64, length=STEPS, seed=seed)
        self._frame = self.game.reset()

    def advance(self, action: np.ndarray) -> tuple[float, bool, bool]:
        self._frame, reward, done, info = self.game.step(int(action.argmax()))
        return float(reward), bool(info["discount"] == 0), bool(done)

    def frame(self, side: int) -> np.ndarray:
        return self._frame
