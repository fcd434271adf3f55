"""Finding and reading files, and writing them so that a crash never leaves a part."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wmaudit.core.errors import InputError

PARTIAL = ".partial"


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """A temporary path that becomes `file` when the block ends without an error."""
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary = file.with_name(f".{file.name}.{os.getpid()}{PARTIAL}")
    try:
        yield temporary
        temporary.replace(file)
    finally:
        temporary.unlink(missing_ok=True)


def typed(name: str | Path) -> Path:
    """With `~` expanded. Unlike pathlib, it leaves an unknown user's as it is."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def within(path: Path) -> list[Path]:
    """The file, or the folder's files that are not hidden. Unlike rglob, it follows links down."""
    found = [path]
    for folder, inner, names in os.walk(path, followlinks=True):
        above = {each.resolve() for each in (Path(folder), *Path(folder).parents)}
        inner[:] = [n for n in inner if n[0] != "." and Path(folder, n).resolve() not in above]
        found += [Path(folder, name) for name in names if name[0] != "."]
    return sorted(filter(Path.is_file, found))


def read(file: Path, most: int) -> bytes:
    with file.open("rb") as stream:
        if os.fstat(stream.fileno()).st_size > most:
            raise InputError(f"{file} is over the limit of {most:,} bytes.")
        return stream.read(most)


def unpacked_size(archive: zipfile.ZipFile) -> int:
    return sum(part.file_size for part in archive.infolist())


def write(file: Path, content: bytes) -> None:
    with replacing(file) as temporary:
        temporary.write_bytes(content)
