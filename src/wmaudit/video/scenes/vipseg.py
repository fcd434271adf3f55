"""VIPSeg in its published layout. A scene is the start of one video."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wmaudit.core.errors import InputError, blamed
from wmaudit.core.files import read
from wmaudit.core.seeds import digest
from wmaudit.video import tracking
from wmaudit.video.scenes import Format, Scene, files, masks, paths
from wmaudit.video.scenes.reading import text

MASKS, IMAGES, TRACKS = "panomasks", ("imgs", "images"), "test_traject"
SPLITS = "val.txt", "Val.txt", "VAL.txt", "val.TXT", "VAL.TXT"
LAST_STUFF = 124  # higher ids are things; 0 is void
SMALLEST = 4  # of a box's side, in the model's pixels


class Clip(NamedTuple):
    name: str
    frames: list[Path]
    masks: list[Path]
    tracks: Path | None

    @property
    def files(self) -> list[Path]:
        return [*self.frames, *self.masks, *filter(None, [self.tracks])]

    def read(self, wanted: Format) -> Scene:
        """It may have no objects."""
        first = masks.read_ids(self.masks[0])
        found = self._published(wanted.frames) if self.tracks else self._centroids(first)
        extent, sizes, centres = np.array(first.shape[::-1]), [], []
        scale = (wanted.width, wanted.height) / extent
        for segment, path in found.items():
            centre, size = masks.circle(first == segment, wanted)
            if (size * scale).min() >= SMALLEST:
                sizes.append(size)
                centres.append(path if self.tracks else centre + path - path[0])
        real = np.stack([self._frame(file, extent, wanted) for file in self.frames])
        return Scene(
            self.name,
            real[0],
            (np.reshape(sizes, (-1, 2)) * scale).astype(np.float32),
            (np.reshape(centres, (-1, wanted.frames, 2)) * scale).astype(np.float32),
            real=real,
        ).first(paths.MAX_OBJECTS)

    def _frame(self, file: Path, extent: np.ndarray, wanted: Format) -> np.ndarray:
        image = files.read_image(file)
        if image.size != tuple(extent):
            raise InputError(f"{file} is {image.size}, but its mask is {tuple(extent.tolist())}.")
        return wanted.stretch(np.array(image))

    def _published(self, frames: int) -> dict[int, np.ndarray]:
        assert self.tracks
        with blamed(f"{self.tracks} is not a path for each segment"):
            listed = json.loads(read(self.tracks, paths.MAX_BYTES)).items()
            found = {int(k): np.array(v[:frames], float).reshape(frames, 2) for k, v in listed}
            if not all((np.abs(path) < 1e9).all() for path in found.values()):
                raise ValueError("a NaN or infinite coordinate")
        return {segment: path + 0.5 for segment, path in found.items() if segment}

    def _centroids(self, first: np.ndarray) -> dict[int, np.ndarray]:
        """Of the things that are in every frame."""
        found: dict[int, list[np.ndarray]] = {s: [] for s in np.unique(first[first > LAST_STUFF])}
        for ids in map(masks.read_ids, self.masks):
            for segment, path in found.items():
                if len(pixels := np.argwhere(ids == segment)):
                    path.append(pixels.mean(0)[::-1])
        return {s: np.array(path) for s, path in found.items() if len(path) == len(self.masks)}


def recognise(folder: Path) -> bool:
    return (folder / MASKS).is_dir()


def split(folder: Path) -> Path | None:
    near = (place / name for place in (folder, folder / "..") for name in SPLITS)
    return next(filter(Path.is_file, near), None)


def videos(folder: Path) -> list[str]:
    """Those of the validation split, where it is listed, in a fixed random order."""
    names = [entry.name for entry in files.entries(folder / MASKS) if entry.is_dir()]
    if file := split(folder):
        lines = (line.strip(' \t,;"') for line in text(file).splitlines())
        listed = {line.lower() for line in lines if not line.startswith("#")}
        if not (names := [name for name in names if name.lower() in listed]):
            raise InputError(f"No line of {file} names a folder in {folder / MASKS}.")
    return sorted(names, key=digest)


def clips(folder: Path, wanted: Format) -> Iterator[Clip]:
    """The videos that are long enough and have an object to follow."""
    images = next(
        (folder / name for name in IMAGES if (folder / name).is_dir()), folder / IMAGES[0]
    )
    tracked = (folder / TRACKS).is_dir()
    if tracked and images.name != IMAGES[0]:
        raise InputError(
            f"{folder / TRACKS} is in the pixels of the full-size VIPSeg, not of 720P."
        )
    for name in videos(folder):
        if not (images / name).is_dir():
            raise InputError(f"{images / name} is missing, though it has masks.")
        frames = [f for f in files.entries(images / name) if f.suffix.lower() in files.IMAGES]
        frames = frames[: wanted.frames]
        labels = [folder / MASKS / name / f"{frame.stem}.png" for frame in frames]
        tracks = folder / TRACKS / f"{name}.json" if tracked else None
        clip = Clip(name, frames, labels[:1] if tracked else labels, tracks)
        if len(frames) == wanted.frames and tracking.counted(clip.read(wanted)).any():
            yield clip
