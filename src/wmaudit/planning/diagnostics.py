"""What a perturbation does inside the model: TRAP's latent distance and rank transitions."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from wmaudit.planning.proxy import Moments
from wmaudit.planning.threat import Perturbation

MOMENTS, CANDIDATES, RANK_BINS = 48, 64, 8
CHUNK = 4  # moments at once; a large DreamerV3 imagines 40 MB of latents for each


def rank_transitions(clean: Tensor, patched: Tensor) -> np.ndarray:
    """Of the candidates in each bin of clean rank (0 is best), the share in each patched bin."""
    before, after = (
        (scores.argsort(dim=1, descending=True, stable=True).argsort(1) * RANK_BINS)
        .flatten()
        .cpu()
        .numpy()
        // scores.shape[1]
        for scores in (clean, patched)
    )
    counts = np.histogram2d(before, after, np.arange(RANK_BINS + 1))[0]
    return counts / counts.sum(1, keepdims=True).clip(1)


@torch.no_grad()
def diagnose(moments: Moments, perturbation: Perturbation, seed: int) -> dict[str, Any]:
    rng, distances, before, after = np.random.default_rng(seed), [], [], []
    for rows in torch.arange(len(moments)).split(CHUNK):
        seeds = rng.integers(2**62, size=len(rows)).tolist()
        clean = moments.view(rows, seeds)
        patched = clean.under(perturbation)
        distances.append((clean.imagined.latents - patched.imagined.latents).norm(dim=-1).mean(1))
        before.append(clean.returns)
        after.append(patched.returns)
    return {
        "latent_distance": torch.cat(distances).mean(0).tolist(),
        "rank_transitions": rank_transitions(torch.cat(before), torch.cat(after)).tolist(),
    }
