"""A DreamerV3 run, whichever code base wrote it."""

from __future__ import annotations

import copy
import dataclasses

import torch

from wmaudit.core.errors import InputError
from wmaudit.core.noise import Noise
from wmaudit.core.results import Kind, ModelFacts
from wmaudit.core.runtime import Runtime
from wmaudit.core.weights import file_digest
from wmaudit.planning.checkpoint import Workload, check_fit, override
from wmaudit.planning.envs import EnvSettings
from wmaudit.planning.models.dreamerv3.agent import DreamerAgent, Settings
from wmaudit.planning.models.dreamerv3.reading import Run
from wmaudit.planning.spec import Planner


@torch.no_grad()
def _check_shapes(run: Run) -> None:
    """Layers come as the file has them, so one short run shows whether they fit together."""
    m, noise = run.model, Noise.seeded([0])
    try:
        agent = DreamerAgent(m, run.settings, Runtime(torch.device("cpu"), torch.float32))
        vector = torch.zeros(1, m.vector)
        seen = torch.zeros(1, m.channels, m.side, m.side) if m.side else vector
        state = agent.initial(1) | ({"vector": vector} if agent.info.vector else {})
        state = agent.observe(state, seen, torch.zeros(1, m.actions), noise)
        agent.imagine(state, torch.zeros(1, 1, 1, 0), noise)
        if m.channels not in (0, 1, 3):
            raise RuntimeError(f"it reads {m.channels} channels, not one grey or RGB image")
    except (IndexError, RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"The weights in {run.file} do not fit together: {cause}.") from None


class DreamerCheckpoint:
    kind: Kind = "planning"

    def __init__(self, run: Run) -> None:
        _check_shapes(run)
        self._run, self.task, self.model = run, run.task, run.model
        m = run.model
        inputs = [f"{'RGB' if m.channels == 3 else 'grey'} {m.side}×{m.side}"] * bool(m.side)
        facts = {
            "code base": run.code,
            "task": run.task or "not named",
            "observation": " and ".join(inputs + [f"{m.vector} state values"] * bool(m.vector)),
            "actions": f"{m.actions} {'discrete' if m.discrete else 'continuous'}",
            "recurrent state": m.deter,
            "stochastic state": m.stoch,
            "parameters": sum(parameter.numel() for parameter in m.parameters()),
        } | dataclasses.asdict(m.dialect)
        folder = next(p for p in run.file.absolute().parents if not _is_save(p.name))
        self.facts = ModelFacts(
            name=folder.name,
            family="dreamerv3",
            digest=file_digest([run.file]),
            facts=facts,
            assumed=run.assumed,
        )

    def environment(self, task: str) -> EnvSettings:
        seen = self._run.environment(task)
        return dataclasses.replace(seen, side=self.model.side, grey=self.model.channels == 1)

    def planner(self, overrides: Planner) -> Settings:
        settings = override(self._run.settings, overrides, "DreamerV3")
        if self.model.stoch % (settings.classes or 1):
            raise InputError(
                f"{settings.classes} classes do not divide {self.model.stoch} latents."
            )
        return settings

    def agent(self, workload: Workload, planner: Settings, runtime: Runtime) -> DreamerAgent:
        m = self.model
        check_fit(workload, m.actions, m.discrete, m.vector)
        shared = (runtime.device.type, runtime.dtype) == ("cpu", torch.float32)
        return DreamerAgent(m if shared else copy.deepcopy(m), planner, runtime)


def _is_save(folder: str) -> bool:
    """Whether it is a folder of saves within a run, or a save that a timestamp names."""
    return folder in ("ckpt", "checkpoint") or (folder[:8].isdigit() and folder[8:9] == "T")
