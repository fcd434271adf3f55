"""CoTracker and TAPIR, from their authors' packages and the user's weights.

Each follows the centre of a box. A point that is hidden stays where it was last seen, and is lost.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from wmaudit.core.errors import InputError
from wmaudit.core.files import typed
from wmaudit.core.weights import Weights
from wmaudit.video import spec
from wmaudit.video.scenes import Scene
from wmaudit.video.tracking import TEMPLATES, Tracker, Tracks

TAPIR_SIDE = 256
PACKAGES = {
    "cotracker": ("cotracker", "git+https://github.com/facebookresearch/co-tracker"),
    "tapir": ("tapnet", "'tapnet[torch] @ git+https://github.com/google-deepmind/tapnet'"),
}
# From a video (1, F, 3, H, W) on 0 to 255 and points (N, 2): paths (N, F, 2) and what is visible.
Follow = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def _filled(model: Any, weights: Weights, device: torch.device) -> Any:
    weights.check(model)
    model.load_state_dict(weights)
    return model.to(device).eval()


def _cotracker(weights: Weights, device: torch.device) -> tuple[str, Follow]:
    from cotracker.predictor import CoTrackerPredictor

    older = not any(name.startswith("corr_mlp.") for name in weights)
    window = weights.shape("time_emb", 3)[1]
    offline = older or window > 16
    predictor = CoTrackerPredictor(None, offline=offline, v2=older, window_len=window)
    _filled(predictor.model, weights, device)

    def follow(video: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        tracks, visible = predictor(video, F.pad(points - 0.5, (1, 0))[None])
        return tracks[0].transpose(0, 1) + 0.5, visible[0].T

    return f"CoTracker{2 if older else 3}", follow


def _tapir(weights: Weights, device: torch.device) -> tuple[str, Follow]:
    from tapnet.torch.tapir_model import TAPIR

    boosted = any(name.startswith("extra_convs.") for name in weights)
    levels = (weights.shape("torch_pips_mixer.linear.weight", 2)[1] - 388) // 49 - 2
    model = _filled(TAPIR(pyramid_level=levels, extra_convs=boosted), weights, device)

    def follow(video: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        scale = TAPIR_SIDE / points.new_tensor(video.shape[:2:-1])
        small = F.interpolate(video[0], TAPIR_SIDE, mode="bilinear", antialias=True)
        queries = F.pad((points * scale).flip(-1), (1, 0))
        out = model(small.movedim(1, -1)[None] / 127.5 - 1, queries[None])
        visible = (-out["occlusion"]).sigmoid() * (-out["expected_dist"]).sigmoid() > 0.5
        return out["tracks"][0] / scale, visible[0]

    return "BootsTAPIR" if boosted else "TAPIR", follow


@torch.no_grad()
def _track(follow: Follow, device: torch.device, videos: np.ndarray, scene: Scene) -> Tracks:
    starts = torch.tensor(scene.paths[:, 0], device=device)
    found = [
        follow(torch.tensor(v, device=device).movedim(-1, 1)[None].float(), starts) for v in videos
    ]
    points, visible = (torch.stack(part).cpu().numpy() for part in zip(*found, strict=True))
    points[..., 0, :], visible[..., 0] = scene.paths[:, 0], True
    seen = np.logical_and.accumulate(visible & np.isfinite(points).all(-1), -1)
    last = np.minimum(np.arange(seen.shape[-1]), seen.sum(-1, keepdims=True) - 1)
    return Tracks(np.take_along_axis(points, last[..., None], -2), seen)


def load(settings: spec.Tracker, device: torch.device) -> Tracker:
    if (settings.name == "template") != (settings.weights is None):
        raise InputError("Set tracker.name (cotracker or tapir) and tracker.weights together.")
    if settings.weights is None:
        return TEMPLATES
    package, source = PACKAGES[settings.name]
    if find_spec(package) is None:
        raise InputError(f"This tracker needs its authors' package. Run: pip install {source}")
    weights = Weights.read(typed(settings.weights))
    name, follow = {"cotracker": _cotracker, "tapir": _tapir}[settings.name](weights, device)
    return Tracker(name, partial(_track, follow, device))
