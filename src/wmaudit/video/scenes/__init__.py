"""A scene: an image, and a box and a path for each object that should move.

Positions are (x, y) in pixels from the top left corner, so the first pixel's centre is 0.5, 0.5.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from wmaudit.core.errors import InputError, blamed


@dataclass(frozen=True)
class Format:
    frames: int
    width: int
    height: int

    def __post_init__(self) -> None:
        if not (2 <= self.frames <= 256 and all(8 <= n <= 4096 for n in (self.width, self.height))):
            raise InputError(f"A video has 2 to 256 frames and sides of 8 to 4096 px, not {self}.")

    def __str__(self) -> str:
        return f"{self.frames} frames of {self.width}×{self.height}"

    def stretch(self, image: np.ndarray) -> np.ndarray:
        size = self.width, self.height
        return np.array(Image.fromarray(image).resize(size, Image.Resampling.LANCZOS))


@dataclass(frozen=True)
class Scene:
    name: str
    image: np.ndarray  # uint8 (H, W, 3)
    sizes: np.ndarray  # float32 (N, 2): each box's width and height
    paths: np.ndarray  # float32 (N, F, 2): its centre in each frame
    keys: np.ndarray | None = None  # (N, K, 2): points on each object, from -1 to 1 across its box
    prompt: str = ""
    real: np.ndarray | None = None  # uint8 (F, H, W, 3): what really happened, where that is known

    def __post_init__(self) -> None:
        with blamed(f"The name of the scene {self.name!r} is not UTF-8. Rename it"):
            self.name.encode()

    @property
    def extent(self) -> np.ndarray:
        """The frame's width and height."""
        return np.array(self.image.shape[1::-1], np.float32)

    def first(self, objects: int) -> Scene:
        keys = None if self.keys is None else self.keys[:objects]
        return replace(self, sizes=self.sizes[:objects], paths=self.paths[:objects], keys=keys)

    def fitted(self, wanted: Format) -> Scene:
        """The image is stretched to the model's size, and the paths are spread over its frames."""
        scale, frames = (wanted.width, wanted.height) / self.extent, self.paths.shape[1]
        real = self.real if frames == wanted.frames else None
        return replace(
            self,
            image=wanted.stretch(self.image),
            sizes=(self.sizes * scale).astype(np.float32),
            paths=(np.stack([spread(p, wanted.frames) for p in self.paths]) * scale).astype("f"),
            real=None if real is None else np.stack([wanted.stretch(frame) for frame in real]),
        )


def spread(path: np.ndarray, frames: int) -> np.ndarray:
    times = np.linspace(0, len(path) - 1, frames), np.arange(len(path))
    return np.stack([np.interp(*times, axis) for axis in path.T], -1)
