"""Boxes and paths from each method's example format, or from a CSV or JSON file that was typed.

A reader raises ValueError with the cause; its caller names the file.
"""

from __future__ import annotations

import csv
import json
import unicodedata
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wmaudit.core.config import lowered

MAX_BYTES, MAX_OBJECTS, MAX_FRAMES = 10_000_000, 100, 10_000
ANYI2V_SIDE = 512
COLUMNS = ("object", "frame", "x", "y", "width", "height")


class Request(NamedTuple):
    box: np.ndarray  # (2, 2): the top left and bottom right corners in the first frame
    path: np.ndarray  # (F, 2): only its offsets from the first point are used
    keys: np.ndarray | None = None  # (K, 2): points on the object
    mask: str | None = None  # a file beside it that gives the box's size
    canvas: int | None = None  # the side of the square that the positions are on, if not the image


def read_npy(file: Path) -> list[Request]:
    with file.open("rb") as stream:
        if stream.read(6) != np.lib.format.MAGIC_PREFIX:
            raise ValueError("it is not a NumPy array file")
    array = np.lib.format.open_memmap(file, "r")
    if (
        array.ndim != 3
        or array.shape[1] < 3
        or array.shape[2] != 2
        or array.dtype.kind not in "fiu"
    ):
        raise ValueError(
            f"it has shape {array.shape} and type {array.dtype}; expected numbers of shape "
            "(objects, 2 + frames, 2): two corners of the box, then its centre in each frame"
        )
    return [Request(rows[:2], rows[2:]) for rows in np.array(array, float)]


def _points(value: Any) -> np.ndarray:
    if (points := np.array(value, float)).shape[1:] != (2,):
        raise TypeError
    return points


def _box(value: Any) -> np.ndarray:
    return np.array(value, float).reshape(2, 2)


def _typed(content: Any) -> list[Request]:
    listed = content.get("objects", [content]) if isinstance(content, dict) else content
    return [Request(_box(each["box"]), _points(each["path"])) for each in listed]


def _draganything(content: Any) -> list[Request]:
    found = [(_points(each["trajectory"]), each["mask_name"] + "") for each in content.values()]
    return [Request(path[[0, 0]], path, mask=mask) for path, mask in found]


def _anyi2v(content: Any) -> list[Request]:
    boxes, found = list(map(_box, content["bounding_box"])), []
    targets = map(_box, content.get("target_box", boxes))
    points = content.get("query_point") or [None] * len(boxes)
    for box, target, path, keys in zip(boxes, targets, content["center_traj"], points, strict=True):
        if np.abs(np.diff(target - box, axis=0)).max() > 1:
            raise TypeError
        found.append(
            Request(box, _points(path), _points(keys) if keys else None, None, ANYI2V_SIDE)
        )
    return found


NEEDS = {
    _typed: 'each object needs "box": [x1, y1, x2, y2] and "path": [[x, y], ...]',
    _draganything: 'each object needs a "mask_name" and a "trajectory": [[x, y], ...]',
    _anyi2v: '"bounding_box" and "center_traj" need one entry for each object, and a '
    '"target_box" of another size cannot be run',
}


def read_json(file: Path) -> list[Request]:
    content, reader = json.loads(file.read_bytes(), object_pairs_hook=lowered), _typed
    if isinstance(content, dict) and "center_traj" in content:
        reader = _anyi2v
    elif isinstance(content, dict) and any(
        isinstance(v, dict) and "trajectory" in v for v in content.values()
    ):
        reader = _draganything
    try:
        return reader(content)
    except (IndexError, KeyError, TypeError, ValueError, OverflowError):
        raise ValueError(f"it has the wrong shape; {NEEDS[reader]}") from None


def _header(lines: list[str]) -> tuple[int, list[str], dict[str, Any]]:
    """Its line's index, its cells, and the dialect that splits it."""
    for (start, line), separator in product(enumerate(lines[:50]), ",;\t| "):
        dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": True}
        header = [cell.strip().lower() for cell in next(csv.reader([line], **dialect), [])]
        if set(COLUMNS[2:]) <= set(header):
            return start, header, dialect
    raise ValueError("no header has the columns x, y, width and height. Save it as UTF-8 CSV")


def _table(file: Path) -> list[tuple[int, dict[str, str]]]:
    """The line number and the cells of each row below the header."""
    lines = file.read_text("utf-8-sig", "replace").splitlines()
    start, header, dialect = _header(lines)
    if twice := [name for name in COLUMNS if header.count(name) > 1]:
        raise ValueError(f"it has two columns named {twice[0]}")
    if "frame" not in header and (other := set(header) - {"", *COLUMNS}):
        raise ValueError(
            f"the column {min(other)!r:.40} might tell objects or times apart. Name it object or "
            "frame, or remove it"
        )
    rows = []
    for number, cells in enumerate(csv.reader(lines[start + 1 :], **dialect), start + 2):
        cells = [cell.strip() for cell in cells]
        if any(cells[len(header) :]):
            raise ValueError(f"line {number} has more cells than the header")
        if any(cells) and [cell.lower() for cell in cells] != header:
            rows.append((number, dict(zip(header, cells, strict=False))))
    return rows


def _number(line: int, row: dict[str, str], column: str) -> float:
    try:
        return float(row.get(column, "").replace(",", "."))
    except ValueError:
        raise ValueError(f"line {line} has {row.get(column, '')!r:.40} for {column}") from None


def _check_count(objects: int) -> None:
    if not 0 < objects <= MAX_OBJECTS:
        raise ValueError(f"it holds {objects} objects; a scene has 1 to {MAX_OBJECTS}")


def read_csv(file: Path) -> list[Request]:
    objects: dict[str, list[tuple[float, int, dict[str, str]]]] = defaultdict(list)
    name = ""
    for line, row in _table(file):
        name = unicodedata.normalize("NFC", row.get("object", "")).lower() or name
        frame = _number(line, row, "frame") if "frame" in row else len(objects[name])
        objects[name].append((frame, line, row))
    _check_count(len(objects))
    requests, spans = [], set()
    for name, rows in objects.items():
        if len(rows) == 1:
            raise ValueError(f"the object {name!r:.40} has too few frames: line {rows[0][1]} alone")
        rows.sort()
        frames = np.array([frame for frame, _, _ in rows])
        if not (np.diff(frames) > 0).all() or not 0 <= frames[-1] - frames[0] < MAX_FRAMES:
            raise ValueError(
                f"an object's frames must differ and span under {MAX_FRAMES:,}. "
                "For several objects, add a column named object"
            )
        spans |= {(frames[0], frames[-1])} if "frame" in rows[0][2] else set()
        if len(spans) > 1:
            raise ValueError(
                f"the object {name!r:.40} starts or ends at another frame than the rest"
            )
        keys = np.array([[_number(line, row, axis) for axis in "xy"] for _, line, row in rows])
        half = np.array([_number(*rows[0][1:], side) for side in ("width", "height")]) / 2
        every = np.arange(frames[0], frames[-1] + 1)
        path = np.stack([np.interp(every, frames, axis) for axis in keys.T], -1)
        requests.append(Request(np.stack([keys[0] - half, keys[0] + half]), path))
    return requests


READERS = {".npy": read_npy, ".json": read_json, ".csv": read_csv, ".tsv": read_csv}


def read(file: Path) -> list[Request]:
    if file.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes")
    try:
        requests = READERS[file.suffix.lower()](file)
    except Exception as error:  # a damaged file can make a parser fail in any way
        if type(error) is ValueError:
            raise
        raise ValueError(f"it cannot be parsed ({error})") from None
    _check_count(len(requests))
    return requests
