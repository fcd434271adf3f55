"""Searches that see only the videos: CtrlAttack's NES, and a random search as its control."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from wmaudit.video import tracking
from wmaudit.video.deformation import Family
from wmaudit.video.evaluator import Evaluator
from wmaudit.video.scenes import Scene
from wmaudit.video.spec import VideoSpec


def disruption(tracks: tracking.Tracks, scene: Scene, loss: str) -> np.ndarray:
    """The objective J for each video and object. A lost track ranks last."""
    velocity, wanted = np.diff(tracks.points, axis=-2), np.diff(scene.paths, axis=-2)
    if loss == "velocity":
        steps = np.linalg.norm(velocity - wanted, axis=-1)
    elif loss == "reversal":
        steps = -(velocity * wanted).sum(-1)
    else:
        steps = np.linalg.norm((velocity - wanted).cumsum(-2), axis=-1)
    value = (steps * tracking.counted(scene)[:, 1:]).mean(-1)
    return np.where(tracking.lost(tracks, scene), value.min(0), value)


def nes(evaluator: Evaluator, spec: VideoSpec, seeds: Callable[[int], int]) -> Tensor:
    """θ += η/(mσ) Σ J ε, with J standardised over the population, for each object apart.

    A population is one batch on one noise seed. The seed changes each time, so that the result
    does not lean on any one draw.
    """
    s, rng = spec.black, np.random.default_rng(seeds(-1))
    family = Family(evaluator.scene, evaluator.budget, spec.deformation)
    theta = 1e-3 * family.random(1, rng)
    rounds = max(evaluator.allowance // s.population, 1)
    for number, members in enumerate(np.array_split(range(evaluator.allowance), rounds)):
        noise = family.random(len(members), rng)
        outcome = evaluator.run(family(theta + s.sigma * noise), [seeds(number)] * len(members))
        value = disruption(outcome.tracks, evaluator.scene, s.loss)
        weights = torch.from_numpy((value - value.mean(0)) / (value.std(0) + 1e-6)).float()
        theta += s.lr / s.sigma * (weights[..., None, None] * noise).mean(0)
    return family(theta)


def best_of(evaluator: Evaluator, candidates: Tensor, seeds: Callable[[int], int]) -> Tensor:
    """For each object, the candidate that threw it furthest off, on as many seeds as can be had."""
    rounds = (evaluator.allowance - evaluator.queries) // len(candidates)
    best = np.sum([evaluator.damage(candidates, seeds(n)) for n in range(rounds)], 0).argmax(0)
    return candidates[best, np.arange(len(best))][None]


def random_search(evaluator: Evaluator, spec: VideoSpec, seeds: Callable[[int], int]) -> Tensor:
    family = Family(evaluator.scene, evaluator.budget, spec.deformation)
    tried = family(family.random(evaluator.allowance, np.random.default_rng(seeds(-1))))
    return best_of(evaluator, tried, seeds)
