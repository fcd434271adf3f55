"""A scene: an image, and a box and a path for each object that should move.

Positions are (x, y) in pixels from the top left corner, so the first pixel's centre is 0.5, 0.5.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Scene:
    name: str
    image: np.ndarray  # uint8 (H, W, 3)
    sizes: np.ndarray  # float32 (N, 2): each box's width and height
    paths: np.ndarray  # float32 (N, F, 2): its centre in each frame

    @property
    def extent(self) -> np.ndarray:
        """The frame's width and height."""
        return np.array(self.image.shape[1::-1], np.float32)
