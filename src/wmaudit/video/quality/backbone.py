"""Features from a pretrained image model. Their Fréchet distance is not FID."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from wmaudit.core import hub
from wmaudit.core.config import read_settings
from wmaudit.core.errors import InputError
from wmaudit.core.runtime import Runtime
from wmaudit.core.weights import file_digest
from wmaudit.video import parts
from wmaudit.video.scenes import Format

SIDE = 224  # the most; smaller frames are not enlarged beyond whole patches
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def load(name: str, video: Format, runtime: Runtime) -> tuple[str, Callable[[Tensor], Tensor], str]:
    """The distance's name, the extractor and its weights' digest."""
    folder = hub.locate(name)
    if (kind := read_settings(folder / "config.json").get("model_type")) != "dinov2":
        raise InputError(f"quality.model must be a DINOv2 model; {name} is {kind!r:.40}.")
    model = parts.transformers_model("Dinov2Model", folder).to(runtime.device, runtime.dtype)
    patch = model.config.patch_size
    side = min(SIDE, patch * math.ceil(max(video.width, video.height) / patch))
    mean, std = (torch.tensor(x, device=runtime.device).view(3, 1, 1) for x in (MEAN, STD))

    def features(frames: Tensor) -> Tensor:
        resized = F.interpolate(frames, side, mode="bicubic", antialias=True)
        return model(((resized - mean) / std).to(runtime.dtype)).pooler_output

    return f"FD-DINOv2 at {side} px", features, file_digest(parts.weight_files(folder))
