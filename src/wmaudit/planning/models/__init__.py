"""The model families, told apart by the content of their files."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from wmaudit.core import weights
from wmaudit.core.errors import InputError
from wmaudit.planning.checkpoint import Checkpoint
from wmaudit.planning.models.dreamerv3 import nm512, official, sheeprl
from wmaudit.planning.models.dreamerv3.checkpoint import DreamerCheckpoint
from wmaudit.planning.models.planet import checkpoint as planet
from wmaudit.planning.models.tdmpc2 import layout
from wmaudit.planning.models.tdmpc2.checkpoint import TDMPC2Checkpoint

PLACES = ("*", "models/*", "checkpoint/*", "version_*/checkpoint/*")


def _last_save(folder: Path) -> Path | None:
    inside = (file for place in PLACES for file in folder.glob(place) if file.name[0] != ".")
    files = sorted(file for file in inside if file.suffix.lower() in weights.SUFFIXES)
    steps = {int(m[1]): file for file in files if (m := re.fullmatch(r"ckpt_(\d+)_0", file.stem))}
    if steps and len({file.parent for file in files}) == 1:
        return steps[max(steps)]
    files = [file for file in files if file.stem in ("final", "latest")] or files
    if len(files) > 1:
        names = ", ".join(str(file.relative_to(folder)) for file in files[:5])
        raise InputError(f"{folder} holds several checkpoints ({names}). Name one of them.")
    return next(iter(files), None)


def read(path: Path) -> Checkpoint:
    if checkpoint := planet.read(path):
        return checkpoint
    if pickled := official.find(path):
        return DreamerCheckpoint(official.read(pickled))
    if file := _last_save(path) if path.is_dir() else path:
        content = weights.read(file)
        if isinstance(content, Mapping) and "world_model" in content:
            return DreamerCheckpoint(sheeprl.read(file, content))
        found = weights.Weights.of(file, content)
        if layout.recognise(found):
            return TDMPC2Checkpoint(found)
        if any(name.startswith("rssm._deter_net.") for name in found):
            return DreamerCheckpoint(nm512.read_r2dreamer(found))
        if any(name.startswith("_wm.dynamics.") for name in found):
            return DreamerCheckpoint(nm512.read_dreamerv3_torch(found))
    raise InputError(
        f"{path} is not a checkpoint of a known family (TD-MPC2, DreamerV3, PlaNet, or a "
        "diffusers video model). docs/own-agent.md shows how to wrap another."
    )
