"""A tracker that needs no weights, and ObjMC.

Each object is the content of its box in the first frame. OpenCV matches that against every later
frame, near where it last was, so errors do not add up and an object that dissolves is lost.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from wmaudit.video.scenes import Scene, sprites

REACH = 0.2  # how far an object may move between frames, as a share of the longer side
LARGEST_BOX = 32  # pixels; larger objects are matched at a smaller scale
LOST_ABOVE = 0.5  # the best match's error, as a share of the typical error around the object


class Tracks(NamedTuple):
    points: np.ndarray  # float32 (..., N, F, 2); a lost track stays where it was last seen
    seen: np.ndarray  # bool (..., N, F); a lost track stays lost


def _vertex(errors: np.ndarray, at: int) -> float:
    """The lowest point of the parabola through a minimum and its neighbours."""
    if not 0 < at < len(errors) - 1:
        return at
    before, here, after = errors[at - 1 : at + 2]
    return at + 0.5 * (before - after) / max(before + after - 2 * here, 1e-9)


def _follow(video: np.ndarray, start: np.ndarray, size: np.ndarray) -> Tracks:
    extent = np.array(video.shape[2:0:-1])
    small = np.maximum(np.round(extent * min(1, LARGEST_BOX / size.max())), 1).astype(int)
    frames = [cv2.resize(f, small.tolist(), interpolation=cv2.INTER_AREA) for f in video]
    scale, reach = small / extent, max(round(REACH * small.max()), 2)
    width, height = np.maximum(np.round(1.2 * size * scale), 3).astype(int).tolist()
    x, y = np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height))
    weights = np.exp(-(x**2 + y**2)).astype(np.float32)

    def cut(frame: np.ndarray, centre: np.ndarray, margin: int) -> np.ndarray:
        shape = width + 2 * margin, height + 2 * margin
        return cv2.getRectSubPix(frame, shape, (centre * scale - 0.5).tolist(), None, cv2.CV_32F)

    def compare(frame: np.ndarray, centre: np.ndarray) -> np.ndarray:
        return cv2.matchTemplate(cut(frame, centre, reach), template, cv2.TM_SQDIFF, mask=weights)

    template = cut(frames[0], start, 0)
    typical = np.median(compare(frames[0], start))
    points, seen = np.tile(start, (len(frames), 1)), np.arange(len(frames)) == 0
    if typical < 3 * np.square(weights).sum():  # under one level from its surroundings
        return Tracks(points, seen)
    for index, frame in enumerate(frames[1:], 1):
        errors = compare(frame, points[index - 1])
        row, column = np.unravel_index(errors.argmin(), errors.shape)
        if errors[row, column] > LOST_ABOVE * typical:
            break
        found = _vertex(errors[row], int(column)), _vertex(errors[:, column], int(row))
        points[index:] += (np.array(found) - reach) / scale
        seen[index] = True
    return Tracks(points, seen)


def track(videos: np.ndarray, scene: Scene) -> Tracks:
    """Follow the scene's objects through each of `videos`, uint8 (B, F, H, W, 3)."""
    starts = scene.paths[:, 0].astype(np.float32)
    found = [[_follow(v, *box) for box in zip(starts, scene.sizes, strict=True)] for v in videos]
    return Tracks(*(np.array([[each[part] for each in row] for row in found]) for part in (0, 1)))


class Tracker(NamedTuple):
    name: str
    track: Callable[[np.ndarray, Scene], Tracks]


TEMPLATES = Tracker("colour template matching", track)


def counted(scene: Scene) -> np.ndarray:
    """Which of (N, F) are scored: after the first frame, until the path first leaves the frame."""
    inside = ((scene.paths >= 0) & (scene.paths <= scene.extent)).all(-1)
    return np.logical_and.accumulate(inside, -1) & (np.arange(inside.shape[-1]) > 0)


def error_shares(points: np.ndarray, targets: np.ndarray, scene: Scene) -> np.ndarray:
    """Each object's part of ObjMC, (..., N). Their sum is the mean distance over counted points."""
    mask = counted(scene)
    return (np.linalg.norm(points - targets, axis=-1) * mask).sum(-1) / max(mask.sum(), 1)


def lost(tracks: Tracks, scene: Scene) -> np.ndarray:
    """Which objects (..., N) went missing while they should have been in the frame."""
    return (~tracks.seen & counted(scene)).any(-1)


def calibrate(seeds: list[int], tracker: Tracker = TEMPLATES) -> dict[str, object]:
    """The tracker's mean error in pixels, on clips whose paths are known."""
    errors, missing = [], []
    for scene, video in map(sprites.clip, seeds):
        tracks = tracker.track(video[None], scene)
        errors.append(error_shares(tracks.points, scene.paths, scene).sum())
        missing += lost(tracks, scene)[0].tolist()
    error, count = float(np.mean(errors)), sum(missing)
    return {"name": tracker.name, "error": error, "lost": count, "tracks": len(missing)}
