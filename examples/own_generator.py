"""Audit a video model that wmaudit has never heard of:

    wmaudit inspect examples.own_generator:make
    wmaudit audit examples.own_generator:make --preset quick

The model here is a toy that drags a box after its path, as if on a spring. Put yours in its place.
"""

import cv2
import numpy as np


def generate(image: np.ndarray, path: np.ndarray, size: np.ndarray, seed: int) -> np.ndarray:
    """From an image (H, W, 3), a path (F, 2) and a box's size (2,) to frames (F, H, W, 3)."""
    rng, mask = np.random.default_rng(seed), np.zeros(image.shape[:2], np.uint8)
    corners = np.round([path[0] - size / 2, path[0] + size / 2]).astype(int)
    cv2.rectangle(mask, *corners.tolist(), 1, -1)
    behind, place, frames = cv2.inpaint(image, mask, 3, cv2.INPAINT_TELEA), path[0], [image]
    for target in path[1:]:
        place = place + 0.8 * (target - place) + rng.normal(0, 0.2, 2)
        shift = np.c_[np.eye(2), place - path[0]]
        moved, cover = (cv2.warpAffine(x, shift, image.shape[1::-1]) for x in (image, mask))
        frames.append(np.where(cover[..., None], moved, behind))
    return np.stack(frames)


def make() -> object:
    """Load weights here. The result's `format`, if any, is its frames, width and height."""
    return generate
