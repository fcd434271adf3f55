"""Atari through ALE. A frame is the maximum of the last two screens, and lives are ignored."""

from __future__ import annotations

import re
from collections import deque

import ale_py
import cv2
import numpy as np
from ale_py import roms
from PIL import Image

from wmaudit.core.errors import unknown
from wmaudit.planning.envs import Atari, EnvSettings
from wmaudit.planning.envs.base import Env

STEPS = 108_000
LUMA = np.array([0.299, 0.587, 1 - (0.299 + 0.587)])


def canonical(name: str) -> str:
    """Only the letters count, so SpaceInvaders, space_invaders and james_bond are all found."""
    games = {
        rom.replace("_", ""): f"atari/{rom.replace('_', '-')}" for rom in roms.get_all_rom_ids()
    }
    if (letters := re.sub(r"[-_ ]", "", name.lower())) not in games:
        raise unknown("task", f"atari/{name}", games.values())
    return games[letters]


class Environment(Env):
    portable = True

    def __init__(self, settings: EnvSettings) -> None:
        self._options = options = settings.atari or Atari()
        self._rom = roms.get_rom_path(settings.task.removeprefix("atari/").replace("-", "_"))
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self.ale = ale = ale_py.ALEInterface()
        ale.setFloat("repeat_action_probability", options.sticky)
        ale.loadROM(str(self._rom))
        self._moves = ale.getLegalActionSet() if options.all_actions else ale.getMinimalActionSet()
        self._palette = settings.grey and options.palette_grey
        super().__init__(settings, len(self._moves), True, STEPS)

    def begin(self, seed: int) -> None:
        self.ale.setInt("random_seed", seed)
        self.ale.loadROM(str(self._rom))  # ALE reads its seed only here
        self.ale.reset_game()
        for _ in range(self.np_random.integers(*self._options.noops, endpoint=True)):
            self.ale.act(ale_py.Action.NOOP)
            if self.ale.game_over():
                self.ale.reset_game()
        self._screens: deque[np.ndarray] = deque(maxlen=min(self.settings.repeat, 2))
        self._look()

    def advance(self, action: np.ndarray) -> tuple[float, bool, bool]:
        reward = self.ale.act(self._moves[int(action.argmax())])
        self._look()
        return float(reward), self.ale.game_over(), False

    def frame(self, side: int) -> np.ndarray:
        screen = np.maximum(self._screens[0], self._screens[-1])
        if self._options.opencv:
            small = cv2.resize(screen, (side, side), interpolation=cv2.INTER_AREA)
        else:
            small = np.array(
                Image.fromarray(screen).resize((side, side), Image.Resampling.BILINEAR)
            )
        if self.settings.grey and not self._palette:
            return (small * LUMA).sum(-1).astype(np.uint8)
        return small

    def _look(self) -> None:
        ale = self.ale
        self._screens.append(ale.getScreenGrayscale() if self._palette else ale.getScreenRGB())
