"""Boxes on feature maps, sampled bilinearly so that every change of a path counts."""

from __future__ import annotations

from fractions import Fraction
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wmaudit.video.scenes import Scene

GAUSSIAN = 0.4  # its standard deviation, in half sides of the box
MOST_POINTS = 32  # along a box's side


class Boxes(NamedTuple):
    """Where each object should be, in pixels. A row is one video."""

    paths: Tensor  # (B, N, F, 2)
    sizes: Tensor  # (N, 2), or (B, N, 2)
    extent: Tensor  # (2,): the frame's width and height
    widest: Fraction  # the longest side over the frame's width, so that no device need be asked
    warps: Tensor | None = None  # (B, N, F, s, s, 2): displacements on a grid over each box
    keys: Tensor | None = None  # (N, K, 2), as in a scene

    @classmethod
    def of(cls, scene: Scene, paths: Tensor, warps: Tensor | None = None) -> Boxes:
        sizes, extent = paths.new_tensor(scene.sizes), paths.new_tensor(scene.extent)
        keys = None if scene.keys is None else paths.new_tensor(scene.keys)
        widest = Fraction(float(scene.sizes.max())) / Fraction(float(scene.extent[0]))
        return cls(paths, sizes, extent, widest, warps, keys)

    @property
    def half(self) -> Tensor:
        """Half sides, to broadcast over (B, N, F, rows, columns, 2)."""
        return self.sizes[..., None, None, None, :] / 2

    def displacement(self, places: Tensor) -> Tensor:
        """The warp at `places` (B, N, F, rows, columns, 2), which span -1 to 1 across a box."""
        if self.warps is None:
            return torch.zeros_like(places)
        field, at = self.warps.flatten(0, 2).movedim(-1, 1), places.flatten(0, 2)
        found = F.grid_sample(field, at, padding_mode="border", align_corners=True)
        return found.movedim(1, -1).reshape(places.shape)

    def places(self, side: tuple[int, ...]) -> Tensor:
        """Each cell of a grid over the frame, in each box's units: (B, N, F, rows, columns, 2)."""
        cells = (unit_grid(side[0], side[1], self.paths.device) + 1) / 2 * self.extent
        straight = (cells - self.paths[..., None, None, :]) / self.half
        return straight - self.displacement(straight) / self.half


def unit_grid(rows: int, columns: int, device: torch.device) -> Tensor:
    """Cell centres (rows, columns, 2) as (x, y), of a grid that spans -1 to 1."""
    x, y = ((2 * torch.arange(n, device=device) + 1) / n - 1 for n in (columns, rows))
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)


def gaussian(places: Tensor) -> Tensor:
    return (-places.square().sum(-1) / (2 * GAUSSIAN**2)).exp()


def sampled(maps: Tensor, at: Tensor) -> Tensor:
    """`maps` (1 or B, F, C, h, w) at the places `at` (B, F, ..., 2), in -1 to 1: (B, F, ..., C).

    As `grid_sample` with a border, which on a CPU takes one channel at a time and is far slower.
    """
    rows, frames, channels, height, width = maps.shape

    def neighbours(places: Tensor, size: int) -> tuple[Tensor, Tensor]:
        exact = (((places + 1) * size - 1) / 2).nan_to_num(0).clamp(0, size - 1)
        below = exact.detach().long()
        cells = torch.stack([below, (below + 1).clamp_max(size - 1)], -1)
        return cells, torch.stack([1 + below - exact, exact - below], -1)

    x, x_weights = neighbours(at[..., 0].flatten(2)[..., None], width)
    y, y_weights = neighbours(at[..., 1].flatten(2)[..., None], height)
    image = torch.arange(rows * frames, device=at.device).view(rows, frames, 1, 1, 1)
    cells, weights = (image * height + y.mT) * width + x, y_weights.mT * x_weights
    table = maps.movedim(2, -1).contiguous().float().view(-1, channels)
    found = F.embedding_bag(
        cells.view(-1, 4), table, mode="sum", per_sample_weights=weights.view(-1, 4)
    )
    return found.view(*at.shape[:-1], channels)


def crops(features: Tensor, boxes: Boxes) -> tuple[Tensor, Tensor, Tensor]:
    """Each box's part of `features` (B, F, C, h, w), on a grid of p × p points.

    Gives the features (B, F, N, p, p, C), whether each point is in the frame (B, F, N, p, p), and
    the grid.
    """
    (rows, objects, frames), cells = boxes.paths.shape[:3], features.shape[-1]
    points = min(max(3, int(2 * cells * boxes.widest)), MOST_POINTS)
    places = unit_grid(points, points, features.device).expand(rows, objects, frames, -1, -1, -1)
    pixels = boxes.paths[..., None, None, :] + places * boxes.half + boxes.displacement(places)
    grid = (2 * pixels / boxes.extent - 1).transpose(1, 2)
    return sampled(features, grid), (grid.abs() <= 1).all(-1), places


def departure(seen: Tensor, weight: Tensor) -> Tensor:
    """For each row of `crops`, the weighted mean squared distance from the first frame's."""
    error = F.mse_loss(seen, seen[:, :1].detach().expand_as(seen), reduction="none").sum(-1)
    later = weight[:, 1:]
    total = later.flatten(1).sum(1).clamp_min(1e-8) * seen.shape[-1]
    return (later * error[:, 1:]).flatten(1).sum(1) / total


def misalignment(features: Tensor, boxes: Boxes) -> Tensor:
    """SG-I2V's loss. Points outside the frame do not count; large boxes count more."""
    seen, inside, places = crops(features, boxes)
    weight = (gaussian(places) * boxes.half.prod(-1)).transpose(1, 2)
    return departure(seen, weight * inside * inside[:, :1])
