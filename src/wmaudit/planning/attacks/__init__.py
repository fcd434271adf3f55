"""Attacks on planning agents. Each is an objective, which `descent` minimises within a threat."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from wmaudit.planning.agent import AgentInfo
from wmaudit.planning.attacks import trap
from wmaudit.planning.attacks.descent import Objective
from wmaudit.planning.spec import PlanningSpec
from wmaudit.planning.threat import Threat


def _trap(spec: PlanningSpec, info: AgentInfo) -> Objective:
    return partial(trap.loss, discount=info.discount, settings=spec.trap)


OBJECTIVES: dict[str, Callable[[PlanningSpec, AgentInfo], Objective]] = {"trap": _trap}
ALIASES = {"auto": "trap"}


def random_pattern(threat: Threat, seed: int) -> Tensor:
    """The control: the full budget in every value, with random signs and no search."""
    return torch.from_numpy(np.random.default_rng(seed).choice([-1.0, 1.0], threat.shape)).float()
