"""An environment that lives on a thread of its own, so that several render side by side."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from wmaudit.planning import envs


class OnThread:
    """A GL context belongs to the thread that made it, so it must be closed there too."""

    def __init__(self, settings: envs.EnvSettings) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._env = self._thread.submit(envs.make, settings).result()

    def reset(self, *, seed: int) -> tuple[np.ndarray, dict[str, Any]]:
        return self._thread.submit(self._env.reset, seed=seed).result()

    def stepping(self, action: np.ndarray) -> Callable[[], tuple[Any, ...]]:
        return self._thread.submit(self._env.step, action).result

    def close(self) -> None:
        with self._thread:
            self._thread.submit(self._env.close).result()
