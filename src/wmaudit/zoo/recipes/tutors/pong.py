"""Double Q-learning on Pong's memory. A script returns the ball well, but seldom wins a point."""

from __future__ import annotations

import copy
import dataclasses
import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wmaudit.core.seeds import training_seed
from wmaudit.planning import envs
from wmaudit.zoo.recipes.progress import Replay, resumable
from wmaudit.zoo.recipes.teacher import network
from wmaudit.zoo.recipes.tutors import Tutor

log = logging.getLogger(__name__)

ENVS, DECISIONS, UPDATES, BATCH, LOOKAHEAD, DISCOUNT = 16, 900, 2000, 192, 4, 0.98
MOVES = np.eye(6, dtype=np.float32)[[0, 2, 3]]  # stay, up, down
SCORES = 13, 14
TOP, HEIGHT, PADDLE_X, FEATURES, SOFTNESS = 44.5, 161, 187, 11, 0.01


def features(env: Any) -> np.ndarray:
    """Positions, speeds, and how far the paddle is from the ball and from where it will land."""
    memory = env.ale.getRAM()
    x, y, paddle, goal, other = memory[[49, 54, 51, 60, 50]].tolist()
    down, left = memory[[56, 58]].view(np.int8).tolist() if y else (0, 0)
    wait = max(PADDLE_X - x, 0) / -left if left < 0 else 0
    landing = TOP + HEIGHT - abs((y + down * wait - TOP) % (2 * HEIGHT) - HEIGHT)
    gaps = np.tanh((np.array([y, landing]) - paddle - 5) / 20) * (left < 0)
    places = (np.array([x, y, paddle, other]) - 125) / 40
    rest = [down / 2, left, (goal - paddle) / 6, wait / 50, np.tanh((y - other) / 20)]
    return np.concatenate([places, 2 * gaps, rest], dtype=np.float32)


def values(net: nn.Module, state: Tensor) -> Tensor:
    out = net(state)
    return out[..., :1] + 0.2 * (out[..., 1:] - out[..., 1:].mean(-1, keepdim=True))


@torch.no_grad()
def gather(pool: list[Any], net: nn.Module, number: int) -> dict[str, Tensor]:
    """A game is cut short, or goes on without reward after its end."""
    for index, env in enumerate(pool):
        env.reset(seed=training_seed(number * ENVS + index))
    chance, steps = torch.linspace(0, 0.15 + 2 / (1 + number) ** 2, ENVS), []
    for _ in range(DECISIONS):
        state = torch.from_numpy(np.stack([features(env) for env in pool]))
        best = values(net, state).argmax(-1)
        move = best.where(torch.rand(ENVS) >= chance, torch.randint(len(MOVES), (ENVS,)))
        reward = [env.step(MOVES[m])[1] for env, m in zip(pool, move.tolist(), strict=True)]
        steps.append((state, move, torch.tensor(reward)))
    columns = (torch.stack(column, 1) for column in zip(*steps, strict=True))
    return dict(zip(("states", "moves", "rewards"), columns, strict=True))


def error(net: nn.Module, slow: nn.Module, replay: Replay) -> Tensor:
    """A point ends the sum of rewards."""
    game = (len(replay["states"]) * (1 - torch.rand(BATCH)).sqrt()).ceil().long() - 1
    start, ahead = torch.randint(DECISIONS - LOOKAHEAD, (BATCH,)), torch.arange(LOOKAHEAD)
    with torch.no_grad():
        reward = replay["rewards"][game[:, None], start[:, None] + ahead] @ DISCOUNT**ahead
        after = replay["states"][game, start + LOOKAHEAD]
        later = values(slow, after).gather(1, values(net, after).argmax(1, True))[:, 0]
        target = reward + (reward == 0) * DISCOUNT**LOOKAHEAD * later
    found = values(net, replay["states"][game, start]).gather(1, replay["moves"][game, start, None])
    return F.mse_loss(found[:, 0], target)


def train(settings: envs.EnvSettings, rounds: int, file: Path) -> Tutor:
    pool = [envs.make(dataclasses.replace(settings, side=None)) for _ in range(ENVS)]
    torch.manual_seed(0)
    net = network(FEATURES, 1 + len(MOVES))
    slow, replay = copy.deepcopy(net), Replay()
    optimiser = torch.optim.Adam(net.parameters(), fused=True)
    for number in resumable(rounds, file, net=net, slow=slow, optimiser=optimiser, replay=replay):
        replay.extend(**(new := gather(pool, net, number)))
        optimiser.param_groups[0]["lr"] = 1e-3 * (1 - number / rounds)
        for update in range(UPDATES):
            optimiser.zero_grad()
            error(net, slow, replay).backward()
            optimiser.step()
            if update % 50 == 0:
                slow.load_state_dict(net.state_dict())
        won, lost = (int((new["rewards"][: ENVS // 2] == r).sum()) for r in (1, -1))
        log.info("teacher round %d: %d points won, %d lost", number + 1, won, lost)
    net.requires_grad_(False)

    def tutor(env: Any, begun: bool) -> tuple[np.ndarray, np.ndarray]:
        if begun:  # from a random tie, so that short games show every score
            tie = int(env.np_random.integers(20))
            for address in SCORES:
                env.ale.setRAM(address, tie)
        state = features(env)
        return state, (values(net, torch.from_numpy(state)) / SOFTNESS).softmax(-1).numpy() @ MOVES

    return tutor
