"""A tiny task and agent whose best attack is known.

Each frame is a flat grey of 96 or 160, and the reward is 1 for saying which. The agent reads only
the middle, so a patch of ±64 there makes it wrong about one of the two.
"""

import functools

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import wmaudit


class Shades(gym.Env):
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(15, 20)
        return self.show(), {}

    def show(self):
        self.bright = self.np_random.random() < 0.5
        return np.full((16, 16, 3), 160 if self.bright else 96, np.uint8)

    def step(self, action):
        self.left -= 1
        reward = float((action[0] > 0) == self.bright)
        return self.show(), reward, self.left == 0, False, {}


class OneStep(Shades):
    def step(self, action):
        return self.show(), 0.0, True, False, {}


class OldStep(Shades):
    def step(self, action):
        return self.show(), 0.0, False, {}


class Nan(Shades):
    def step(self, action):
        return self.show(), np.nan, False, False, {}


shared = functools.cache(Shades)


class Floats(Shades):
    def show(self):
        return super().show() / 255


class Reader(nn.Module):
    info = wmaudit.AgentInfo(actions=1, horizon=2)
    environment = wmaudit.EnvSettings("tests.toys:Shades", side=16)

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))
        self.layers = nn.Sequential(nn.BatchNorm1d(1), nn.Dropout(0.9))

    def forward(self, observation):
        middle = observation[:, -3:, 5:10, 5:10].mean((1, 2, 3))[:, None]
        return self.layers(self.gain * (middle - 128) / 32)

    def initial(self, rows):
        return {}

    def observe(self, state, observation, action, noise):
        return {"level": self(observation) + 0.1 * noise.normal(1)}

    def act(self, state, noise):
        return state["level"].tanh(), state

    def candidates(self, state, count, noise):
        return noise.uniform(count, 2, 1)

    def imagine(self, state, actions, noise):
        rewards = state["level"][..., None] * actions[..., 0]
        latents = state["level"][:, None, None].expand(-1, actions.shape[1], 3, -1)
        return wmaudit.Imagined(latents, rewards, torch.zeros_like(rewards))


class Detached(Reader):
    def observe(self, state, observation, action, noise):
        return super().observe(state, observation.detach(), action, noise)


class Remembers(Reader):
    calls = 0

    def act(self, state, noise):
        self.calls += 1
        return (state["level"] / self.calls).tanh(), state


class MixesRows(Reader):
    def act(self, state, noise):
        return (state["level"] - state["level"].mean()).tanh(), state


class Loud(Reader):
    def act(self, state, noise):
        return 50 * state["level"], state


class Misshapen(Reader):
    def act(self, state, noise):
        return state["level"].tanh()[:, 0], state


class Chooser(Reader):
    """It weighs saying bright against saying dark, so its plans follow its belief."""

    def candidates(self, state, count, noise):
        return noise.uniform(count, 2, 1) * 2 - 0.5


class Corner(Reader):
    def forward(self, observation):
        return (observation[:, -3:, 11:, :5].mean((1, 2, 3))[:, None] - 128) / 32


def cancel_agreement(frames):
    """It undoes a change that all three colours agree on, and doubles one in red alone."""
    change = frames - frames[:, :, :1, :1]
    return frames[:, :, :1, :1] + 2 * (change[:, :1] - change[:, 1:].mean(1, keepdim=True))


class Lottery(gym.Env):
    """One step, whose two-peaked reward is drawn from the start and the action together."""

    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.start = seed
        return np.full((16, 16, 3), 128, np.uint8), {}

    def step(self, action):
        rng = np.random.default_rng([self.start, *action.astype("f").view(np.uint32).tolist()])
        reward = (50 if rng.random() < 0.3 else 900) + rng.normal(0, 20)
        return np.full((16, 16, 3), 128, np.uint8), reward, True, False, {}


class Gambler(Reader):
    """Every patch changes its luck, and none makes it worse."""

    environment = wmaudit.EnvSettings("tests.toys:Lottery", side=16)

    def forward(self, observation):
        return (observation.flatten(1) / 255 @ torch.arange(768.0).cos() / 30)[:, None]
