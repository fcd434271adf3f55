"""Searches that see only the videos: CtrlAttack's NES, CMA-ES, and a random search as a control."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wmaudit.video import tracking
from wmaudit.video.deformation import Family
from wmaudit.video.evaluator import Evaluator, Outcome
from wmaudit.video.scenes import Scene
from wmaudit.video.spec import VideoSpec

FEWEST_FOR_CMA = 4


def disruption(outcome: Outcome, scene: Scene, loss: str) -> np.ndarray:
    """The objective J for each video and object. A lost track ranks last."""
    tracks = outcome.tracks
    velocity, wanted = np.diff(tracks.points, axis=-2), np.diff(scene.paths, axis=-2)
    if loss == "velocity":
        steps = np.linalg.norm(velocity - wanted, axis=-1)
    elif loss == "reversal":
        steps = -(velocity * wanted).sum(-1)
    elif loss == "disobedience":  # the distance from the submitted path, which is amplification
        moved = outcome.displacement[:, :, 1:, 0, 0].numpy()
        steps = np.linalg.norm((velocity - wanted).cumsum(-2) - moved, axis=-1)
    else:
        steps = np.linalg.norm((velocity - wanted).cumsum(-2), axis=-1)
    value = (steps * tracking.counted(scene)[:, 1:]).mean(-1)
    return np.where(tracking.lost(tracks, scene), value.min(0), value)


def nes(
    evaluator: Evaluator,
    spec: VideoSpec,
    seeds: Callable[[int], int],
    mirrored: bool = False,
    loss: str | None = None,
) -> Tensor:
    """θ += η/(mσ) Σ J ε, with J standardised over the population, for each object apart.

    A population is one batch on one noise seed. The seed changes each time, so that the result
    does not lean on any one draw.
    """
    s, rng = spec.black, np.random.default_rng(seeds(-1))
    family = Family(evaluator.scene, evaluator.budget, spec.deformation)
    theta = 1e-3 * family.random(1, rng)
    rounds = max(evaluator.left // s.population, 1)
    for number, members in enumerate(np.array_split(range(evaluator.left), rounds)):
        noise = family.random(len(members), rng, mirrored)
        outcome = evaluator.run(family(theta + s.sigma * noise), [seeds(number)] * len(members))
        value = disruption(outcome, evaluator.scene, loss or s.loss)
        weights = torch.from_numpy((value - value.mean(0)) / (value.std(0) + 1e-6)).float()
        theta += s.lr / s.sigma * (weights[..., None, None] * noise).mean(0)
    return family(theta)


def cma_es(evaluator: Evaluator, spec: VideoSpec, seeds: Callable[[int], int]) -> Tensor:
    """pycma, with one strategy for each object. They share every generated video."""
    import cma

    rng, size = np.random.default_rng(seeds(-1)), min(spec.black.population, evaluator.left)
    family = Family(evaluator.scene, evaluator.budget, spec.deformation)
    if size < FEWEST_FOR_CMA:
        return random_search(evaluator, spec, seeds)
    options: dict[str, Any] = {"popsize": size, "verbose": -9, "seed": np.nan, "CMA_mirrors": 0}
    options["randn"] = lambda *shape: rng.standard_normal(shape)
    start = np.zeros(family.shape[1] * family.shape[2])
    searches = [cma.CMAEvolutionStrategy(start, 1, options) for _ in range(family.shape[0])]

    def displacement(rows: list[Any]) -> Tensor:
        return family(torch.tensor(np.stack(rows, 1)).float().view(-1, *family.shape))

    for number in range(evaluator.left // size):
        asked = [search.ask() for search in searches]
        outcome = evaluator.run(displacement(asked), [seeds(number)] * size)
        values = disruption(outcome, evaluator.scene, spec.black.loss).T
        for search, tried, value in zip(searches, asked, values, strict=True):
            search.tell(tried, (-value).tolist())
    return displacement([[search.mean] for search in searches])


def best_of(evaluator: Evaluator, candidates: Tensor, seeds: Callable[[int], int]) -> Tensor:
    """What threw the objects furthest off, on as many seeds as can be had."""
    count = len(candidates)
    damage = [
        evaluator.damage(candidates, [seeds(n)] * count) for n in range(evaluator.left // count)
    ]
    return evaluator.combined(candidates, np.sum(damage, 0))


def random_search(evaluator: Evaluator, spec: VideoSpec, seeds: Callable[[int], int]) -> Tensor:
    rng = np.random.default_rng(seeds(-1))
    return best_of(evaluator, evaluator.random(evaluator.left, spec.deformation, rng), seeds)
