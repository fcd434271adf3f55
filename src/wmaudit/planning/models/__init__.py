"""The model families. Each has a `read(path)` that gives a checkpoint, or None if it is not one."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from wmaudit.planning.checkpoint import Checkpoint


def readers() -> dict[str, Callable[[Path], Checkpoint | None]]:
    from wmaudit.planning.models.planet import checkpoint as planet
    from wmaudit.planning.models.tdmpc2 import checkpoint as tdmpc2

    return {"PlaNet": planet.read, "TD-MPC2": tdmpc2.read}
