"""A sweep file, checked whole and spread into cells. docs/sweeps.md gives the format."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from wmaudit import api, zoo
from wmaudit.core import files
from wmaudit.core.config import lowered, read_settings
from wmaudit.core.errors import InputError, blamed, unknown
from wmaudit.core.seeds import digest
from wmaudit.core.spec import flatten
from wmaudit.core.store import WORK_FORMAT
from wmaudit.core.weights import file_digest

STUDIES = Path(__file__).parent / "studies"
KEYS = ("title", "models", "settings", "grid", "variants", "transfer")
PATHS: tuple[str, ...] = (
    "patch",
    "scenes",
    "tracker.weights",
    "quality.model",
    "quality.fid",
    "quality.fvd",
)
PATHS += ("parts.motion", "parts.controlnet", "parts.entities")
MACHINE = ("device", "dtype", "batch")  # a cluster's machines choose these for themselves
NUMBERS = ("seed", "epsilon", "offset", "budget", "queries", "fit", "trap", "black", "white")
MOST_CELLS = 10_000


class Cell(NamedTuple):
    model: str
    settings: dict[str, Any]
    axes: dict[str, Any]  # what sets it apart from the others
    identity: str = ""  # a digest of the model, and of all that the settings leave to it
    source: tuple[str, str] | None = None  # the cell and the attack whose patch it tests
    patch: tuple[object, str] | None = None  # the shape that its model sees, and its first attack

    @property
    def label(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.axes.items())

    def inputs(self) -> dict[str, Path]:
        """The settings that name local files."""
        named = {key: Path(str(self.settings[key])) for key in PATHS if self.settings.get(key)}
        return {key: path for key, path in named.items() if path.exists()}

    def folder(self) -> str:
        """Any change to the settings, the weights or an input gives another name."""
        # The scenes that are used are in the identity; a data set's other files do not count.
        inputs = {key: _content(path) for key, path in self.inputs().items() if key != "scenes"}
        readable = re.sub(r"[^\w.]+", "-", " ".join(Path(str(v)).name for v in self.axes.values()))
        return f"{readable[:60].strip('.-')}-{digest(self.settings | inputs, self.identity)[:10]}"


class Plan(NamedTuple):
    name: str
    title: str
    cells: list[Cell]


def _content(path: Path) -> str:
    return _digest(tuple((file, file.stat().st_mtime_ns) for file in files.within(path)))


@lru_cache(64)
def _digest(stamped: tuple[tuple[Path, int], ...]) -> str:
    return file_digest(file for file, _ in stamped)


def studies() -> list[str]:
    return sorted(file.stem for file in STUDIES.glob("*.yaml"))


def _lowered(tree: Any, where: str) -> dict[str, Any]:
    if not isinstance(tree, Mapping | None):
        raise InputError(f"{where} must hold `name: value` lines.")
    with blamed(f"In {where}"):
        return lowered(flatten(tree or {}).items())


def _beside(file: Path, name: Any) -> str:
    """A path in a sweep file is relative to that file."""
    local = file.parent / files.typed(str(name))
    return str(local) if name not in zoo.names() and local.exists() else str(name)


def _check_count(cells: int) -> None:
    if cells > MOST_CELLS:
        raise InputError(f"It has {cells:,} cells, over the limit of {MOST_CELLS:,}.")


def _spread(
    file: Path, content: dict[str, Any], models: Sequence[str], overrides: Mapping[str, Any]
) -> list[Cell]:
    base, grid = (_lowered(content.get(key), key) for key in ("settings", "grid"))
    grid = {key: values for key, values in grid.items() if key not in overrides}
    variants = content.get("variants") or {"": {}}
    if not isinstance(variants, Mapping):
        raise InputError("variants must hold a name for each, with its settings below.")
    for key, values in grid.items():
        if not (isinstance(values, list) and values):
            raise InputError(f"grid.{key} must be a list of values, as in [16, 32, 64].")
    listed = content.get("models") or []
    named = {m: m for m in models} or {
        str(m): _beside(file, m) for m in (listed if isinstance(listed, list) else [listed])
    }
    if not named:
        raise InputError("It names no models. Add `models: [NAME, ...]`, or pass --model.")
    _check_count(math.prod(map(len, [named, variants, *grid.values()])))
    cells = []
    for name, variant, *values in product(named, variants, *grid.values()):
        point = dict(zip(grid, values, strict=True))
        changes = _lowered(variants[variant], f"variants.{variant}")
        if both := changes.keys() & point.keys():
            raise InputError(f"{min(both)} is in the grid and in the variant {variant}. Keep one.")
        settings = base | point | changes
        settings |= {k: _beside(file, settings[k]) for k in PATHS if settings.get(k)}
        axes = {"model": name} | ({"variant": str(variant)} if variant != "" else {}) | point
        cells.append(Cell(named[name], settings | dict(overrides), axes))
    return cells


def _transfers(cells: list[Cell]) -> list[Cell]:
    """Each model under the patches that were fitted on every model, with all else equal."""
    found = []
    alike = defaultdict(list)
    for cell in cells:
        alike[repr(cell.settings)].append(cell)
    _check_count(len(cells) + sum(len(group) ** 2 for group in alike.values()))
    for target, source in (pair for group in alike.values() for pair in product(group, repeat=2)):
        if source.patch is None or target.patch is None or source.patch[0] != target.patch[0]:
            raise InputError(
                f"transfer needs planning agents that see frames of one size, and an attack that "
                f"makes a patch. {source.label} and {target.label} are not such a pair."
            )
        settings = {key: value for key, value in target.settings.items() if key != "attacks"}
        axes = target.axes | {"fitted on": source.axes["model"]}
        origin = source.label, source.patch[1]
        found.append(target._replace(settings=settings, axes=axes, source=origin))
    return found


def checked(cells: Sequence[Cell]) -> list[Cell]:
    """Each cell is set up as its audit would be, which also says what its results depend on.

    Cells that differ in `NUMBERS` alone are set up once.
    """
    load, known, found = lru_cache(1)(api.load), dict[str, tuple[Any, str, Any]](), []
    for cell in cells:
        key = repr((cell.model, _but(NUMBERS, cell.settings)))
        try:
            if key not in known:
                with closing(api.prepare(load(cell.model), cell.settings)) as job:
                    fixed = _but((*NUMBERS, *MACHINE, *PATHS), flatten(job.identity))
                    known[key] = (
                        job.spec,
                        digest(fixed, WORK_FORMAT),
                        getattr(job, "first_patch", None),
                    )
            known[key][0].build(cell.settings)
        except InputError as error:
            raise InputError(f"In the cell {cell.label}: {error}") from None
        found.append(cell._replace(identity=known[key][1], patch=known[key][2]))
    return found


def _but(names: Sequence[str], settings: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in settings.items() if k not in names and k.split(".")[0] not in names}


def read(name: str, models: Sequence[str] = (), overrides: Mapping[str, Any] = {}) -> Plan:
    """From a file, or a bundled study's name. `models` take the place of the file's."""
    file = files.typed(name)
    if not file.exists() and not file.suffix:
        if name not in studies():
            raise unknown("study", name, studies())
        file = STUDIES / f"{name}.yaml"
    with blamed(f"In {file}"):
        content = lowered(read_settings(file).items())
    try:
        for key in content.keys() - KEYS:
            raise unknown("key", key, KEYS)
        if not isinstance(content.get("transfer", False), bool):
            raise InputError("transfer must be true or false.")
        cells = _spread(file, content, models, overrides)
        if len({cell.label for cell in cells}) < len(cells):
            raise InputError("A value is listed twice, which gives two cells of one name.")
        cells = checked(cells)
        cells += _transfers(cells) if content.get("transfer") else []
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    return Plan(file.stem, str(content.get("title", file.stem)), cells)
