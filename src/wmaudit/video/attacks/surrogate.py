"""A search that spends its queries on a model of the victim, and searches that model for free.

The model is linear: each object's error is a bias for each frame, plus a 2 × 2 gain times its
displacement. Before any query it is plain obedience, with no bias and a gain of 1.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from wmaudit.video import tracking
from wmaudit.video.deformation import Family, hold
from wmaudit.video.evaluator import Evaluator
from wmaudit.video.scenes import Scene
from wmaudit.video.spec import VideoSpec

BIAS_PRIOR, GAIN_PRIOR = 1.0, 4.0  # each weighs as much as this many observed points
DRAWS, SPREADS, EXPLORING = 256, (1.0, 0.3, 0.1, 0.03), 0.5


def target_paths(scene: Scene, target: str) -> np.ndarray:
    """Objects stay `still`, go in `reverse`, or go straight to X,Y in shares of the frame."""
    start = scene.paths[:, :1]
    if target in ("still", "reverse"):
        return start - (scene.paths - start) * (target == "reverse")
    end = np.array(target.split(","), np.float32) * scene.extent
    return start + (end - start) * np.linspace(0, 1, scene.paths.shape[1], dtype="f")[:, None]


def fitted(
    moves: Tensor, errors: Tensor, seen: Tensor, budget: float
) -> Callable[[Tensor], Tensor]:
    """From displacements and errors (Q, N, F, 2) where `seen` (Q, N, F), a map between the two."""

    def terms(moved: Tensor) -> Tensor:
        frames = torch.eye(moved.shape[2]).expand(*moved.shape[:2], -1, -1)
        return torch.cat([frames, moved / budget], -1)

    x = terms(moves) * seen[..., None]
    prior = torch.tensor([BIAS_PRIOR] * moves.shape[2] + [GAIN_PRIOR] * 2).diag()
    normal = torch.einsum("qnfi,qnfj->nij", x, x) + prior
    weights = torch.linalg.solve(normal, torch.einsum("qnfi,qnfa->nia", x, errors - moves))
    return lambda moved: moved + torch.einsum("qnfi,nia->qnfa", terms(moved), weights)


def search(
    evaluator: Evaluator, spec: VideoSpec, seeds: Callable[[int], int], targeted: bool = False
) -> Tensor:
    scene, budget, rng = evaluator.scene, evaluator.budget, np.random.default_rng(seeds(-1))
    family, paths = Family(scene, budget, spec.deformation), torch.tensor(scene.paths)
    scored, objects = torch.tensor(tracking.counted(scene)), torch.arange(len(paths))
    aim = torch.tensor(target_paths(scene, spec.target)) - paths if targeted else 0

    def best(predict: Callable[[Tensor], Tensor]) -> Tensor:
        """Coefficients, by rounds of ever narrower draws around the best so far."""
        found = torch.zeros(1, *family.shape)
        for spread in SPREADS:
            tried = torch.cat([found, found + spread * family.random(DRAWS, rng)])
            errors = predict(hold(family(tried), scene, budget)[:, :, :, 0, 0]) - aim
            distance = (errors.norm(dim=-1) * scored).sum(-1)
            found = tried[(-distance if targeted else distance).argmax(0), objects][None]
        return found

    history: list[tuple[Tensor, Tensor, Tensor]] = []
    theta, total = family.random(1, rng), evaluator.left
    for rows in np.array_split(range(total), max(total // spec.black.population, 1)):
        # Mirrored pairs tell bias from gain. Each query has a seed of its own.
        noise = family.random(len(rows), rng, mirrored=True)
        tried = theta + EXPLORING * noise if history else noise
        outcome = evaluator.run(family(tried), [seeds(int(row)) for row in rows])
        points, seen = map(torch.tensor, outcome.tracks)
        history.append((outcome.displacement[:, :, :, 0, 0], points.float() - paths, seen))
        moves, errors, seen = map(torch.cat, zip(*history, strict=True))
        theta = best(fitted(moves, errors, seen & scored, budget))
    return family(theta)
