"""CtrlAttack's white-box attack, in two stages.

Stage 1 lets the control align its features along the true path. Stage 2 freezes them and bends
the grid that samples each box until the alignment breaks. That changes no pixel by itself, so the
evaluator then generates under the bent grid.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from wmaudit.video.attacks.black import best_of
from wmaudit.video.attacks.gradient import slope
from wmaudit.video.boxes import Boxes, misalignment
from wmaudit.video.deformation import Family
from wmaudit.video.evaluator import Evaluator
from wmaudit.video.spec import VideoSpec


@torch.enable_grad()
def break_alignment(
    evaluator: Evaluator, spec: VideoSpec, seeds: Callable[[int], int], rigid: bool
) -> Tensor:
    """`rigid` moves whole boxes, so that the result is a path which an outsider could submit."""
    s, scene, features = spec.white, evaluator.scene, evaluator.features(seeds(0))
    family = Family(scene, evaluator.budget, spec.deformation, 1 if rigid else s.grid, s.codes)
    starts = max(min(s.starts, evaluator.left), 1)
    # The loss rises in every direction, so try opposite ones.
    codes = family.random(starts, np.random.default_rng(seeds(-1)), mirrored=True)
    paths = torch.tensor(scene.paths).expand(starts, -1, -1, -1)
    optimiser = torch.optim.Adam([codes.requires_grad_()], s.lr, maximize=True)
    for _ in range(s.iterations):
        loss = misalignment(features, Boxes.of(scene, paths, family(codes)))
        codes.grad = slope(loss, codes)
        optimiser.step()
    found = family(codes.detach())
    return found if starts == 1 else best_of(evaluator, found, seeds)
