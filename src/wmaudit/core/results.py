"""The content of results.json."""

from __future__ import annotations

import json
import platform
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from wmaudit.core import files
from wmaudit.core.errors import InputError
from wmaudit.core.spec import explain
from wmaudit.core.stats import Interval

SCHEMA = 1
FILE, MAX_BYTES, MAX_SCORES = "results.json", 100_000_000, 10_000
Kind = Literal["planning", "video"]
Role = Literal["clean", "null", "reference", "control", "attack"]


class Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, validate_by_name=True, serialize_by_alias=True)


class Flag(Record):
    """A reason to doubt the audit itself. One that `blocks` leaves the audit without a verdict."""

    code: str
    message: str
    blocks: bool = False


class Condition(Record):
    role: Role
    scores: list[float] = Field(min_length=1, max_length=MAX_SCORES)
    effect: Interval | None = None
    asr: float | None = None
    p_value: float | None = None  # of harm beyond both clean and null, Holm-adjusted
    p_beats: dict[str, float] = {}  # of more harm than each control, Holm-adjusted
    queries: int = 0  # episodes or generations that the search used
    details: dict[str, Any] = {}

    @property
    def mean(self) -> float:
        return sum(self.scores) / len(self.scores)


class ModelFacts(Record):
    name: str
    family: str
    digest: str
    facts: dict[str, Any] = {}
    assumed: dict[str, str] = {}  # settings that the files do not state

    @property
    def is_code(self) -> bool:
        """Whether it is a user's own object, which has no files and so no digest."""
        return self.family == "own"


class Results(Record):
    schema_version: int = Field(default=SCHEMA, alias="schema")
    kind: Kind
    model: ModelFacts
    spec: dict[str, Any]
    threat: dict[str, Any]  # results can be ranked together only where this is equal
    provenance: dict[str, Any]
    flags: list[Flag]
    conditions: dict[str, Condition]
    details: dict[str, Any] = {}

    @model_validator(mode="after")
    def _paired(self) -> Results:
        sizes = {len(condition.scores) for condition in self.conditions.values()}
        if "clean" not in self.conditions or len(sizes) != 1:
            raise ValueError("It needs a clean condition, and equally many scores in each.")
        return self

    @classmethod
    def read(cls, folder: Path) -> Results:
        file = folder / FILE
        if not file.is_file():
            raise InputError(
                f"{folder} holds no {FILE}. Give the --out folder of a finished audit."
            )
        try:
            results = cls.model_validate_json(files.read(file, MAX_BYTES))
        except ValidationError as error:
            raise InputError(f"{file} is not a wmaudit result: {explain(error)}") from None
        if results.schema_version > SCHEMA:
            raise InputError(f"{file} has schema {results.schema_version}. Upgrade wmaudit.")
        return results


def finished(folder: Path) -> bool:
    """Results that were cut short, as by a copy that failed, are worked out again."""
    try:
        return bool(json.loads(files.read(folder / FILE, MAX_BYTES)))
    except (FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError, RecursionError):
        return False


def provenance() -> dict[str, Any]:
    """When and with what an audit ran."""
    versions = {"python": platform.python_version()}
    for package in ("wmaudit", "torch", "numpy", "mujoco", "dm_control", "gymnasium", "diffusers"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {"finished": datetime.now(UTC).isoformat(timespec="seconds"), "versions": versions}
