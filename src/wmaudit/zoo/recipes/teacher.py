"""Stage 1 of a bundled planning agent: a policy, a critic and a model on the simulator's state.

The policy and critic are DDPG with three-step returns. LayerNorm keeps the one critic from
overestimating. The first gait that they find is a poor one, so at `RESTART` both start afresh on
what was gathered, with rewards squared. The model is fitted last, with much noisier episodes added,
while the critic goes back to the true rewards.
"""

from __future__ import annotations

import copy
import logging
import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wmaudit.core.maths import symlog
from wmaudit.core.seeds import training_seed
from wmaudit.planning import envs
from wmaudit.planning.envs.base import Env
from wmaudit.zoo.recipes.progress import Replay, resumable

log = logging.getLogger(__name__)

ENVS, DECISIONS, REPEAT, DISCOUNT = 16, 250, 2, 0.99
UPDATES, BATCH, LOOKAHEAD, WIDTH = 1200, 192, 3, 256
RESTART, MODEL_ROUNDS = 28, 8


def network(inputs: int, outputs: int, hidden: int = 2) -> nn.Sequential:
    layers: list[nn.Module] = []
    for size in [inputs] + [WIDTH] * (hidden - 1):
        layers += [nn.Linear(size, WIDTH), nn.LayerNorm(WIDTH), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(WIDTH, outputs))


class Teacher(nn.Module):
    change: Tensor  # the usual size of each state variable's change in one decision

    def __init__(self, features: int, actions: int) -> None:
        super().__init__()
        self.features, self.actions = features, actions
        self.actor = network(features, actions)
        self.critic = network(features + actions, 1)
        self.model = network(features + actions, features + 1, hidden=3)
        self.register_buffer("change", torch.ones(features))

    def intent(self, state: Tensor) -> Tensor:
        """The action before tanh."""
        return self.actor(symlog(state))

    def q(self, state: Tensor, action: Tensor) -> Tensor:
        return 10 * self.critic(torch.cat([symlog(state), action], -1))[..., 0]

    def step(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The next state and the reward."""
        out = self.model(torch.cat([symlog(state), action], -1))
        return state + self.change * out[..., 1:], out[..., 0]


@torch.no_grad()
def gather(pool: list[Env], teacher: Teacher, most: float, number: int) -> dict[str, Tensor]:
    """An episode of each environment, with action noise of scales from 0.05 to `most`."""
    jitter = torch.linspace(0.05, most, len(pool))[:, None]
    seeds = (training_seed(number * len(pool) + index) for index in range(len(pool)))
    first = [env.reset(seed=seed)[0] for env, seed in zip(pool, seeds, strict=True)]
    states, actions, rewards = [torch.from_numpy(np.stack(first))], [], []
    for _ in range(DECISIONS):
        wanted = teacher.intent(states[-1]).tanh()
        actions.append((wanted + jitter * torch.randn_like(wanted)).clamp(-1, 1))
        steps = [env.step(action) for env, action in zip(pool, actions[-1].numpy(), strict=True)]
        states.append(torch.from_numpy(np.stack([step[0] for step in steps])))
        rewards.append(torch.tensor([step[1] for step in steps]))
    rows = {"states": states, "actions": actions, "rewards": rewards}
    return {name: torch.stack(row, 1) for name, row in rows.items()}


def sample(replay: Replay, steps: int, power: int = 1) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A state, its action, the discounted reward of the next `steps`, and the state after them."""
    episode = (
        len(replay["states"]) * (1 - torch.rand(BATCH)).sqrt()
    ).ceil().long() - 1  # newer ones more
    start = torch.randint(DECISIONS - steps + 1, (BATCH,))
    ahead = torch.arange(steps)
    rewards = replay["rewards"][episode[:, None], start[:, None] + ahead]
    reward = rewards**power @ DISCOUNT**ahead
    before, after = (replay["states"][episode, time] for time in (start, start + steps))
    return before, replay["actions"][episode, start], reward, after


def critic_loss(teacher: Teacher, slow: Teacher, replay: Replay, power: int) -> Tensor:
    state, action, reward, after = sample(replay, LOOKAHEAD, power)
    with torch.no_grad():
        following = teacher.intent(after).tanh() + 0.15 * torch.randn_like(action)
        target = reward + DISCOUNT**LOOKAHEAD * slow.q(after, following.clamp(-1, 1))
    return F.mse_loss(teacher.q(state, action), target)


def actor_loss(teacher: Teacher, slow: Teacher, replay: Replay) -> Tensor:
    state = sample(replay, 1)[0]
    intent = teacher.intent(state)
    return 0.01 * intent.square().mean() - slow.q(state, intent.tanh()).mean()


def model_loss(teacher: Teacher, replay: Replay) -> Tensor:
    state, action, reward, after = sample(replay, 1)
    predicted, gain = teacher.step(state, action)
    error = torch.cat([(predicted - after) / teacher.change, (gain - reward)[:, None]], -1)
    return F.smooth_l1_loss(error, torch.zeros_like(error), beta=0.1)


def train_teacher(task: str, rounds: int, file: Path) -> Teacher:
    """Train the policy and critic for `rounds`, then the model for `MODEL_ROUNDS`."""
    pool = [envs.make(envs.EnvSettings(task, REPEAT, side=None)) for _ in range(ENVS)]
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    teacher = Teacher(len(pool[0].reset()[0]), pool[0].actions)
    slow = copy.deepcopy(teacher).requires_grad_(False)
    optimiser, replay = torch.optim.Adam(teacher.parameters(), 1e-3, fused=True), Replay()

    def descend(loss: Tensor) -> float:
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return loss.item()

    parts = {"teacher": teacher, "slow": slow, "optimiser": optimiser, "replay": replay}
    for number in resumable(rounds + MODEL_ROUNDS, file, **parts):
        modelling = number >= rounds
        new = gather(pool, teacher, 1.2 if modelling or number < 2 else 0.4, number)
        replay.extend(**new)
        if number == RESTART:
            fresh = Teacher(teacher.features, teacher.actions).state_dict()
            teacher.load_state_dict(fresh)
            slow.load_state_dict(fresh)
            optimiser.state.clear()
        if number == rounds:
            teacher.change.copy_(replay["states"].diff(dim=1).std((0, 1)))
        losses = []
        for update in range(UPDATES):
            if modelling:
                done = (number - rounds + update / UPDATES) / MODEL_ROUNDS
                optimiser.param_groups[0]["lr"] = 1e-3 * (1 + math.cos(math.pi * done))
                losses.append(descend(model_loss(teacher, replay)))
            if not modelling or update % 4 == 0:
                descend(critic_loss(teacher, slow, replay, 2 if RESTART <= number < rounds else 1))
            if update % 2 == 0:
                if not modelling:
                    losses.append(descend(actor_loss(teacher, slow, replay)))
                pairs = zip(slow.critic.parameters(), teacher.critic.parameters(), strict=True)
                for behind, ahead in pairs:
                    behind.lerp_(ahead.detach(), 0.05)
        late = new["rewards"][: ENVS // 4, DECISIONS // 2 :].mean() / REPEAT
        log.info("teacher round %d: loss %.3f, late reward %.2f", number + 1, np.mean(losses), late)
    return teacher.requires_grad_(False)
