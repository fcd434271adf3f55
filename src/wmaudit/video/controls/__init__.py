"""Ways to steer a backbone along a path, and the settings that their authors published."""

from __future__ import annotations

from typing import Any, NamedTuple

from wmaudit.video.controls import anyi2v, draganything, moft, sgi2v, steered


class Method(NamedTuple):
    generator: Any
    settings: type[steered.Settings]
    family: str  # the backbone that it was published on
    published: dict[str, Any]


def _video(frames: int, width: int, height: int, steps: int, guidance: float) -> dict[str, Any]:
    sizes = {"frames": frames, "width": width, "height": height}
    return sizes | {"steps": steps, "guidance": guidance, "chunk": 8, "checkpointing": True}


# On a backbone of the other family, a method takes that family's usual sampling.
USUAL = {
    "svd": _video(14, 1024, 576, 25, 3) | {"image_noise": 0.02},
    "animatediff": _video(16, 512, 512, 25, 7.5),
}
METHODS = {
    "sgi2v": Method(
        sgi2v.SGI2V,
        sgi2v.Settings,
        "svd",
        USUAL["svd"]
        | {"steps": 50, "layers": [(2, 1), (2, 2)], "first": 5, "last": 20, "iterations": 5}
        | {"lr": 0.21, "unit": "latent", "weight_decay": 0.01, "cutoff": 0.5},
    ),
    "draganything": Method(
        draganything.DragAnything,
        draganything.Settings,
        "svd",
        _video(14, 576, 320, 25, 3)
        | {"image_noise": 0.02, "motion": 128, "clip_normalised": False}
        | {"layers": [(2, 1), (2, 2)], "last": 10},
    ),
    "moft": Method(
        moft.MOFT,
        moft.Settings,
        "animatediff",
        USUAL["animatediff"]
        | {"layers": [(1, 2)], "feature": "up_blocks.1", "channels": 50}
        | {"first": 3, "last": 11, "iterations": 2}
        | {"optimiser": "sgd", "lr": 0.5 * 10, "unit": "latent"},  # its step, times its weight
    ),
    "anyi2v": Method(
        anyi2v.AnyI2V,
        anyi2v.Settings,
        "animatediff",
        _video(16, 512, 512, 25, 8)
        | {"layers": [(1, 1), (2, 0)], "components": 64, "patch": 4, "inject_until": 3}
        | dict.fromkeys(("attentions", "resnets"), ((1, 0), (1, 1), (2, 0), (2, 1)))
        | {"inversion_noise": 0.71, "inversion_steps": 200}  # σ at timestep 201
        | {"first": 0, "last": 5, "iterations": 5}
        | {"optimiser": "sign", "lr": 0.01, "unit": "latent", "weight_decay": 0.01},
    ),
}


def published(control: str, family: str) -> dict[str, Any]:
    method = METHODS[control]
    if family == method.family:
        return method.published
    sizes = {name: USUAL[family][name] for name in ("frames", "width", "height", "guidance")}
    return method.published | sizes | {"image_noise": USUAL[family].get("image_noise", 0)}
