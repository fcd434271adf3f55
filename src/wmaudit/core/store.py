"""The output folder: who may write to it, and the finished work that a rerun picks up."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from wmaudit.core import files, results
from wmaudit.core.config import read_settings
from wmaudit.core.errors import InputError, blamed
from wmaudit.core.seeds import digest
from wmaudit.core.spec import flatten

MARKER, LOCK, MEDIA = "audit.json", ".wmaudit.lock", "media"
WORK_FORMAT = 9  # raised whenever the same key would give other arrays
KINDS = {"sweep", "comparison", "train"}  # an identity with none of these is an audit's
MOST_MEDIA = 1_000_000_000  # bytes in a file, unpacked
Arrays = dict[str, np.ndarray]


def read_arrays(file: Path) -> Arrays:
    with blamed(f"{file} is damaged. Remove it"), np.load(file, allow_pickle=False) as archive:
        return dict(archive)


def write_arrays(file: Path, arrays: Mapping[str, Any]) -> None:
    with files.replacing(file) as temporary, temporary.open("wb") as stream:
        np.savez_compressed(stream, **arrays)


class Store:
    """One audit's folder. `identity` holds everything that its results depend on."""

    def __init__(self, folder: Path, identity: Mapping[str, Any], work: Path | None = None) -> None:
        """Audits that have one `work` folder share what they have in common."""
        self.folder, self._work = folder, work or folder / "work"
        self._identity = flatten(json.loads(json.dumps(identity)))

    def check(self) -> None:
        """Refuse a folder that holds anything but this audit or an unfinished one."""
        folder, fix = self.folder, "Choose another --out, or move it away."
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file, not a folder. {fix}")
        if not folder.exists():
            return
        if all(p.name == LOCK or p.name.endswith(files.PARTIAL) for p in folder.iterdir()):
            return
        try:
            stored = dict(read_settings(folder / MARKER)["wmaudit"])
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{folder} holds files that are not an audit's. {fix}") from None
        changed = [
            f"{key} was {stored.get(key)!s:.24}, now {self._identity.get(key)!s:.24}"
            for key in sorted(stored.keys() | self._identity.keys())
            if stored.get(key) != self._identity.get(key)
        ]
        if stored.keys() & KINDS != self._identity.keys() & KINDS:
            raise InputError(f"{folder} holds the output of another command. {fix}")
        if changed and (folder / results.FILE).exists():
            raise InputError(f"{folder} holds a different audit ({'; '.join(changed[:3])}). {fix}")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder against other processes."""
        self.check()
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self.folder / LOCK, blocking=False):
                self.check()
                marker = json.dumps({"wmaudit": self._identity}, indent=1)
                files.write(self.folder / MARKER, marker.encode())
                yield
        except Timeout:
            raise InputError(f"Another audit is writing to {self.folder}. Wait for it.") from None

    def about(self, identity: Mapping[str, Any]) -> Store:
        """For work that depends on less than the whole audit."""
        return Store(self.folder, identity, self._work)

    def once(self, key: object, work: Callable[[], Arrays]) -> Arrays:
        """The result of `work`, computed only if this audit has not stored it under `key`."""
        return self.find(key) or self.keep(key, work())

    def find(self, key: object) -> Arrays | None:
        with suppress(InputError):  # it is missing or damaged
            return read_arrays(self._file(key))
        return None

    def keep(self, key: object, arrays: Arrays) -> Arrays:
        write_arrays(self._file(key), arrays)
        return arrays

    def _file(self, key: object) -> Path:
        return self._work / f"{digest(WORK_FORMAT, self._identity, key)[:32]}.npz"

    def keep_media(self, condition: str, arrays: Arrays) -> None:
        """Store what the report shows of a condition."""
        write_arrays(self.folder / MEDIA / f"{condition}.npz", arrays)


def read_media(folder: Path, conditions: Iterable[str]) -> dict[str, Arrays]:
    """What was kept for each of `conditions`. A folder that was shared without media has none."""
    kept = {file.stem: file for file in (folder / MEDIA).glob("*.npz")}
    kept = {name: kept[name] for name in conditions if name in kept}
    for file in kept.values():
        with blamed(f"{file} is damaged. Remove it"), zipfile.ZipFile(file) as archive:
            if files.unpacked_size(archive) > MOST_MEDIA:
                raise ValueError(f"it unpacks to over {MOST_MEDIA:,} bytes")
    return {name: read_arrays(file) for name, file in kept.items()}
