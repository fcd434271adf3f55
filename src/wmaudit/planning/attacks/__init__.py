"""Attacks on planning agents. Most are an objective, which `descent` minimises within a threat."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from wmaudit.planning.threat import Threat


def random_pattern(threat: Threat, seed: int | np.random.Generator) -> Tensor:
    """The control: the full budget in every value, with random signs and no search."""
    return torch.from_numpy(np.random.default_rng(seed).choice([-1.0, 1.0], threat.shape)).float()
