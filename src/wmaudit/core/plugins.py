"""The user's own code, named on the command line. No name from a file ever comes here."""

from __future__ import annotations

import pkgutil
import re
import sys
import uuid
from importlib import metadata
from typing import Any

from wmaudit.core.errors import InputError
from wmaudit.core.results import ModelFacts

GROUP = "wmaudit.agents"


def is_factory(name: str) -> bool:
    return re.fullmatch(r"[\w.]+:[\w.]+", name) is not None


def freshness(model: ModelFacts, *names: str | None) -> dict[str, str | None]:
    """For an identity. Code can change without a trace, so work that ran any is never reused."""
    ran_code = model.is_code or any(":" in (name or "") for name in names)
    return {"run": uuid.uuid4().hex if ran_code else None}


def installed() -> dict[str, str]:
    """The agents that packages offer as entry points, each with its `module:factory`."""
    return {entry.name: entry.value for entry in metadata.entry_points(group=GROUP)}


def call(name: str) -> Any:
    """The result of `module:factory`."""
    return resolve(name)()


def resolve(name: str) -> Any:
    """The function that `module:function` names. The module may lie in the working folder."""
    if "" not in sys.path:
        sys.path.append("")
    try:
        factory = pkgutil.resolve_name(name)
    except (AttributeError, ImportError, ValueError) as error:
        raise InputError(f"{name} cannot be imported: {error}.") from None
    if not callable(factory):
        raise InputError(f"{name} is a {type(factory).__name__}, not a function to call.")
    return factory
