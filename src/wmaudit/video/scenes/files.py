"""Scenes on disk: finding each image and its path file, checking them, fitting them to a model."""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from wmaudit.core.errors import InputError
from wmaudit.video import tracking
from wmaudit.video.generator import Format
from wmaudit.video.scenes import Scene, paths

IMAGES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")
HINT = "A scene is an image and a .csv, .json or .npy path, with one name or alone in a folder."


class Source(NamedTuple):
    name: str
    image: Path
    path: Path


def _entries(folder: Path) -> list[Path]:
    def order(path: Path) -> list[str]:
        return [part.zfill(20) for part in re.split(r"(\d+)", path.name)]

    return sorted((p for p in folder.iterdir() if not p.name.startswith((".", "__"))), key=order)


def _beside(file: Path, suffixes: tuple[str, ...], entries: list[Path]) -> Path:
    """The file's partner: the one with its name, or the only one if the two are alone."""
    others = [p for p in entries if p.suffix.lower() in suffixes]
    named = [p for p in others if p.stem.lower() == file.stem.lower()]
    found = named or [p for p in others if p.name.lower() == "img.png"] or others
    if len(found) != 1:
        raise InputError(f"{file} has {len(found)} possible partners beside it. {HINT}")
    return found[0]


def _in_folder(folder: Path) -> list[Source]:
    entries = _entries(folder)
    files = [p for p in entries if p.suffix.lower() in paths.READERS]
    images = [p for p in entries if p.suffix.lower() in IMAGES]
    if not images and any(map(Path.is_dir, entries)):
        return []
    by_stem = defaultdict(list)
    for image in images:
        by_stem[image.stem.lower()].append(image)
    names = [folder.resolve().name] if len(files) == 1 else [file.stem for file in files]
    return [
        Source(name, _beside(file, IMAGES, by_stem.get(file.stem.lower(), images)), file)
        for name, file in zip(names, files, strict=True)
    ]


def find(path: Path) -> list[Source]:
    """From an image, a path file, a folder of them, or a folder of such folders."""
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    if path.is_dir():
        found = _in_folder(path)
        for folder in filter(Path.is_dir, [] if found else _entries(path)):
            inside = _in_folder(folder)
            if not inside and any(p.suffix.lower() in IMAGES for p in _entries(folder)):
                raise InputError(f"{folder} holds an image but no path. {HINT}")
            found += inside
        if found:
            return found
    elif path.suffix.lower() in IMAGES:
        return [Source(path.stem, path, _beside(path, tuple(paths.READERS), _entries(path.parent)))]
    elif path.suffix.lower() in paths.READERS:
        return [Source(path.stem, _beside(path, IMAGES, _entries(path.parent)), path)]
    raise InputError(f"{path} holds no scene. {HINT}")


def read_image(file: Path) -> Image.Image:
    """Upright 8-bit RGB, as a viewer shows it on white."""
    try:
        with Image.open(file) as opened:
            image = ImageOps.exif_transpose(opened)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{file} cannot be read as an image ({error}).") from None
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _check(number: int, request: paths.Request, size: tuple[int, int], frames: int) -> None:
    (box, path), which = request, f"object {number}"
    if not (np.abs(np.concatenate(request)) < 1e9).all():
        raise ValueError(f"{which} has a NaN or infinite coordinate")
    if len(path) < frames:
        raise ValueError(f"{which} has too few frames: {len(path)}, and the model makes {frames}")
    corners = f"the box from {box[0].tolist()} to {box[1].tolist()}"
    if (box[1] - box[0] < 1).any():
        raise ValueError(f"{which} has {corners}, under a pixel wide or high. Give pixels")
    if 2 * np.diff(box.clip(0, size), axis=0).prod() <= np.diff(box, axis=0).prod():
        raise ValueError(f"{which} has {corners}, outside the {size[0]}×{size[1]} frame")


def read(source: Source, wanted: Format) -> Scene:
    """The image is stretched to the model's size, and each path is spread over its frames."""
    image, size = read_image(source.image), (wanted.width, wanted.height)
    scale, centres = np.divide(size, image.size), []
    try:
        requests = paths.read(source.path)
        for number, (box, path) in enumerate(requests, 1):
            _check(number, paths.Request(box, path), image.size, wanted.frames)
            times = np.linspace(0, len(path) - 1, wanted.frames), np.arange(len(path))
            centres.append(
                box.mean(0) + np.stack([np.interp(*times, x - x[0]) for x in path.T], -1)
            )
        scene = Scene(
            source.name,
            np.array(image.resize(size, Image.Resampling.LANCZOS)),
            np.array([(box[1] - box[0]) * scale for box, _ in requests], np.float32),
            (np.array(centres) * scale).astype(np.float32),
        )
        if not tracking.counted(scene).any():
            raise ValueError("every path is outside the frame after its first point")
    except ValueError as error:
        raise InputError(f"In {source.path}, {error}.") from None
    return scene
