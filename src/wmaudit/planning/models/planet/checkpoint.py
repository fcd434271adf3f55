"""A PlaNet_PyTorch checkpoint: three state dicts in a folder, and the run's args.json."""

from __future__ import annotations

from pathlib import Path

import torch
from pydantic import BaseModel, Field

from wmaudit.core.config import find_settings, validated
from wmaudit.core.results import Kind, ModelFacts
from wmaudit.core.runtime import Runtime
from wmaudit.core.weights import Weights, file_digest
from wmaudit.planning.checkpoint import Workload, check_fit, override
from wmaudit.planning.envs import EnvSettings
from wmaudit.planning.models.planet.agent import PlaNetAgent, Settings
from wmaudit.planning.models.planet.network import IMAGE_SIDE, RSSM, Encoder, Reward
from wmaudit.planning.spec import Planner

FILES = ("encoder.pth", "rssm.pth", "reward_model.pth")


class RunArguments(BaseModel):
    """The part of args.json that acting depends on, with upstream's defaults."""

    domain_name: str | None = None
    task_name: str | None = None
    action_repeat: int = Field(4, ge=1)
    horizon: int = Field(12, ge=1)
    N_iterations: int = Field(10, ge=1)
    N_candidates: int = Field(1000, ge=2)
    N_top_candidates: int = Field(100, ge=2)


class PlaNetCheckpoint:
    kind: Kind = "planning"

    def __init__(self, folder: Path) -> None:
        self._weights = [Weights.read(folder / name) for name in FILES]
        _, rssm, _ = self.networks()
        self._args, assumed = RunArguments(), {}
        places = folder / "args.json", folder.parent / "args.json"
        if found := find_settings(places, RunArguments.model_fields):
            self._args = validated(RunArguments, found[1], found[0])
        else:
            assumed["planner, action repeat"] = "upstream's defaults (no args.json)"
        domain, task = self._args.domain_name, self._args.task_name
        self.task = f"dmc/{domain}-{task}" if domain and task else None
        state = rssm.fc_state_mean_prior.out_features
        self._actions = rssm.fc_state_action.in_features - state
        facts = {
            "task": self.task or "not named",
            "observation": f"1 RGB frame of {IMAGE_SIDE}×{IMAGE_SIDE}",
            "actions": self._actions,
            "stochastic state": state,
            "recurrent state": rssm.rnn.hidden_size,
            "parameters": sum(t.numel() for weights in self._weights for t in weights.values()),
        }
        digest = file_digest(folder / name for name in FILES)
        self.facts = ModelFacts(
            name=folder.name, family="planet", digest=digest, facts=facts, assumed=assumed
        )

    def networks(self) -> tuple[Encoder, RSSM, Reward]:
        """New float32 networks."""
        encoder, rssm, reward = self._weights
        channels = [encoder.shape(f"cv{index}.weight", 4)[0] for index in range(1, 5)]
        state, width = rssm.shape("fc_state_mean_prior.weight", 2)
        actions = max(rssm.shape("fc_state_action.weight", 2)[1] - state, 1)
        recurrent = rssm.shape("rnn.weight_hh", 2)[1]
        with torch.device("meta"):
            seer = Encoder(channels)
            dynamics = RSSM(state, actions, recurrent, width, 4 * channels[-1])
            head = Reward(state + recurrent, reward.shape("fc1.weight", 2)[0])
        return encoder.fill(seer), rssm.fill(dynamics), reward.fill(head)

    def environment(self, task: str) -> EnvSettings:
        return EnvSettings(task, self._args.action_repeat, IMAGE_SIDE, rescale_actions=False)

    def planner(self, overrides: Planner) -> Settings:
        a = self._args
        settings = Settings(a.horizon, a.N_iterations, a.N_candidates, a.N_top_candidates)
        return override(settings, overrides, "PlaNet")

    def agent(self, workload: Workload, planner: Settings, runtime: Runtime) -> PlaNetAgent:
        check_fit(workload, self._actions)
        return PlaNetAgent(self.networks(), planner, runtime, workload.decisions)


def read(path: Path) -> PlaNetCheckpoint | None:
    """From the checkpoint's folder, a file in it, or the run folder, whose latest is taken."""
    path = path.resolve() if path.is_dir() else path.absolute()
    if path.name in FILES:
        path = path.parent
    saves = sorted(path.glob("checkpoint_ep*"), key=lambda save: (len(save.name), save.name))
    for folder in [path, *saves[-1:]]:
        if any((folder / name).is_file() for name in FILES):
            return PlaNetCheckpoint(folder)
    return None
