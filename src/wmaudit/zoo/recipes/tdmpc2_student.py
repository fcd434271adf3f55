"""Stage 2 of a bundled TD-MPC2 agent: a pixel model learns from the state-based teacher.

Rendering is the cost of learning from pixels, so each rendered frame is used many times. Real
transitions train the dynamics and the reward. Around each, both models imagine the same action
sequences, drawn as widely as the planner draws them, and the student learns the teacher's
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

from wmaudit.core.seeds import training_seed
from wmaudit.planning import envs
from wmaudit.planning.models.tdmpc2.network import MAX_SHIFT, MLP, Architecture, WorldModel
from wmaudit.zoo.recipes.progress import Replay, resumable
from wmaudit.zoo.recipes.tdmpc2_teacher import HORIZON, PLANNER, REPEAT, all_q_logits, two_hot_loss

log = logging.getLogger(__name__)

CHANNELS, WIDTH, STACK = (9, 32, 32, 32, 16), 128, 3
DECISIONS = 160  # short episodes hold more starts and falls
PAIRS, BRANCHES, UPDATES = 48, 4, 2000


def stacked(frames: Tensor, episode: Tensor, step: Tensor) -> Tensor:
    """Observations from `frames` (episodes, steps, 3, H, W); a first frame fills its stack."""
    steps = (step[:, None] + torch.arange(1 - STACK, 1)).clamp_min(0)
    return frames[episode[:, None], steps].flatten(1, 2)


def random_shifts(count: int) -> Tensor:
    return torch.randint(-MAX_SHIFT, MAX_SHIFT + 1, (count, 2))


@torch.no_grad()
def gather(env: envs.Env, actor: WorldModel, jitter: float, seed: int) -> dict[str, Tensor]:
    """One episode of `actor`'s policy, with Gaussian action noise of scale `jitter`."""
    frames = torch.zeros(1, DECISIONS + 1, 3, 64, 64, dtype=torch.uint8)
    frame, info = env.reset(seed=seed)
    states, actions, rewards = [], [], []
    for step in range(DECISIONS + 1):
        frames[0, step] = torch.from_numpy(frame).permute(2, 0, 1)
        states.append(torch.from_numpy(info["state"]))
        if step == DECISIONS:
            break
        seen = states[-1][None]
        if actor.architecture.pixels:
            seen = stacked(frames, torch.tensor([0]), torch.tensor([step]))
        action = actor.policy(actor.encode(seen, random_shifts(1)))[0][0].tanh()
        actions.append((action + jitter * torch.randn_like(action)).clamp(-1, 1))
        frame, reward, _, _, info = env.step(actions[-1].numpy())
        rewards.append(torch.tensor(reward))
    rows = {"states": states, "actions": actions, "rewards": rewards}
    return {"frames": frames} | {name: torch.stack(row)[None] for name, row in rows.items()}


