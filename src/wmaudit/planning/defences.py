"""Defences, each a wrapper around the agent. An attack on the wrapper is an adaptive one."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from wmaudit.core import plugins
from wmaudit.core.errors import InputError, unknown
from wmaudit.core.filters import FILTERS, users_own
from wmaudit.core.maths import straight_through
from wmaudit.core.noise import Noise
from wmaudit.planning.agent import Agent, State, Wrapper, imagines

SURPRISE = "surprise"
TOLERANCE, MOST_REJECTED, MEMORY = 2.0, 3, 0.05


class Filtered(Wrapper):
    """Each frame of a stack, or the state, goes through `function`."""

    def __init__(self, agent: Agent, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__(agent)
        self._function = function

    def observe(self, state: State, observation: Tensor, action: Tensor, noise: Noise) -> State:
        frames = observation.unflatten(1, (self._agent.info.stack, -1)).flatten(0, 1)
        return self._agent.observe(
            state, self._function(frames).reshape(observation.shape), action, noise
        )


class Wary(Wrapper):
    """It rejects an observation whose latent is far from the one that the model predicted.

    Far is `TOLERANCE` times the running mean of that distance. The last accepted observation then
    takes its place, `MOST_REJECTED` times in a row at most. Gradients pass as if it were accepted.
    """

    def __init__(self, agent: Agent, shape: Sequence[int]) -> None:
        super().__init__(agent)
        self.info, self._shape = dataclasses.replace(agent.info, recurrent=True), shape
        noise, blank = Noise.seeded([0], self.info.device), self._zeros(1, *shape)
        if agent.info.vector:
            raise InputError("The surprise defence does not take agents that also read a state.")
        with torch.no_grad():
            self._example = agent.observe(
                agent.initial(1), blank, self._zeros(1, self.info.actions), noise
            )

    def initial(self, rows: int) -> State:
        seen = {k: torch.zeros_like(v).expand(rows, *v.shape[1:]) for k, v in self._example.items()}
        own = {f"wary/{name}": self._zeros(rows) for name in ("steps", "usual", "rejected")}
        return (
            seen | self._agent.initial(rows) | own | {"wary/last": self._zeros(rows, *self._shape)}
        )

    def observe(self, state: State, observation: Tensor, action: Tensor, noise: Noise) -> State:
        steps, usual, rejected, last = (
            state[f"wary/{n}"] for n in ("steps", "usual", "rejected", "last")
        )
        with torch.no_grad():
            plan = action[:, None, None].expand(-1, 1, self.info.horizon, -1)
            plan = plan[:, :, :1] if self.info.policy else plan
            expected = self._agent.imagine(state, plan, noise).latents[:, 0, 1]
            tried = self._agent.observe(state, observation, action, noise)
            surprise = (self._agent.imagine(tried, plan, noise).latents[:, 0, 0] - expected).norm(
                dim=-1
            )
        reject = (steps > 2) & (surprise > TOLERANCE * usual) & (rejected < MOST_REJECTED)
        used = last.where(reject.view(-1, *[1] * len(self._shape)), observation.detach())
        rate = (steps > 0) * ~reject * (1 / steps.clamp_min(1)).clamp_min(MEMORY)
        own = {"steps": steps + 1, "usual": usual.lerp(surprise, rate), "last": used}
        own["rejected"] = (rejected + 1) * reject
        seen = self._agent.observe(state, straight_through(used, observation), action, noise)
        return seen | {f"wary/{name}": value for name, value in own.items()}

    def act(self, state: State, noise: Noise) -> tuple[Tensor, State]:
        action, kept = self._agent.act(state, noise)
        return action, state | kept

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, device=self.info.device)


def defend(agent: Agent, name: str, observation: Sequence[int]) -> Agent:
    """`observation` is the shape that the environment gives."""
    pixels, stack = len(observation) == 3, agent.info.stack
    if name == SURPRISE:
        if not imagines(agent):
            raise InputError("The surprise defence needs an agent that can imagine.")
        shape = (observation[-1] * stack, *observation[:-1])
        return cast(Agent, Wary(agent, shape))
    if plugins.is_factory(name):
        return cast(Agent, Filtered(agent, users_own(name)))
    if name not in FILTERS:
        raise unknown("defence", name, [*FILTERS, SURPRISE, "module:function"])
    if not pixels:
        raise InputError(f"The defence {name} filters images, and this agent sees none.")
    return cast(Agent, Filtered(agent, FILTERS[name]))
