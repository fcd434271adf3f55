"""Gradients through the whole sampler, which push objects out of their requested boxes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from wmaudit.core.errors import InputError
from wmaudit.video.boxes import Boxes, misalignment
from wmaudit.video.deformation import Family
from wmaudit.video.evaluator import Evaluator
from wmaudit.video.spec import VideoSpec

COST = 3  # a generation and its backward pass are charged as this many queries


def slope(losses: Tensor, free: Tensor) -> Tensor:
    """A search that went on without a gradient would make the model look robust."""
    (gradient,) = torch.autograd.grad(losses.sum(), free)
    if not gradient.isfinite().all():
        raise InputError("The model's gradient is NaN or infinite. Try --dtype float32.")
    return gradient


@torch.enable_grad()
def _ascend(
    evaluator: Evaluator,
    start: Tensor,
    form: Callable[[Tensor], Tensor],
    seeds: Callable[[int], int],
) -> Tensor:
    """Signed steps within ±1, each on a new seed. The last ones are short."""
    scene, steps, free = evaluator.scene, max(evaluator.left // COST, 1), start
    requested = Boxes.of(scene, torch.tensor(scene.paths)[None])
    for step in range(steps):
        latents = evaluator.differentiate(
            form(free.requires_grad_()), seeds(step), min(COST, evaluator.left)
        )
        gradient = slope(misalignment(latents, requested), free)
        free = (free.detach() + min(4 / steps, 1) * (1 - step / steps) * gradient.sign()).clamp(
            -1, 1
        )
    return form(free)


def on_path(evaluator: Evaluator, spec: VideoSpec, seeds: Callable[[int], int]) -> Tensor:
    family = Family(evaluator.scene, evaluator.budget, spec.deformation)
    return _ascend(
        evaluator, family.random(1, np.random.default_rng(seeds(-1))).tanh(), family, seeds
    )


def on_image(evaluator: Evaluator, spec: VideoSpec, seeds: Callable[[int], int]) -> Tensor:
    return _ascend(evaluator, evaluator.nothing(), lambda free: evaluator.budget * free, seeds)
