"""Teachers of the bundled DreamerV3 agents. Each reads the simulator; its student sees pixels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

# From an environment and whether its episode has just begun: facts that a student should be
# able to read off its latent, and the action to take (or the actions' probabilities).
Tutor = Callable[[Any, bool], tuple[np.ndarray, np.ndarray]]
