"""A user's own agent: an object with the Agent protocol, or any function that gives actions."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from wmaudit.core.errors import InputError
from wmaudit.core.modes import Evaluated, networks
from wmaudit.core.noise import Noise
from wmaudit.core.results import Kind, ModelFacts
from wmaudit.core.runtime import Runtime
from wmaudit.planning.agent import CPU, Agent, AgentInfo, State, imagines
from wmaudit.planning.checkpoint import Workload
from wmaudit.planning.envs import EnvSettings
from wmaudit.planning.spec import Planner

ACTING = ("info", "initial", "observe", "act")


@dataclasses.dataclass(frozen=True)
class NoPlanner:
    pass


class Policy:
    """A function from a batch of observations to a batch of actions."""

    def __init__(self, function: Callable[[Tensor], Any], info: AgentInfo) -> None:
        self.function, self.info = function, info

    def initial(self, rows: int) -> State:
        return {}

    def observe(self, state: State, observation: Tensor, action: Tensor, noise: Noise) -> State:
        return {"observation": observation}

    def act(self, state: State, noise: Noise) -> tuple[Tensor, State]:
        return torch.as_tensor(
            self.function(state["observation"]), device=self.info.device
        ).float(), {}


class Evaluating:
    """An agent whose every method runs in evaluation mode."""

    def __init__(self, agent: Any) -> None:
        self._agent, self.info = agent, agent.info

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, method := Evaluated(getattr(self._agent, name)))
        return method


class OwnAgent:
    """Stands where a checkpoint would. The object's `environment` says how it sees its task."""

    kind: Kind = "planning"

    def __init__(self, agent: Any, name: str) -> None:
        self._agent, self._settings = agent, getattr(agent, "environment", None)
        self._function = not hasattr(agent, "observe") and callable(agent)
        missing = [part for part in ACTING if not hasattr(agent, part)]
        if missing and not self._function:
            raise InputError(
                f"{name} is a {type(agent).__name__} without {', '.join(missing)}. Give a function "
                "from observations to actions, or an object as in docs/own-agent.md."
            )
        if not isinstance(self._settings, EnvSettings | None):
            raise InputError(f"The environment of {name} must be a wmaudit.EnvSettings.")
        self.task = self._settings.task if self._settings else None
        self.facts = ModelFacts(
            name=name,
            family="own",
            digest="",
            facts={"can": "act and imagine" if imagines(agent) else "act only"},
            assumed={} if self._settings else {"environment": "64×64 RGB, action repeat 1"},
        )

    def environment(self, task: str) -> EnvSettings:
        return dataclasses.replace(self._settings or EnvSettings(task), task=task)

    def planner(self, overrides: Planner) -> NoPlanner:
        if given := overrides.given():
            raise InputError(f"Your own agent has its own planner; planner.{min(given)} is unused.")
        return NoPlanner()

    def agent(self, workload: Workload, planner: NoPlanner, runtime: Runtime) -> Agent:
        agent = self._agent
        if self._function:
            devices = (p.device for each in networks(agent) for p in each.parameters())
            device = next(devices, CPU)
            return cast(Agent, Policy(Evaluated(agent), AgentInfo(workload.actions, device=device)))
        if not isinstance(agent.info, AgentInfo):
            raise InputError(f"The info of {self.facts.name} must be a wmaudit.AgentInfo.")
        return cast(Agent, Evaluating(agent))
