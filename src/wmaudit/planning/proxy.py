"""Proxy data: moments from recorded episodes, from which the model imagines."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from wmaudit.core.noise import Noise
from wmaudit.core.store import Arrays
from wmaudit.planning import replay
from wmaudit.planning.agent import Agent, State, joined, select
from wmaudit.planning.rollout import as_input, stacked
from wmaudit.planning.threat import Perturbation
from wmaudit.planning.view import Seen, View, observe

CHUNK = 16  # moments that are planned, or episodes that are replayed, at once
SCANT = 0.25  # of the clean moments; episodes that end early under attack can give fewer
FORESIGHT, QUIET = 25, 1 / 3  # decisions; the least stake of a moment, over the mean excess


@dataclass(frozen=True)
class Moments:
    """Each moment is a decision, with the observations before it. All is on the agent's device."""

    agent: Agent
    frames: Tensor  # of all episodes, end to end, as the environment gave them
    vectors: Tensor
    windows: Tensor  # (M, history + stack): indices into `frames` and `vectors`
    actions: Tensor  # these three are as in `Seen`
    before: State
    shown: State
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
            torch.cat([self.frames, other.frames]),
            torch.cat([self.vectors, other.vectors]),
            mixed(self.windows, other.windows + len(self.frames)),
            mixed(self.actions, other.actions),
            both(self.before, other.before),
            both(self.shown, other.shown),
            cache(lambda: mixed(self.candidates(), other.candidates())),
        )

    def seen(self, rows: Tensor) -> Seen:
        windows, states = self.windows[rows], (select(s, rows) for s in (self.before, self.shown))
        frames, vectors = as_input(self.frames[windows]), self.vectors[windows]
        return Seen(frames, vectors, self.actions[rows], *states)

    def view(self, rows: Tensor, seeds: Sequence[int]) -> View:
        device = self.windows.device
        rows = rows.to(device, non_blocking=True)

        def noise(stream: int) -> Noise:
            return Noise.seeded([seed + stream for seed in seeds], device)

        return View(self.agent, self.seen(rows), cache(lambda: self.candidates()[rows]), noise)


def views(moments: Moments, size: int, rng: np.random.Generator) -> Iterator[View]:
    """Clean views without end, each of new moments and with new draws."""
    while True:
        rows = torch.from_numpy(rng.integers(len(moments), size=size))
        yield moments.view(rows, rng.integers(2**62, size=size).tolist())


class Tape:
    """Episodes end to end."""

    def __init__(self, agent: Agent, episodes: Sequence[Arrays]) -> None:
        def whole(parts: list[np.ndarray]) -> Tensor:
            return torch.from_numpy(np.concatenate(parts)).to(agent.info.device)

        self.agent, self.lengths = agent, np.array([len(each["actions"]) for each in episodes])
        self.starts = self.lengths.cumsum() - self.lengths
        self.frames = whole([each["frames"] for each in episodes])
        self.vectors = whole([each["vectors"] for each in episodes]).float()
        self.led_to = whole([np.pad(each["actions"][:-1], ((1, 0), (0, 0))) for each in episodes])

    def states(
        self, chosen: np.ndarray, seeds: Sequence[int], under: Perturbation | None = None
    ) -> State:
        """The state ahead of each of `chosen`: pairs of an episode and a step, in order."""
        info, found = self.agent.info, []
        if not info.recurrent:
            return self.agent.initial(len(chosen))
        numbers = np.unique(chosen[:, 0])
        for some in np.split(numbers, range(CHUNK, len(numbers), CHUNK)):
            own = chosen[np.isin(chosen[:, 0], some)]
            found.append(self._replay(some, own, [seeds[n] for n in some], under))
        return joined(found)

    def _replay(
        self, numbers: np.ndarray, chosen: np.ndarray, seeds: list[int], under: Perturbation | None
    ) -> State:
        """In lockstep. An episode that has ended sees its last frame again, to no effect."""
        info, (episodes, steps) = self.agent.info, chosen.T
        noise, display = (Noise.seeded([seed + n for seed in seeds], info.device) for n in (0, 1))
        ahead = np.arange(steps.max())[:, None].clip(max=self.lengths[numbers] - 1)
        places = torch.from_numpy(self.starts[numbers] + ahead).to(info.device)
        order = np.argsort(steps, kind="stable")
        rows = torch.from_numpy(np.searchsorted(numbers, episodes[order])).to(info.device)
        first, *wanted = rows.split(np.bincount(steps).tolist())
        state, stack = self.agent.initial(len(numbers)), None
        found = [select(state, first)]
        for at, some in zip(places, wanted, strict=True):
            frames = as_input(self.frames[at])
            stack = stacked(stack, under(frames, display) if under else frames, info.stack)
            state = state | ({"vector": self.vectors[at]} if info.vector else {})
            state = replay.run(_observe, self.agent, state, stack, self.led_to[at], noise)
            if len(some):
                found.append(select({name: state[name] for name in found[0]}, some))
        return select(joined(found), np.argsort(order).tolist())


