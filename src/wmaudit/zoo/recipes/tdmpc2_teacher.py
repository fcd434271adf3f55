"""Stage 1 of a bundled TD-MPC2 agent: online TD-MPC2 on the simulator's state.

It follows upstream's losses, with a smaller model, a higher learning rate and a smaller planner.
"""

from __future__ import annotations

import copy
import logging
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wmaudit.core.noise import Noise
from wmaudit.core.seeds import training_seed
from wmaudit.planning import envs
from wmaudit.planning.models.tdmpc2 import mppi
from wmaudit.planning.models.tdmpc2.network import Architecture, WorldModel, symlog
from wmaudit.zoo.recipes.progress import Replay, resumable

log = logging.getLogger(__name__)

ENVS, DECISIONS, REPEAT = 8, 500, 2
UPDATES_PER_STEP, BATCH, HORIZON = 4, 128, 3
PLANNER = mppi.Settings(iterations=3, candidates=48, prior_candidates=8, elites=8)


def two_hot_loss(model: WorldModel, logits: Tensor, target: Tensor) -> Tensor:
    """Cross-entropy against `target`, split between its two nearest bins in symlog space."""
    (low, high), bins = model.architecture.value_range, model.architecture.bins
    place = (symlog(target).clamp(low, high) - low) / (high - low) * (bins - 1)
    share = (1 - (place[..., None] - torch.arange(bins, device=place.device)).abs()).clamp_min(0)
    return -(share * logits.log_softmax(-1)).sum(-1)


def all_q_logits(model: WorldModel, z: Tensor, action: Tensor) -> Tensor:
    """Every Q head on (T, B, ...) inputs, as (heads, T, B, bins)."""
    heads = torch.arange(model.architecture.q_heads, device=z.device)
    flat = (x.flatten(0, 1).expand(len(heads), -1, -1) for x in (z, action))
    return model.q_logits(*flat, heads).unflatten(1, z.shape[:2])


def model_loss(
    model: WorldModel, target: WorldModel, states: Tensor, actions: Tensor, rewards: Tensor
) -> tuple[Tensor, Tensor]:
    """The loss on time-first slices, and the latents that it passed through."""
    with torch.no_grad():
        seen = model.encode(states[1:])
        following = model.sample_action(seen, torch.randn_like(actions))
        future = target.decode(all_q_logits(target, seen, following)).amin(0)
    path = [model.encode(states[0])]
    for action in actions:
        path.append(model.next(path[-1], action))
    z = torch.stack(path)
    returns = rewards + PLANNER.discount * future
    loss = (
        20 * F.mse_loss(z[1:].float(), seen.float(), reduction="none").mean(-1)
        + 0.1 * two_hot_loss(model, model.reward_logits(z[:-1], actions), rewards)
        + 0.1 * two_hot_loss(model, all_q_logits(model, z[:-1], actions), returns).mean(0)
    )
    return (loss.mean(1) * 0.5 ** torch.arange(len(loss))).mean(), z[:2].detach()


def policy_loss(model: WorldModel, critic: WorldModel, z: Tensor) -> Tensor:
    """Maximise Q in units of its spread, plus a little entropy."""
    mean, log_std = model.policy(z)
    action = (mean + log_std.exp() * torch.randn_like(mean)).tanh()
    entropy = (log_std + (1 - action**2 + 1e-6).log()).sum(-1)
    q = critic.decode(all_q_logits(critic, z, action)).mean(0)
    return -(q / (3 * q.detach().std()).clamp_min(1) + 6e-4 * entropy).mean()


def sample_slices(steps: Tensor, filled: int) -> Tensor:
    """(HORIZON + 1, BATCH, ...) from `steps` (rounds, DECISIONS + 1, ENVS, ...).

    The last round has had `filled` decisions so far.
    """
    per_round = DECISIONS - HORIZON + 1
    drawn = torch.randint((len(steps) - 1) * per_round + max(filled - HORIZON + 1, 0), (BATCH,))
    times = drawn % per_round + torch.arange(HORIZON + 1)[:, None]
    return steps[drawn // per_round, times, torch.randint(ENVS, (BATCH,))]


def train_teacher(task: str, rounds: int, file: Path) -> WorldModel:
    """Train for `rounds` of `ENVS` episodes; the first acts at random."""
    pool = [envs.make(envs.EnvSettings(task, REPEAT, side=None)) for _ in range(ENVS)]
    features, size = len(pool[0].reset()[0]), len(pool[0].action_space.sample())
    torch.manual_seed(0)
    model = WorldModel(Architecture(False, (features, 256, 128), 256, size, q_heads=2))
    for head in ("_reward.2", "_Qs.params.2"):
        torch.nn.init.zeros_(model.get_parameter(f"{head}.weight"))
    target = copy.deepcopy(model).requires_grad_(False)
    heads = [p for name, p in model.named_parameters() if not name.startswith("_encoder")]
    groups: list[dict[str, Any]] = [{"params": model._encoder.parameters(), "lr": 3e-4}]
    optimiser = torch.optim.Adam([*groups, {"params": heads}], lr=1e-3, fused=True)

    @torch.compile
    def total_loss(batch: Tensor) -> Tensor:
        states, actions, rewards = batch.split([features, size, 1], -1)
        with torch.autocast("cpu", torch.bfloat16):
            loss, z = model_loss(model, target, states, actions[:-1], rewards[:-1, :, 0])
            return loss + policy_loss(model, target, z)

    replay = Replay()
    for number in resumable(
        rounds, file, model=model, target=target, optimiser=optimiser, replay=replay
    ):
        seeds = [training_seed(number * ENVS + index) for index in range(ENVS)]
        noise, mean = Noise.seeded(seeds), torch.zeros(ENVS, HORIZON, size)
        replay.extend(steps=torch.zeros(1, DECISIONS + 1, ENVS, features + size + 1))
        states, actions, rewards = replay["steps"][-1].split([features, size, 1], -1)
        for index, env in enumerate(pool):
            states[0, index] = torch.from_numpy(env.reset(seed=seeds[index])[0])
        for step in range(DECISIONS):
            action = 2 * noise.uniform(size) - 1
            if number:
                with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
                    z = model.encode(states[step])
                    action, mean, std, _ = mppi.plan(model, PLANNER, z, mean, noise)
                action = (action + std[:, 0].clamp(0.1, 0.3) * noise.normal(size)).clamp(-1, 1)
            actions[step] = action
            for index, env in enumerate(pool):
                state, reward, *_ = env.step(action[index].numpy())
                states[step + 1, index], rewards[step, index] = (
                    torch.from_numpy(state),
                    float(reward),
                )
            for _ in range(UPDATES_PER_STEP if number or step > 100 else 0):
                optimiser.zero_grad()
                total_loss(sample_slices(replay["steps"], step + 1)).backward()
                optimiser.step()
                for slow, online in zip(
                    target._Qs.parameters(), model._Qs.parameters(), strict=True
                ):
                    slow.lerp_(online.detach(), 0.02)
        log.info("teacher %d/%d: return %.0f", number + 1, rounds, rewards.sum(0).mean())
    return model