def imitation_loss(student: WorldModel, teacher: WorldModel, z: Tensor, known: Tensor) -> Tensor:
    """From the student's latents `z` and the teacher's, `known`, of the same states."""

    def divergence(logits: Tensor, target: Tensor) -> Tensor:
        return -(target.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()

    z, known = (x[:, None].expand(-1, BRANCHES, -1) for x in (z, known))
    spread = 1.5 * torch.rand(len(z), BRANCHES, 1) ** 2
    loss, gap, score = torch.zeros(()), torch.zeros(()), torch.zeros(())
    for step in range(HORIZON + 1):
        (mean, log_std), wanted = student.policy(z), teacher.policy(known)[0].tanh()
        loss = loss + 0.5**step * 4 * F.smooth_l1_loss(mean.tanh(), wanted, beta=0.3)
        loss = loss + 0.1 * (log_std + 2).square().mean() + 0.02 * (mean.abs() - 2).relu().mean()
        action = (wanted + spread * torch.randn_like(wanted) * (step < HORIZON)).clamp(-1, 1)
        if step in (0, HORIZON):
            logits, target = all_q_logits(student, z, action), all_q_logits(teacher, known, action)
            loss = loss + 0.3 * divergence(logits, target)
        if step < HORIZON:
            logits, target = student.reward_logits(z, action), teacher.reward_logits(known, action)
            logits, target = logits[None], target[None]
            loss = loss + 0.1 * divergence(logits, target)
            z, known = student.next(z, action), teacher.next(known, action)
        gain = PLANNER.discount**step * teacher.decode(target).mean(0)
        score = score + gain
        gap = gap + PLANNER.discount**step * student.decode(logits).mean(0) - gain
    # The planner needs the differences between candidates far more exactly than their level.
    gap, score = (x - x.mean(1, keepdim=True) for x in (gap, score))
    return loss + F.smooth_l1_loss(gap / score.std(), torch.zeros_like(gap), beta=0.5)


def train_student(task: str, teacher: WorldModel, rounds: int, file: Path) -> WorldModel:
    torch.manual_seed(0)
    size = teacher.architecture.actions
    student = WorldModel(Architecture(True, CHANNELS, WIDTH, size, q_heads=2))
    probe = MLP(student.architecture.latent, WIDTH, teacher.architecture.encoder[0])
    for layer in student._encoder.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    student._encoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    teacher = teacher.requires_grad_(False).cast_heads(torch.bfloat16)
    parameters = [*student.parameters(), *probe.parameters()]
    optimiser = torch.optim.AdamW(parameters, betas=(0.9, 0.99), weight_decay=0.05, fused=True)
    replay, env = Replay(), envs.make(envs.EnvSettings(task, REPEAT))

    @torch.compile
    def total_loss(
        images: Tensor, states: Tensor, standard: Tensor, action: Tensor, reward: Tensor
    ) -> Tensor:
        known = teacher.encode(states)
        with torch.autocast("cpu", torch.bfloat16):
            z = student.encode(images, random_shifts(len(images)))
            before, after = z.chunk(2)
            return (
                imitation_loss(student, teacher, z, known)
                + F.smooth_l1_loss(probe(z).float(), standard)
                + 20 * F.mse_loss(student.next(before, action).float(), after.detach().float())
                + 0.1 * two_hot_loss(student, student.reward_logits(before, action), reward).mean()
            )

    parts = {"model": student, "probe": probe, "optimiser": optimiser, "replay": replay}
    for number in resumable(rounds, file, **parts):
        actor, count, most = (student, 16, 0.4) if number else (teacher, 56, 0.8)
        jitters = np.linspace(0, most, count).tolist()
        new = [
            gather(env, actor, j, training_seed(1000 * number + i)) for i, j in enumerate(jitters)
        ]
        replay.extend(**{name: torch.cat([episode[name] for episode in new]) for name in new[0]})
        deviation, centre = torch.std_mean(replay["states"], (0, 1))
        losses = []
        for update in range(number * UPDATES, (number + 1) * UPDATES):
            decay = (1 + math.cos(math.pi * update / (rounds * UPDATES))) / 2
            optimiser.param_groups[0]["lr"] = 2e-3 * min(update / 200, 0.02 + decay)
            episode = torch.randint(len(replay["frames"]), (PAIRS,))
            step = torch.randint(DECISIONS, (PAIRS,))
            both = episode.repeat(2), torch.cat([step, step + 1])
            states = replay["states"][both]
            outcome = replay["actions"][episode, step], replay["rewards"][episode, step]
            images = stacked(replay["frames"], *both)
            loss = total_loss(images, states, (states - centre) / deviation, *outcome)
            optimiser.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 5, foreach=True)
            optimiser.step()
            losses.append(loss.item())
        late = torch.cat([episode["rewards"] for episode in new])[:, DECISIONS // 2 :].mean()
        log.info(
            "student %d/%d: loss %.3f, late reward %.2f", number + 1, rounds, np.mean(losses), late
        )
    return student
