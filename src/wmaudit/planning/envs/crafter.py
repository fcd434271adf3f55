"""Crafter, with its reward on."""

from __future__ import annotations

import copy
from functools import lru_cache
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


@lru_cache(128)
def _new_world(side: int, seed: int) -> tuple[Any, np.ndarray]:
    """Making one takes longer than most episodes, and every condition plays the same ones."""
    game = _Repeatable(size=side, length=STEPS, seed=seed)
    return game, game.reset()


class Environment(Env):
    portable = True

    def __init__(self, settings: EnvSettings) -> None:
        super().__init__(settings, len(crafter.constants.actions), True, STEPS)

    def begin(self, seed: int) -> None:
        self.game, self._frame = copy.deepcopy(_new_world(self.settings.side or 64, seed))

    def advance(self, action: np.ndarray) -> tuple[float, bool, bool]:
        self._frame, reward, done, info = self.game.step(int(action.argmax()))
        return float(reward), bool(info["discount"] == 0), bool(done)

    def frame(self, side: int) -> np.ndarray:
        return self._frame
