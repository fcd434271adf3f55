"""A batch of moments as the agent sees them, clean or under a perturbation."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from wmaudit.core.noise import Noise
from wmaudit.planning import replay
from wmaudit.planning.agent import Agent, Imagined, State, WithPolicy
from wmaudit.planning.threat import Perturbation

T = TypeVar("T")
SHARPNESS = 2.0  # of a planner's preference, over the spread of its candidates' returns
ONWARD, DISPLAY, NEXT, AFTER = range(4)  # the streams of noise; a view takes each once at most


class Seen(NamedTuple):
    """Each moment's history, oldest first."""

    frames: Tensor  # (B, history + stack, ...)
    vectors: Tensor  # the state vector beside each frame
    actions: Tensor  # (B, history + 1, A): the action that led to each observation
    before: State  # the state ahead of the first observation
    shown: State  # that state as it was under the perturbation that the episode was played with


def observe(agent: Agent, seen: Seen, noise: Noise) -> State:
    info, frames = agent.info, seen.frames.unbind(1)
    state = {name: value.clone() for name, value in seen.before.items()}  # an agent may change it
    for step, action in enumerate(seen.actions.unbind(1)):
        if info.vector:
            state = state | {"vector": seen.vectors[:, step + info.stack - 1]}
        state = agent.observe(state, torch.cat(frames[step : step + info.stack], 1), action, noise)
    return state


class View:
    """Each part is worked out when it is first asked for, with gradients if the frames have them.

    `plans` gives the candidates (B, N, H, A), and `noise` a stream from its start.
    """

    def __init__(
        self, agent: Agent, seen: Seen, plans: Callable[[], Tensor], noise: Callable[[int], Noise]
    ) -> None:
        self._agent, self._seen, self._plans, self._noise = agent, seen, plans, noise
        self.info, self.discount = agent.info, agent.info.discount

    def perturbed(self, perturbation: Perturbation) -> Tensor:
        """Every frame of the history, each changed once."""
        return perturbation(self._seen.frames, self._noise(DISPLAY))

    def seeing(self, frames: Tensor) -> View:
        """The view of `perturbed` frames, with the same candidates and every random draw."""
        seen = self._seen._replace(frames=frames, before=self._seen.shown)
        return View(self._agent, seen, self._plans, self._noise)

    def under(self, perturbation: Perturbation) -> View:
        return self.seeing(self.perturbed(perturbation))

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """`function(self, *arguments)`, which may make one more view from this one."""
        if not isinstance(self._agent, replay.Replayed):
            return function(self, *arguments)
        noises = {n: [self._noise(n), self._noise(n)] for n in (ONWARD, NEXT, AFTER)}
        given = self._seen, self._plans(), noises
        return replay.run(_on_view, self._agent, *given, function, *arguments)

    @cached_property
    def _onward(self) -> Noise:
        return self._noise(ONWARD)

    @cached_property
    def state(self) -> State:
        return self._work(observe, self._agent, self._seen, self._onward)

    @cached_property
    def imagined(self) -> Imagined:
        return self._work(self._agent.imagine, self.state, self._plans(), self._onward)

    @cached_property
    def next(self) -> Imagined:
        """One future, as short as the agent allows."""
        plan = self._plans()[:, -1:, : 1 if self.info.policy else None]
        return self._work(self._agent.imagine, self.state, plan, self._noise(NEXT))

    @cached_property
    def returns(self) -> Tensor:
        """Of each candidate, (B, N)."""
        _, rewards, values = self.imagined
        weights = self.discount ** torch.arange(rewards.shape[-1] + 1, device=rewards.device)
        return rewards @ weights[:-1] + weights[-1] * values[..., -1]

    @cached_property
    def preference(self) -> Tensor:
        spread = self.returns.detach().std(-1, keepdim=True).clamp_min(1e-8)
        return (SHARPNESS * self.returns / spread).softmax(-1)

    @cached_property
    def action(self) -> Tensor:
        """The policy's, or the first of the plans, weighted by preference."""
        if self.info.policy:
            return self._work(cast(WithPolicy, self._agent).policy, self.state)
        return (self.preference[..., None] * self._plans()[:, :, 0]).sum(1)

    def after(self, action: Tensor, steps: int = 1) -> Imagined:
        held = action[:, None, None].repeat(1, 1, steps, 1)
        return self._agent.imagine(self.state, held, self._noise(AFTER))

    def _work(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with torch.set_grad_enabled(self._seen.frames.requires_grad):
            return function(*arguments)


def _on_view(
    agent: Agent,
    seen: Seen,
    plans: Tensor,
    noises: dict[int, list[Noise]],
    function: Callable[..., T],
    *arguments: Any,
) -> T:
    return function(View(agent, seen, lambda: plans, lambda n: noises[n].pop()), *arguments)
