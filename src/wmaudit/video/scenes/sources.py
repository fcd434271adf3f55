"""Where an audit's scenes come from. Each is checked first, and read again when its turn comes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Protocol

from wmaudit.core.errors import InputError
from wmaudit.core.files import typed, within
from wmaudit.core.seeds import Seeds
from wmaudit.video.scenes import Format, Scene, files, sprites, vipseg


class Source(Protocol):
    @property
    def files(self) -> Sequence[Path]: ...

    def read(self, wanted: Format) -> Scene: ...


@dataclass(frozen=True)
class BuiltIn:
    number: int
    seed: int
    files: Sequence[Path] = ()

    def read(self, wanted: Format) -> Scene:
        scene, video = sprites.clip(self.seed)
        return replace(scene, name=f"sprites {self.number + 1}", real=video).fitted(wanted)


def needed(path: Path) -> list[Path]:
    """Every file that scenes from `path` may be read from."""
    if vipseg.recognise(path):
        return [*within(path), *filter(None, [vipseg.split(path)])]
    return [file for source in files.find(path) for file in source.files]


def choose(place: str | None, wanted: Format, limit: int, seed: int) -> tuple[list[Source], int]:
    """Up to `limit` sources, and how many there are."""
    if place is None:
        return [BuiltIn(n, Seeds(seed, "test")("scene", n)) for n in range(limit)], limit
    path = typed(place)
    if vipseg.recognise(path):
        if not (clips := list(islice(vipseg.clips(path, wanted), limit))):
            raise InputError(
                f"No video in {path} has {wanted.frames} frames and an object to follow."
            )
        return [*clips], len(vipseg.videos(path))
    found = files.find(path)
    for source in found[:limit]:
        source.read(wanted)
    return [*found[:limit]], len(found)
