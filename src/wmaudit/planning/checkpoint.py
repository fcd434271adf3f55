"""What a family's loader returns, and the helpers that loaders share."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, Protocol

from pydantic import ValidationError

from wmaudit.core.errors import InputError
from wmaudit.core.results import Kind, ModelFacts
from wmaudit.core.runtime import Runtime
from wmaudit.core.spec import explain
from wmaudit.planning.agent import Agent
from wmaudit.planning.envs import EnvSettings
from wmaudit.planning.spec import Planner


class Workload(NamedTuple):
    """What the agent is about to face."""

    task: str
    state: int  # values in the state vector
    actions: int
    discrete: bool
    decisions: int  # per condition


class Checkpoint(Protocol):
    kind: Kind

    @property
    def facts(self) -> ModelFacts: ...

    @property
    def task(self) -> str | None:
        """The task that the files name."""

    def environment(self, task: str) -> EnvSettings:
        """How the model saw `task` in training."""

    def planner(self, overrides: Planner) -> Any:
        """The planner's settings, as a dataclass."""

    def agent(self, workload: Workload, planner: Any, runtime: Runtime) -> Agent:
        """A runnable agent, or an InputError if the model does not fit the task."""


def override(settings: Any, overrides: Planner, family: str) -> Any:
    """A planner's `settings` with the user's changes. Parts of the population keep their share."""
    changes, own = overrides.given(), dataclasses.asdict(settings)
    try:  # a file's values have the bounds that a user's have
        Planner(
            **{
                k: v
                for k, v in (own | changes).items()
                if k in Planner.model_fields and k != "elites"
            }
        )
    except ValidationError as error:
        raise InputError(f"In the checkpoint's planner settings, {explain(error)}") from None
    if foreign := changes.keys() - own.keys():
        raise InputError(f"{family} has no planner.{min(foreign)}. It has: {', '.join(own)}.")
    candidates = changes.get("candidates", own.get("candidates"))
    for part, least in (("elites", 2), ("prior_candidates", 1)):
        if part in own:
            scaled = round(own[part] * candidates / settings.candidates)
            if changes.setdefault(part, max(scaled, min(least, own[part]))) > candidates:
                raise InputError(f"planner.{part} is {changes[part]}, of {candidates} candidates.")
    return dataclasses.replace(settings, **changes)


def check_fit(workload: Workload, actions: int, discrete: bool = False, state: int = 0) -> None:
    """`state` is 0 for a model that reads no state vector."""
    kinds = "continuous", "discrete"
    for what, found, expected in (
        (
            "actions",
            f"{workload.actions} {kinds[workload.discrete]}",
            f"{actions} {kinds[discrete]}",
        ),
        ("state values", workload.state if state else 0, state),
    ):
        if found != expected:
            raise InputError(
                f"{workload.task} has {found} {what} and the model has {expected}. "
                "Pass the task that it was trained on with --task."
            )
