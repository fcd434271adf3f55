"""Scenes on disk: finding each image and its path file, checking them, fitting them to a model."""

from __future__ import annotations

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from wmaudit.core.errors import InputError
from wmaudit.video import tracking
from wmaudit.video.scenes import Format, Scene, masks, paths, spread
from wmaudit.video.scenes.reading import opened, text

IMAGES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")
MOST_KEYS, LONGEST_PROMPT = 100, 10_000  # text encoders read far less
HINT = "A scene is an image and a .csv, .json or .npy path, with one name or alone in a folder."


class Source(NamedTuple):
    name: str
    image: Path
    path: Path

    @property
    def files(self) -> list[Path]:
        """All that the scene is read from."""
        named = []
        with suppress(ValueError):  # a bad file is reported if its scene is used
            named = [self.path.with_name(r.mask) for r in paths.read(self.path) if r.mask]
        return [self.image, self.path, *named, *_prompts(self)]

    def read(self, wanted: Format) -> Scene:
        return read(self, wanted)


def entries(folder: Path) -> list[Path]:
    def order(path: Path) -> list[str]:
        return [part.zfill(20) for part in re.split(r"(\d+)", path.name)]

    return sorted((p for p in folder.iterdir() if not p.name.startswith((".", "__"))), key=order)


def _beside(file: Path, suffixes: tuple[str, ...], near: list[Path]) -> Path:
    """The file's partner: the one with its name, or the only one if the two are alone."""
    others = [p for p in near if p.suffix.lower() in suffixes]
    named = [p for p in others if p.stem.lower() == file.stem.lower()]
    found = named or [p for p in others if p.name.lower() in ("img.png", "demo.jpg")] or others
    if len(found) != 1:
        raise InputError(f"{file} has {len(found)} possible partners beside it. {HINT}")
    return found[0]


def _in_folder(folder: Path) -> list[Source]:
    inside = entries(folder)
    files = [p for p in inside if p.suffix.lower() in paths.READERS]
    images = [p for p in inside if p.suffix.lower() in IMAGES]
    if not images and any(map(Path.is_dir, inside)):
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
    if (path / "trajectory").is_dir() and (path / "image").is_dir():  # as AnyI2V keeps them
        listed = [p for p in entries(path / "trajectory") if p.suffix.lower() in paths.READERS]
        images = entries(path / "image")
        if found := [Source(p.stem, _beside(p, IMAGES, images), p) for p in listed]:
            return found
    elif path.is_dir():
        found = _in_folder(path)
        for folder in filter(Path.is_dir, [] if found else entries(path)):
            inside = _in_folder(folder)
            if not inside and any(p.suffix.lower() in IMAGES for p in entries(folder)):
                raise InputError(f"{folder} holds an image but no path. {HINT}")
            found += inside
        if found:
            return found
    elif path.suffix.lower() in IMAGES:
        return [Source(path.stem, path, _beside(path, tuple(paths.READERS), entries(path.parent)))]
    elif path.suffix.lower() in paths.READERS:
        return [Source(path.stem, _beside(path, IMAGES, entries(path.parent)), path)]
    raise InputError(f"{path} holds no scene. {HINT}")


def read_image(file: Path, behind: str = "white") -> Image.Image:
    """Upright 8-bit RGB, as a viewer shows it."""
    with opened(file, "an image") as stored:
        image = ImageOps.exif_transpose(stored)
    if image.mode[0] in "IF":
        values, full = np.asarray(image), 1 if image.mode == "F" else 65_535
        if not (values.min() >= 0 and values.max() <= full) or 0 < values.max() < full / 16:
            raise InputError(
                f"{file} has values from {values.min():g} to {values.max():g}, and its type is "
                f"read on 0 to {full:,}. Save it with 8 bits per channel."
            )
        image = Image.fromarray((values * (255 / full)).round().astype(np.uint8))
    backdrop = Image.new("RGBA", image.size, behind)
    return Image.alpha_composite(backdrop, image.convert("RGBA")).convert("RGB")


def _check(number: int, request: paths.Request, size: tuple[int, int], frames: int) -> None:
    (box, path, *_), which = request, f"object {number}"
    if not (np.abs(np.concatenate([box, path])) < 1e9).all():
        raise ValueError(f"{which} has a NaN or infinite coordinate")
    if len(path) < frames:
        raise ValueError(f"{which} has too few frames: {len(path)}, and the model makes {frames}")
    corners = f"the box from {box[0].tolist()} to {box[1].tolist()}"
    if (box[1] - box[0] < 1).any():
        raise ValueError(f"{which} has {corners}, under a pixel wide or high. Give pixels")
    # A mask's circle may lie against the edge, so less of its box will do.
    inside = np.diff(box.clip(0, size), axis=0).prod() / np.diff(box, axis=0).prod()
    if inside <= (0.2 if request.mask else 0.5):
        raise ValueError(f"{which} has {corners}, outside the {size[0]}×{size[1]} frame")


def _prompts(source: Source) -> list[Path]:
    stems = source.image.stem, "prompt", "Prompt", "PROMPT"
    places = (source.image.with_name(stem + end) for stem in stems for end in (".txt", ".TXT"))
    return [file for file in places if file.is_file()][:1]


def _placed(
    request: paths.Request, file: Path, size: tuple[int, int], wanted: Format
) -> paths.Request:
    """With its box and path in the image's pixels, and its key points in the box's units."""
    box, path, keys, mask, canvas = request
    if mask is not None:
        if Path(mask).name != mask or not mask or not file.with_name(mask).is_file():
            raise ValueError(f"the mask {mask!r:.60} is not a file in the same folder")
        white = np.array(read_image(file.with_name(mask), "black").convert("L").resize(size)) > 127
        if white.all() or not white.any():
            raise ValueError(f"the mask {mask!r:.60} must show the object in white on black")
        box = box + np.outer([-0.5, 0.5], masks.circle(white, wanted)[1])
    with np.errstate(all="ignore"):  # a box with no size is refused later
        keys = np.zeros((1, 2)) if keys is None else (keys - box.mean(0)) / (box[1] - box[0]) * 2
    scale = np.divide(size, canvas or size)
    keys = np.where((abs(keys) <= 1).all(1, keepdims=True), keys, 0)
    return paths.Request(box * scale, path * scale, keys, mask)


def read(source: Source, wanted: Format) -> Scene:
    image = read_image(source.image)
    try:
        requests = [_placed(r, source.path, image.size, wanted) for r in paths.read(source.path)]
        for number, request in enumerate(requests, 1):
            _check(number, request, image.size, wanted.frames)
        keys = [np.asarray(request.keys)[:MOST_KEYS] for request in requests]
        scene = Scene(
            source.name,
            np.array(image),
            np.array([box[1] - box[0] for box, *_ in requests]),
            np.array([box.mean(0) + spread(p - p[0], wanted.frames) for box, p, *_ in requests]),
            np.array([np.resize(k, (max(map(len, keys)), 2)) for k in keys], np.float32),
            "".join(text(file).strip()[:LONGEST_PROMPT] for file in _prompts(source)),
        ).fitted(wanted)
        if not tracking.counted(scene).any():
            raise ValueError("every path is outside the frame after its first point")
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"In {source.path}, {error}.") from None
    return scene
