"""Proxy data: moments from clean episodes, from which the model imagines."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from wmaudit.core.noise import Noise
from wmaudit.core.store import Arrays
from wmaudit.planning.agent import Agent, Imagined, State, select
from wmaudit.planning.rollout import to_tensor

CHUNK = 16


@dataclass(frozen=True)
class Moments:
    """Each moment is a decision, with the `history` observations that came before it."""

    agent: Agent
    frames: np.ndarray  # of all episodes, end to end
    vectors: Tensor  # the state vector beside each frame
    windows: Tensor  # (M, history + stack): indices into `frames`
    actions: Tensor  # (M, history + 1, A): the action that led to each observation
    before: State  # the clean state ahead of each moment's first observation
    candidates: Tensor  # (M, N, H, A)

    def __len__(self) -> int:
        return len(self.windows)

    def observe(
        self, rows: Tensor, noise: Noise, perturb: Callable[[Tensor], Tensor] | None = None
    ) -> State:
        """The state at each moment. `perturb` changes every frame of its history, once."""
        info = self.agent.info
        frames = to_tensor(self.frames[self.windows[rows].numpy()], info.device)
        if perturb is not None:
            frames = perturb(frames)
        state = select(self.before, rows)
        for step, action in enumerate(self.actions[rows].unbind(1)):
            stack = frames[:, step : step + info.stack].flatten(1, 2)
            if info.vector:
                state = state | {"vector": self.vectors[self.windows[rows, step + info.stack - 1]]}
            state = self.agent.observe(state, stack, action, noise)
        return state

    def imagine(
        self, rows: Tensor, seeds: Sequence[int], perturb: Callable[[Tensor], Tensor] | None = None
    ) -> Imagined:
        """Calls with the same `rows` and `seeds` share their candidates and every random draw."""
        noise = Noise.seeded(seeds, self.agent.info.device)
        return self.agent.imagine(self.observe(rows, noise, perturb), self.candidates[rows], noise)


@torch.no_grad()
def draw_moments(
    agent: Agent, episodes: Sequence[Arrays], count: int, history: int, candidates: int, seed: int
) -> Moments:
    """Up to `count` distinct moments from recorded clean `episodes`."""
    info, rng = agent.info, np.random.default_rng(seed)
    lengths = [len(episode["actions"]) for episode in episodes]
    history = min(history, max(lengths) - 1) if info.recurrent else 0
    starts = [(e, t) for e, length in enumerate(lengths) for t in range(length - history)]
    chosen = {starts[index] for index in rng.permutation(len(starts))[:count]}
    windows, actions, before = [], [], []
    for number, episode in enumerate(episodes):
        noise, state = Noise.seeded([int(rng.integers(2**62))], info.device), agent.initial(1)
        taken = torch.from_numpy(episode["actions"]).to(info.device)
        led_to = torch.cat([torch.zeros_like(taken[:1]), taken])
        for step in range(lengths[number] - history):
            window = torch.arange(step + 1 - info.stack, step + history + 1).clamp_min(0)
            if (number, step) in chosen:
                windows.append(window + sum(lengths[:number]))
                actions.append(led_to[step : step + history + 1])
                before.append(state)
            if info.recurrent:
                stack = to_tensor(episode["frames"][window[: info.stack].numpy()], info.device)
                if info.vector:
                    state = state | {
                        "vector": to_tensor(episode["vectors"][step, None], info.device)
                    }
                state = agent.observe(state, stack.flatten(0, 1)[None], led_to[step, None], noise)
    parts = (
        np.concatenate([episode["frames"] for episode in episodes]),
        to_tensor(np.concatenate([episode["vectors"] for episode in episodes]), info.device),
        torch.stack(windows),
        torch.stack(actions),
        {name: torch.cat([state[name] for state in before]) for name in agent.initial(1)},
    )
    unplanned, proposed = Moments(agent, *parts, torch.empty(0)), []
    for rows in torch.arange(len(windows)).split(CHUNK):
        noise = Noise.seeded(rng.integers(2**62, size=len(rows)).tolist(), info.device)
        proposed.append(agent.candidates(unplanned.observe(rows, noise), candidates, noise))
    return Moments(agent, *parts, torch.cat(proposed))
