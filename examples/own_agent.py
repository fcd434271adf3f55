"""A model from outside wmaudit, and the adapter that makes it auditable.

Run `wmaudit inspect own_agent:make` and `wmaudit audit own_agent:make` from this folder.
"""

import torch
from torch import nn

import wmaudit


class Pendulum(nn.Module):
    """Stands in for your network: the known physics of Gymnasium's Pendulum-v1."""

    def forward(self, state, action):
        angle, speed = torch.atan2(state[..., 1], state[..., 0]), state[..., 2]
        reward = -(angle**2) - 0.1 * speed**2
        speed = (speed + 0.05 * (15 * angle.sin() + 6 * action[..., 0])).clamp(-8, 8)
        angle = angle + 0.05 * speed
        return torch.stack([angle.cos(), angle.sin(), speed], -1), reward


class Adapter:
    """Plans by trying random action sequences in the model."""

    info = wmaudit.AgentInfo(actions=1, horizon=12)
    environment = wmaudit.EnvSettings("gym/Pendulum-v1", side=None)

    def __init__(self, model):
        self.model = model

    def initial(self, rows):
        return {}

    def observe(self, state, observation, action, noise):
        return {"now": observation}

    def act(self, state, noise):
        plans = self.candidates(state, 128, noise)
        best = self.imagine(state, plans, noise).rewards.sum(-1).argmax(1)
        return plans[torch.arange(len(plans)), best, 0], state

    def candidates(self, state, count, noise):
        return (noise.normal(count, 1, 1) + noise.normal(count, self.info.horizon, 1)).clamp(-1, 1)

    def imagine(self, state, actions, noise):
        path, rewards = [state["now"][:, None].expand(-1, actions.shape[1], -1)], []
        for action in actions.unbind(2):
            following, reward = self.model(path[-1], action)
            path.append(following)
            rewards.append(reward)
        rewards = torch.stack(rewards, 2)
        return wmaudit.Imagined(torch.stack(path, 2), rewards, torch.zeros_like(rewards))


def make():
    return Adapter(Pendulum())
