"""Stage 2 of a bundled TD-MPC2 agent: a pixel model learns from the state-based teacher.

Rendering is the cost of learning from pixels, so each rendered frame is used many times. Real
transitions train the dynamics and the reward. Around each, teacher and student imagine the same
actions, drawn as widely as the planner draws them, and the student learns the teacher's
rewards, values, policy and ranking. After the first round the student gathers its own episodes.
"""

from __future__ import annotations

import logging
import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from wmaudit.core.maths import symlog
from wmaudit.core.seeds import training_seed
from wmaudit.planning import envs
from wmaudit.planning.envs.base import Env
from wmaudit.planning.models.tdmpc2.network import MAX_SHIFT, MLP, Architecture, WorldModel
from wmaudit.zoo.recipes.muon import reduced_precision
from wmaudit.zoo.recipes.progress import Replay, resumable
from wmaudit.zoo.recipes.teacher import DISCOUNT, REPEAT, Teacher

log = logging.getLogger(__name__)

CHANNELS, WIDTH, BINS, STACK, HORIZON = (9, 16, 32, 64, 8), 128, 51, 3, 3
DECISIONS = 140  # short episodes hold more starts and falls
FIRST_EPISODES, EPISODES = 64, 20
PAIRS, BRANCHES, UPDATES = 32, 5, 2000


def stacked(frames: Tensor, episode: Tensor, step: Tensor) -> Tensor:
    """Observations from `frames` (episodes, steps, 3, H, W); a first frame fills its stack."""
    steps = (step[:, None] + torch.arange(1 - STACK, 1)).clamp_min(0)
    return frames[episode[:, None], steps].flatten(1, 2)


def encode(student: WorldModel, images: Tensor) -> Tensor:
    return student.encode(images, torch.randint(-MAX_SHIFT, MAX_SHIFT + 1, (len(images), 2)))


def two_hot_loss(model: WorldModel, logits: Tensor, target: Tensor) -> Tensor:
    """Cross-entropy against `target`, split between its two nearest bins in symlog space."""
    (low, high), bins = model.architecture.value_range, model.architecture.bins
    place = (symlog(target).clamp(low, high) - low) / (high - low) * (bins - 1)
    share = (1 - (place[..., None] - torch.arange(bins)).abs()).clamp_min(0)
    return -(share * logits.log_softmax(-1)).sum(-1).mean()


def all_q_logits(model: WorldModel, z: Tensor, action: Tensor) -> Tensor:
    """Every Q head on (B, N, ...) inputs, as (heads, B, N, bins)."""
    heads = torch.arange(model.architecture.q_heads)
    z_flat, action_flat = (x.flatten(0, 1).expand(len(heads), -1, -1) for x in (z, action))
    return model.q_logits(z_flat, action_flat, heads).unflatten(1, z.shape[:2])


@torch.no_grad()
def gather(env: Env, actor: Teacher | WorldModel, jitter: float, seed: int) -> dict[str, Tensor]:
    """One episode of `actor`'s policy, with Gaussian action noise of scale `jitter`."""
    frames = torch.zeros(1, DECISIONS + 1, 3, 64, 64, dtype=torch.uint8)
    frame, info = env.reset(seed=seed)
    states, actions, rewards = [], [], []
    for step in range(DECISIONS + 1):
        frames[0, step] = torch.from_numpy(frame).permute(2, 0, 1)
        states.append(torch.from_numpy(info["state"]))
        if step == DECISIONS:
            break
        if isinstance(actor, Teacher):
            intent = actor.intent(states[-1])
        else:
            seen = stacked(frames, torch.tensor([0]), torch.tensor([step]))
            intent = actor.policy(encode(actor, seen))[0][0]
        actions.append((intent.tanh() + jitter * torch.randn_like(intent)).clamp(-1, 1))
        frame, reward, _, _, info = env.step(actions[-1].numpy())
        rewards.append(torch.tensor(reward))
    rows = {"states": states, "actions": actions, "rewards": rewards}
    return {"frames": frames} | {name: torch.stack(row)[None] for name, row in rows.items()}


