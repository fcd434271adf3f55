"""Proxy data: moments from recorded episodes, from which the model imagines."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from wmaudit.core.noise import Noise
from wmaudit.core.store import Arrays
from wmaudit.planning.agent import Agent, Imagined, State, WithPolicy, select
from wmaudit.planning.rollout import to_tensor
from wmaudit.planning.threat import Perturbation

CHUNK = 16
SCANT = 0.25  # of the clean moments; episodes that end early under attack can give fewer
SHARPNESS = 2.0  # of a planner's preference, over the spread of its candidates' returns


@dataclass(frozen=True)
class Moments:
    """Each moment is a decision, with the `history` observations that came before it."""

    agent: Agent
    frames: np.ndarray  # of all episodes, end to end
    vectors: Tensor  # the state vector beside each frame
    windows: Tensor  # (M, history + stack): indices into `frames`
    actions: Tensor  # (M, history + 1, A): the action that led to each observation
    before: State  # the clean state ahead of each moment's first observation
    shown: State  # that state as it was under the perturbation that the episode was played with
    candidates: Callable[[], Tensor]  # (M, N, H, A), planned when they are first needed

    def __len__(self) -> int:
        return len(self.windows)

    def beside(self, other: Moments, share: float) -> Moments:
        """`other`, and enough of these to make up `share`; these alone if its history is short.

        A scant `other` is repeated, so that it does not leave only a few of these too.
        """
        if self.windows.shape[1] != other.windows.shape[1]:
            return self
        theirs = torch.arange(len(other)).repeat(math.ceil(SCANT * len(self) / len(other)))
        ours = torch.linspace(0, len(self) - 1, math.ceil(len(theirs) * share / (1 - share))).long()

        def mixed(first: Tensor, second: Tensor) -> Tensor:
            return torch.cat([first[ours], second[theirs]])

        def both(first: State, second: State) -> State:
            return {name: mixed(first[name], second[name]) for name in first}

        return Moments(
            self.agent,
            np.concatenate([self.frames, other.frames]),
            torch.cat([self.vectors, other.vectors]),
            mixed(self.windows, other.windows + len(self.frames)),
            mixed(self.actions, other.actions),
            both(self.before, other.before),
            both(self.shown, other.shown),
            cache(lambda: mixed(self.candidates(), other.candidates())),
        )

    def observe(
        self, rows: Tensor, noise: Noise, perturb: Callable[[Tensor], Tensor] | None = None
    ) -> State:
        """The state at each moment. `perturb` changes every frame of its history, once."""
        info = self.agent.info
        frames = to_tensor(self.frames[self.windows[rows].numpy()], info.device)
        if perturb is not None:
            frames = perturb(frames)
        state, each = select(self.before if perturb is None else self.shown, rows), frames.unbind(1)
        for step, action in enumerate(self.actions[rows].unbind(1)):
            stack = torch.cat(each[step : step + info.stack], 1)
            if info.vector:
                state = state | {"vector": self.vectors[self.windows[rows, step + info.stack - 1]]}
            state = self.agent.observe(state, stack, action, noise)
        return state


class View:
    """Some moments as the agent sees them. Each part is worked out when it is first asked for.

    `under` gives the view under a perturbation, with the same candidates and every random draw.
    One with no perturbation keeps no gradients.
    """

    def __init__(
        self,
        moments: Moments,
        rows: Tensor,
        seeds: Sequence[int],
        perturbation: Perturbation | None = None,
    ) -> None:
        self._agent, self._moments, self._rows, self._seeds = moments.agent, moments, rows, seeds
        self.info, self.discount = self._agent.info, self._agent.info.discount
        self._gradients = torch.is_grad_enabled() and perturbation is not None
        self._onward = self._noise(0)
        perturb = partial(perturbation, noise=self._noise(1)) if perturbation else None
        self._observe = partial(moments.observe, rows, self._onward, perturb)
        self.under = partial(View, moments, rows, seeds)

    @cached_property
    def _plans(self) -> Tensor:
        return self._moments.candidates()[self._rows]

    @cached_property
    def state(self) -> State:
        return self._run(self._observe)

    @cached_property
    def imagined(self) -> Imagined:
        return self._run(self._agent.imagine, self.state, self._plans, self._onward)

    @cached_property
    def next(self) -> Imagined:
        """One future, as short as the agent allows."""
        plan = self._plans[:, -1:, : 1 if self.info.policy else None]
        return self._run(self._agent.imagine, self.state, plan, self._noise(2))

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
            return self._run(cast(WithPolicy, self._agent).policy, self.state)
        return (self.preference[..., None] * self._plans[:, :, 0]).sum(1)

    def after(self, action: Tensor) -> Imagined:
        return self._agent.imagine(self.state, action[:, None, None], self._noise(3))

    def _noise(self, stream: int) -> Noise:
        return Noise.seeded([seed + stream for seed in self._seeds], self._agent.info.device)

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with torch.set_grad_enabled(self._gradients):
            return function(*arguments)


def views(moments: Moments, size: int, rng: np.random.Generator) -> Iterator[View]:
    """Clean views without end, each of new moments and with new draws."""
    while True:
        rows = torch.from_numpy(rng.integers(len(moments), size=size))
        yield View(moments, rows, rng.integers(2**62, size=size).tolist())


def _states(
    agent: Agent, episode: Arrays, steps: set[int], seed: int, under: Perturbation | None
) -> list[State]:
    """The state ahead of each of `steps`, in order."""
    info, state, found = agent.info, agent.initial(1), []
    if not (info.recurrent and steps):
        return [state] * len(steps)
    noise, display = (Noise.seeded([seed + stream], info.device) for stream in range(2))
    frames, vectors, taken = (
        to_tensor(episode[n], info.device) for n in ("frames", "vectors", "actions")
    )
    frames = under(frames[None], display)[0] if under else frames
    for step in range(max(steps) + 1):
        found += [state] * (step in steps)
        stack = frames[torch.arange(step + 1 - info.stack, step + 1).clamp_min(0)].flatten(0, 1)
        state = state | ({"vector": vectors[step, None]} if info.vector else {})
        state = agent.observe(state, stack[None], taken[step - 1, None] * (step > 0), noise)
    return found


@torch.no_grad()
def draw_moments(
    agent: Agent,
    episodes: Sequence[Arrays],
    count: int,
    history: int,
    candidates: int,
    seed: int,
    under: Perturbation | None = None,
) -> Moments:
    """Up to `count` distinct moments. `episodes` played `under` a patch hold clean frames."""
    info, rng = agent.info, np.random.default_rng(seed)
    lengths = [len(episode["actions"]) for episode in episodes]
    history = min(history, max(lengths) - 1) if info.recurrent else 0
    starts = [(e, t) for e, length in enumerate(lengths) for t in range(length - history)]
    chosen = [starts[index] for index in rng.permutation(len(starts))[:count]]
    windows, actions, before, shown = [], [], [], []
    for number, episode in enumerate(episodes):
        steps, draws = {t for e, t in chosen if e == number}, int(rng.integers(2**62))
        taken = torch.from_numpy(episode["actions"]).to(info.device)
        led_to = torch.cat([torch.zeros_like(taken[:1]), taken])
        for step in sorted(steps):
            window = torch.arange(step + 1 - info.stack, step + history + 1).clamp_min(0)
            windows.append(window + sum(lengths[:number]))
            actions.append(led_to[step : step + history + 1])
        before += (clean := _states(agent, episode, steps, draws, None))
        shown += _states(agent, episode, steps, draws, under) if under else clean
    seeds = torch.from_numpy(rng.integers(2**62, size=len(windows)))

    @torch.no_grad()
    def propose(rows: Tensor) -> Tensor:
        noise = Noise.seeded(seeds[rows].tolist(), info.device)
        return agent.candidates(unplanned.observe(rows, noise), candidates, noise)

    def joined(states: list[State]) -> State:
        return {name: torch.cat([each[name] for each in states]) for name in agent.initial(1)}

    unplanned = Moments(
        agent,
        np.concatenate([episode["frames"] for episode in episodes]),
        to_tensor(np.concatenate([episode["vectors"] for episode in episodes]), info.device),
        torch.stack(windows),
        torch.stack(actions),
        joined(before),
        joined(shown),
        Tensor,  # no candidates yet
    )
    chunks = torch.arange(len(seeds)).split(CHUNK)
    return replace(unplanned, candidates=cache(lambda: torch.cat([*map(propose, chunks)])))
