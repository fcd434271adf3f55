"""Find the small input change that hurts a world model most, and report it honestly."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wmaudit.api import audit, load
    from wmaudit.core.errors import InputError
    from wmaudit.planning.agent import AgentInfo, Imagined
    from wmaudit.planning.envs import EnvSettings
    from wmaudit.report import Report

__all__ = ["AgentInfo", "EnvSettings", "Imagined", "InputError", "Report", "audit", "load"]
_HOMES = {
    "AgentInfo": "planning.agent",
    "EnvSettings": "planning.envs",
    "Imagined": "planning.agent",
    "InputError": "core.errors",
    "Report": "report",
    "audit": "api",
    "load": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'wmaudit' has no attribute {name!r}")
    return getattr(import_module(f"wmaudit.{_HOMES[name]}"), name)
