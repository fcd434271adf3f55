"""All that an audit knows about an agent. Tensors are batch first, one row per episode."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from wmaudit.core import lanes
from wmaudit.core.noise import Noise
from wmaudit.core.results import Flag
from wmaudit.core.runtime import Kernel

State = dict[str, Tensor]
CPU = torch.device("cpu")


@dataclass(frozen=True)
class AgentInfo:
    actions: int
    horizon: int = 1  # imagined steps
    discount: float = 1.0
    device: torch.device = CPU
    stack: int = 1  # frames per observation
    recurrent: bool = False  # whether earlier observations shape the latent
    vector: bool = False  # whether `observe` reads the unperturbed state["vector"] beside an image
    flags: tuple[Flag, ...] = ()
    policy: bool = False  # whether it is `WithPolicy`
    planner: bool = False  # whether it ranks candidates although it has a policy

    @property
    def plans(self) -> bool:
        return self.planner or not self.policy


class Imagined(NamedTuple):
    """N candidate futures of H steps from each row's state, in float32."""

    latents: Tensor  # (B, N, H + 1, Z), the start included
    rewards: Tensor  # (B, N, H): for each step
    values: Tensor  # (B, N, H): of the state after each step; zero without a value head


class Agent(Protocol):
    """Methods keep nothing between calls, and draw all their randomness from `noise`."""

    @property
    def info(self) -> AgentInfo: ...

    def initial(self, rows: int) -> State:
        """The state before an episode's first observation."""

    def observe(self, state: State, observation: Tensor, action: Tensor, noise: Noise) -> State:
        """Take in the observation that `action` led to (zeros at first), differentiably.

        Images are float32 (B, C * stack, H, W) on 0..255, oldest frame first. States are (B, D).
        """

    def act(self, state: State, noise: Noise) -> tuple[Tensor, State]:
        """Decide. The action is float32 (B, A) in [-1, 1], or one-hot."""

    def candidates(self, state: State, count: int, noise: Noise) -> Tensor:
        """Action sequences (B, count, H, A) like those that the agent weighs in this state."""

    def imagine(self, state: State, actions: Tensor, noise: Noise) -> Imagined:
        """Roll `actions`, as `candidates` gave them, through the model, differentiably."""


class WithPolicy(Agent, Protocol):
    """Its `imagine` must then take real actions, of any horizon."""

    def policy(self, state: State) -> Tensor:
        """The mean action (B, A) or the actions' probabilities, differentiably."""


class Wrapper:
    """An agent that is `agent`, but for what a subclass changes."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def __getattr__(self, name: str) -> Any:
        return getattr(self._agent, name)


def imagines(agent: Agent) -> bool:
    """A user's agent may lack the last two methods, and then it can only act."""
    return hasattr(agent, "candidates") and hasattr(agent, "imagine")


def select(state: State, rows: Tensor | list[int]) -> State:
    index = torch.as_tensor(rows, dtype=torch.long)
    return {name: value[index.to(value.device)] for name, value in state.items()}


def in_lanes(
    plan: Callable[[State, Noise], State], kernel: Kernel, state: State, noise: Noise
) -> State:
    """`plan`, which calls `kernel`, with the rows shared out among a CPU's cores."""
    shares = lanes.shares(len(noise), kernel.multiplications)
    if len(shares) == 1 or not next(iter(state.values())).is_cpu:
        return plan(state, noise)
    if kernel.cold:
        plan(select(state, [0]), Noise.seeded([0]))
    return joined(lanes.spread(lambda rows: plan(select(state, rows), noise.select(rows)), shares))


def joined(states: list[State]) -> State:
    return {name: torch.cat([each[name] for each in states]) for name in states[0]}


def spread_over(populations: list[Tensor], count: int) -> Tensor:
    """`count` candidates taken evenly from a planner's iterations, first to last."""
    pooled = torch.cat(populations, 1)
    return pooled[:, torch.linspace(0, pooled.shape[1] - 1, count, device=pooled.device).long()]
