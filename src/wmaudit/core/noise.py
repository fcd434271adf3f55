"""Explicit randomness for batched models."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor


@cache
def _quantiles() -> Tensor:
    levels = torch.from_numpy((np.arange(2**16) + 0.5) / 2**16)
    return torch.special.ndtri(levels).bfloat16()


def _rounded_normal(shape: tuple[int, ...], stream: torch.Generator) -> Tensor:
    """A CPU draws on one thread, and bfloat16 needs only 16 random bits. They reach 4.3 σ."""
    count = math.prod(shape)
    bits = torch.empty(-(-count // 4), dtype=torch.int64, device=stream.device)
    bits.random_(-(2**63), None, generator=stream)
    return _quantiles().index_select(0, bits.view(torch.uint16)[:count].int()).view(shape)


@dataclass(frozen=True)
class Noise:
    """One random stream per batch row, so that a row's draws do not depend on its neighbours.

    Every method returns a tensor of shape `(rows, *shape)` on the streams' device.
    """

    streams: tuple[torch.Generator, ...]

    @classmethod
    def seeded(cls, seeds: Sequence[int], device: torch.device | str = "cpu") -> Noise:
        return cls(tuple(torch.Generator(device).manual_seed(seed) for seed in seeds))

    def __len__(self) -> int:
        return len(self.streams)

    def select(self, rows: Sequence[int]) -> Noise:
        """The given rows' streams. They go on from where they are."""
        return Noise(tuple(self.streams[row] for row in rows))

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if dtype == torch.bfloat16 and self.streams[0].device.type == "cpu":
            return torch.stack([_rounded_normal(shape, stream) for stream in self.streams])
        out = self._empty(shape)
        for row, stream in zip(out, self.streams, strict=True):
            row.normal_(generator=stream)
        return out.to(dtype)

    def uniform(self, *shape: int) -> Tensor:
        """Uniform on [0, 1)."""
        out = self._empty(shape)
        for row, stream in zip(out, self.streams, strict=True):
            row.uniform_(generator=stream)
        return out

    def integers(self, high: int, *shape: int) -> Tensor:
        """Uniform on 0 .. high - 1."""
        return (self.uniform(*shape) * high).long().clamp_max(high - 1)

    def categorical(self, probabilities: Tensor) -> Tensor:
        """One index along the last axis of `(rows, ..., classes)`."""
        total = probabilities.cumsum(-1)
        point = self.uniform(*probabilities.shape[1:-1], 1) * total[..., -1:]
        return (total <= point).sum(-1).clamp_max(probabilities.shape[-1] - 1)

    def _empty(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(len(self), *shape, device=self.streams[0].device)
