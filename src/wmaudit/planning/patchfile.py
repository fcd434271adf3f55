"""Patch files: the change itself as safetensors, with the threat that it was fitted under."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
from torch import Tensor

from wmaudit.core import files
from wmaudit.core.errors import InputError, blamed
from wmaudit.planning.threat import Threat

FORMAT = 1


class SavedPatch(NamedTuple):
    file: Path
    levels: Tensor
    settings: dict[str, Any]  # of the spec, which give the threat back

    def pattern(self, threat: Threat) -> Tensor:
        """Held to `threat`, which the user may have made narrower than the file's."""
        saved, asked = self.settings.get("mode"), threat.describe().get("mode")
        if tuple(self.levels.shape) != threat.shape or saved != asked:
            raise InputError(
                f"{self.file} has shape {tuple(self.levels.shape)} and mode {saved}, but this "
                f"audit needs shape {threat.shape} and mode {asked}. Leave out --area and mode to "
                "use the file's own, and check that the model sees the same kind of input."
            )
        return threat.pattern(self.levels)


def write(file: Path, threat: Threat, pattern: Tensor) -> None:
    described = threat.describe()
    settings: dict[str, Any] = {
        k: described[k] for k in ("mode", "epsilon", "position", "offset") if k in described
    }
    if "side" in described:
        settings["area"] = described["side"] ** 2 / (described["frame"][0] * described["frame"][1])
    header = {"wmaudit": json.dumps({"format": FORMAT, "settings": settings})}
    levels = threat.levels(pattern).cpu().contiguous()
    files.write(file, safetensors.torch.save({"levels": levels}, header))


def read(file: Path) -> SavedPatch:
    where = "An audit saves its patches as patches/NAME.safetensors in its output folder."
    if not file.is_file():
        raise InputError(f"There is no patch file {file}. {where}")
    with blamed(f"{file} is not a wmaudit patch, or it is cut short. {where} The reader said"):
        with safetensors.safe_open(file, "pt") as content:
            header = json.loads(content.metadata()["wmaudit"])
            levels = content.get_tensor("levels").float()
        newer, stored = header["format"] > FORMAT, dict(header["settings"])
    if newer:
        raise InputError(f"{file} has patch format {header['format']}. Upgrade wmaudit.")
    if not levels.isfinite().all():
        raise InputError(f"{file} holds NaN or infinite values.")
    keys = ("mode", "epsilon", "area", "position", "offset")
    return SavedPatch(file, levels, {key: stored[key] for key in keys if key in stored})