def _observe(agent: Agent, state: State, stack: Tensor, action: Tensor, noise: Noise) -> State:
    return agent.observe(state, stack, action, noise)


def _propose(agent: Agent, seen: Seen, count: int, noise: Noise) -> Tensor:
    return agent.candidates(observe(agent, seen, noise), count, noise)


def stakes(episodes: Sequence[Arrays], history: int) -> np.ndarray:
    """A share for each moment, by how much the agent went on to earn soon after it.

    Under attack most moments are alike and poor. The few ahead of a recovery decide the return.
    """

    def ahead(rewards: np.ndarray) -> list[float]:
        means = accumulate(rewards[::-1], lambda later, now: later + (now - later) / FORESIGHT)
        return list(means)[::-1]

    earned = np.concatenate([ahead(each["rewards"])[history:] for each in episodes])
    excess = earned - earned.min()
    weights = excess + (QUIET * excess.mean() or 1)
    return weights / weights.sum()


@torch.no_grad()
def draw_moments(
    agent: Agent,
    episodes: Sequence[Arrays],
    count: int,
    history: int,
    candidates: int,
    seed: int,
    under: Perturbation | None = None,
    focused: bool = False,
) -> Moments:
    """Up to `count` moments: distinct ones or, if `focused`, drawn by their stakes.

    `episodes` played `under` a patch hold clean frames.
    """
    info, rng, recorded = agent.info, np.random.default_rng(seed), Tape(agent, episodes)
    history = min(history, int(recorded.lengths.max()) - 1) if info.recurrent else 0
    every = [(e, t) for e, length in enumerate(recorded.lengths) for t in range(length - history)]
    if focused:
        rows = rng.choice(len(every), min(count, len(every)), p=stakes(episodes, history))
    else:
        rows = rng.permutation(len(every))[:count]
    chosen = np.array(every)[np.sort(rows)]
    draws, seeds = (
        [int(rng.integers(2**62)) for _ in episodes],
        rng.integers(2**62, size=len(chosen)),
    )
    steps = (chosen[:, 1:] + np.arange(1 - info.stack, history + 1)).clip(0)
    windows = torch.from_numpy(recorded.starts[chosen[:, :1]] + steps).to(info.device)

    @torch.no_grad()
    def propose(rows: Tensor) -> Tensor:
        noise = Noise.seeded(seeds[rows.numpy()].tolist(), info.device)
        return replay.run(_propose, agent, unplanned.seen(rows), candidates, noise)

    before = recorded.states(chosen, draws)
    unplanned = Moments(
        agent,
        recorded.frames,
        recorded.vectors,
        windows,
        recorded.led_to[windows[:, info.stack - 1 :]],
        before,
        recorded.states(chosen, draws, under) if under else before,
        Tensor,  # no candidates yet
    )
    chunks = torch.arange(len(seeds)).split(CHUNK)
    return replace(unplanned, candidates=cache(lambda: torch.cat([*map(propose, chunks)])))
