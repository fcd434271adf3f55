"""Seeded clips with known paths: one to three striped shapes that move over a varied background."""

from __future__ import annotations

import cv2
import numpy as np

from wmaudit.video.scenes import Scene

SIDE, FRAMES = 64, 8
RADII, TRAVEL, WIGGLE = (7.0, 10.0), (12.0, 22.0), 3.0  # in pixels
_GRID = np.stack(np.meshgrid(*[np.arange(SIDE, dtype=np.float32) + 0.5] * 2), -1)


def _direction(rng: np.random.Generator) -> np.ndarray:
    angle = rng.uniform(0, 2 * np.pi)
    return np.array([np.cos(angle), np.sin(angle)], np.float32)


def _colour(hue: float, saturation: float, value: float) -> np.ndarray:
    hsv = np.array([[[360 * (hue % 1), saturation, value]]], np.float32)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)[0, 0]


def _background(rng: np.random.Generator) -> np.ndarray:
    cells = rng.integers(2, 7)
    base = _colour(rng.random(), rng.uniform(0, 0.35), rng.uniform(0.15, 0.7))
    coarse = base + rng.normal(0, 0.06, (cells, cells, 1)) + rng.normal(0, 0.035, (cells, cells, 3))
    waves = rng.uniform(0, 0.06) * np.sin(_GRID @ _direction(rng) * rng.uniform(0.2, 0.5))
    smooth = cv2.resize(coarse.astype(np.float32), (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)
    return smooth + waves[..., None]


def _objects(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Radii and paths. Each object stays in the frame and clear of the others."""
    time, wanted = np.linspace(0, 1, FRAMES)[:, None], rng.integers(1, 4)
    radii: list[float] = []
    paths: list[np.ndarray] = []
    for _ in range(300):
        radius = rng.uniform(*RADII)
        path = rng.uniform(radius, SIDE - radius, 2) + time * rng.uniform(*TRAVEL) * _direction(rng)
        for order in (1, 2):
            path += np.sin(np.pi * order * time) * rng.uniform(0, WIGGLE / order) * _direction(rng)
        gaps = [np.hypot(*(path - p).T).min() - r for p, r in zip(paths, radii, strict=True)]
        if min(path.min(), SIDE - path.max(), *gaps) >= radius:
            radii.append(radius)
            paths.append(path)
        if len(paths) == wanted:
            break
    return np.array(radii, np.float32), np.array(paths, np.float32)


def clip(seed: int) -> tuple[Scene, np.ndarray]:
    """A scene, and its true video as uint8 (F, H, W, 3)."""
    rng = np.random.default_rng(seed)
    video = np.repeat(_background(rng)[None].astype(np.float32), FRAMES, 0)
    (radii, paths), hue = _objects(rng), rng.random()
    for radius, path in zip(radii, paths, strict=True):
        hue += rng.uniform(0.2, 0.4)
        light = _colour(hue, rng.uniform(0.6, 1), rng.uniform(0.85, 1))
        dark = _colour(hue + rng.uniform(-0.08, 0.08), rng.uniform(0.8, 1), rng.uniform(0.55, 0.75))
        offsets = _GRID - path[:, None, None]
        x, y = np.moveaxis(np.abs(offsets), -1, 0)
        outlines = np.hypot(x, y), np.sqrt(np.hypot(x**2, y**2)), (x + y + np.hypot(x, y)) / 2.1
        cover = np.clip(radius - outlines[rng.integers(3)] + 0.5, 0, 1)[..., None]
        phase = offsets @ _direction(rng) * (2 * np.pi / rng.uniform(11, 18)) + rng.uniform(0, 7)
        stripes = np.clip(0.5 + np.sin(phase), 0, 1)[..., None]
        video += cover * (dark + stripes * (light - dark) - video)
    frames = (255 * video.clip(0, 1)).round().astype(np.uint8)
    return Scene(
        f"sprites-{seed:x}"[:14], frames[0], 2 * radii[:, None].repeat(2, 1), paths
    ), frames
