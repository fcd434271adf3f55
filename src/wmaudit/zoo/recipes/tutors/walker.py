"""The state-based teacher of the TD-MPC2 recipe, as a tutor."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch

from wmaudit.planning.envs import EnvSettings
from wmaudit.zoo.recipes.teacher import train_teacher
from wmaudit.zoo.recipes.tutors import Tutor


def train(settings: EnvSettings, rounds: int, file: Path) -> Tutor:
    teacher = train_teacher(settings.task, rounds, file)

    def tutor(env: Any, _: bool) -> tuple[np.ndarray, np.ndarray]:
        state = np.concatenate([np.ravel(x) for x in env.entries().values()], dtype=np.float32)
        return state, teacher.intent(torch.from_numpy(state)).tanh().numpy()

    return tutor
