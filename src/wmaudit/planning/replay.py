"""Deciding and fitting as CUDA graphs, for the agents that are known never to wait for a device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

from wmaudit.core.graphs import Graphs
from wmaudit.core.runtime import Runtime
from wmaudit.planning.agent import Agent, Wrapper

T = TypeVar("T")


class Replayed(Wrapper):
    """A wrapper around this one may do anything on the host, and so is not replayed."""

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        self.graphs = Graphs(agent.info.device)


def replayed(agent: Agent, runtime: Runtime) -> Agent:
    return cast(Agent, Replayed(agent)) if runtime.graphs else agent


def run(function: Callable[..., T], agent: Agent, *arguments: Any) -> T:
    """`function(agent, *arguments)`."""
    if isinstance(agent, Replayed):
        return agent.graphs(function, agent._agent, *arguments)
    return function(agent, *arguments)
