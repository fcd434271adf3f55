"""Boxes from masks, as DragAnything has them: around the largest circle that fits inside."""

from __future__ import annotations

from pathlib import Path

import cv2
import numpy as np

from wmaudit.core.errors import InputError
from wmaudit.video.scenes import Format
from wmaudit.video.scenes.reading import opened

FINEST = 4096  # pixels along the copy that a circle is found on


def read_ids(file: Path) -> np.ndarray:
    """One whole number per pixel, of up to 32 bits."""
    with opened(file, "a mask") as image:
        ids = np.array(image)
    if ids.ndim != 2:
        raise InputError(f"{file} is a colour image, not a mask with one id per pixel.")
    return ids


def circle(mask: np.ndarray, wanted: Format) -> tuple[np.ndarray, np.ndarray]:
    """The circle's centre and its box's size, in the mask's pixels.

    It is a circle in the model's frame, so it is found on a copy with the model's proportions.
    """
    extent, shape = np.array(mask.shape[::-1]), np.array([wanted.width, wanted.height])
    shape *= max(min(round((extent / shape).max()), FINEST // shape.max()), 1)
    stretched = cv2.resize(
        mask.astype(np.uint8), shape.tolist(), None, 0, 0, cv2.INTER_NEAREST_EXACT
    )
    depth = cv2.distanceTransform(stretched, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    _, radius, _, centre = cv2.minMaxLoc(depth)
    scale = extent / shape
    return (np.array(centre) + 0.5) * scale, 2 * int(min(radius, shape.min() / 2)) * scale