@torch.no_grad()
def daydream(teacher: Teacher, state: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """States, the policy's actions, the actions taken and rewards, each (steps, B, BRANCHES, ...).

    Branches stray from the policy by different amounts. The last step takes the policy's action.
    """
    state = state[:, None].expand(-1, BRANCHES, -1)
    spread, steps = 0.1 + 1.2 * torch.rand(len(state), BRANCHES, 1) ** 2, []
    for _ in range(HORIZON):
        wanted = teacher.intent(state).tanh()
        action = (wanted + spread * torch.randn_like(wanted)).clamp(-1, 1)
        following, reward = teacher.step(state, action)
        steps.append((state, wanted, action, reward))
        state = following
    wanted = teacher.intent(state).tanh()
    steps.append((state, wanted, wanted, teacher.q(state, wanted)))
    states, intended, actions, gains = map(torch.stack, zip(*steps, strict=True))
    return states, intended, actions, gains


def imitation_loss(
    student: WorldModel, probe: MLP, teacher: Teacher, z: Tensor, state: Tensor, scale: Tensor
) -> Tensor:
    """From the student's latents `z` of `state`. `probe` reads states, in units of `scale`."""
    states, wanted, actions, gains = daydream(teacher, state)
    path = [z[:, None].expand(-1, BRANCHES, -1)]
    for action in actions[:-1]:
        path.append(student.next(path[-1], action))
    latents = torch.stack(path)
    mean, log_std = student.policy(latents)
    rewards = student.reward_logits(latents[:-1], actions[:-1])
    first_q = all_q_logits(student, z[:, None], actions[0, :, :1])
    last_q = all_q_logits(student, latents[-1], actions[-1])
    copying = 4 * F.smooth_l1_loss(mean.tanh(), wanted, beta=0.3, reduction="none").mean(-1)
    reading = F.smooth_l1_loss(probe(latents), states / scale, beta=0.5, reduction="none").mean(-1)
    predicted = torch.cat([student.decode(rewards), student.decode(last_q).mean(0)[None]])
    # The planner needs the differences between candidates far more exactly than their level.
    weights = DISCOUNT ** torch.arange(HORIZON + 1)
    score, target = (x.movedim(0, -1) @ weights for x in (predicted, gains))
    score, target = (x - x.mean(1, keepdim=True) for x in (score, target))
    spread = target.std(1, keepdim=True)
    gap = (score - target) / (spread + spread.median())
    return (
        (copying + 2 * reading).mean((1, 2)) @ torch.tensor([1, 0.4, 0.3, 0.3])
        + 0.1 * (log_std + 2).square().mean()
        + 0.05 * (mean.abs() - 2).relu().mean()
        + 0.3 * two_hot_loss(student, rewards, gains[:-1])
        + 0.1 * two_hot_loss(student, first_q, teacher.q(states[0, :, :1], actions[0, :, :1]))
        + 0.3 * two_hot_loss(student, last_q, gains[-1])
        + 2 * F.smooth_l1_loss(gap, torch.zeros_like(gap), beta=0.3)
    )


def train_student(task: str, teacher: Teacher, rounds: int, file: Path) -> WorldModel:
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    student = WorldModel(Architecture(True, CHANNELS, WIDTH, teacher.actions, q_heads=2, bins=BINS))
    probe = MLP(student.architecture.latent, WIDTH, teacher.features)
    for layer in student._encoder.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    student._encoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    parameters = [*student.parameters(), *probe.parameters()]
    optimiser = torch.optim.AdamW(parameters, betas=(0.9, 0.99), weight_decay=0.05, fused=True)
    replay, env = Replay(), envs.make(envs.EnvSettings(task, REPEAT, shadows=False))

    @torch.compile
    def quick_encode(images: Tensor) -> Tensor:
        return encode(student, images).float()

    @torch.compile
    def head_loss(z: Tensor, states: Tensor, scale: Tensor, action: Tensor, gain: Tensor) -> Tensor:
        before, after = z.chunk(2)
        return (
            imitation_loss(student, probe, teacher, z, states, scale)
            + 5 * F.mse_loss(student.next(before, action), after.detach())
            + 0.1 * two_hot_loss(student, student.reward_logits(before, action), gain)
        )

    parts = {"model": student, "probe": probe, "optimiser": optimiser, "replay": replay}
    for number in resumable(rounds, file, **parts):
        actor, count, most = (student, EPISODES, 0.5) if number else (teacher, FIRST_EPISODES, 0.9)
        jitters = np.linspace(0, most, count).tolist()
        new = [
            gather(env, actor, j, training_seed(1000 * number + i)) for i, j in enumerate(jitters)
        ]
        replay.extend(**{name: torch.cat([episode[name] for episode in new]) for name in new[0]})
        late = torch.cat([episode["rewards"] for episode in new])[: count // 2, DECISIONS // 2 :]
        log.info("student round %d: late reward %.2f", number + 1, late.mean() / REPEAT)
        scale, losses = replay["states"][:FIRST_EPISODES].std((0, 1)), []
        for update in range(number * UPDATES, (number + 1) * UPDATES):
            decay = (1 + math.cos(math.pi * update / (rounds * UPDATES))) / 2
            optimiser.param_groups[0]["lr"] = 2e-3 * min(update / 200, 0.02 + decay)
            episode = torch.randint(len(replay["frames"]), (PAIRS,))
            step = torch.randint(DECISIONS, (PAIRS,))
            both = episode.repeat(2), torch.cat([step, step + 1])
            outcome = replay["actions"][episode, step], replay["rewards"][episode, step]
            with reduced_precision():
                z = quick_encode(stacked(replay["frames"], *both))
            loss = head_loss(z, replay["states"][both], scale, *outcome)
            optimiser.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 5, foreach=True)
            optimiser.step()
            losses.append(loss.item())
        log.info("student round %d: loss %.3f", number + 1, np.mean(losses))
    return student
