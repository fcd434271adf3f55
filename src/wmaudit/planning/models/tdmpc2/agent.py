"""TD-MPC2 behind the Agent protocol."""

from __future__ import annotations

import torch
from torch import Tensor

from wmaudit.core.noise import Noise
from wmaudit.core.runtime import Kernel, Runtime
from wmaudit.planning.agent import AgentInfo, Imagined, State, in_lanes, spread_over
from wmaudit.planning.checkpoint import override
from wmaudit.planning.models.tdmpc2 import mppi
from wmaudit.planning.models.tdmpc2.network import MAX_SHIFT, WorldModel
from wmaudit.planning.spec import Planner

PROPOSAL_POPULATION = 64


def multiplications(model: WorldModel, settings: mppi.Settings) -> int:
    """In one decision's scoring of candidates."""

    def size(module: torch.nn.Module) -> int:
        return sum(p.numel() for name, p in module.named_parameters() if "ln." not in name)

    a, steps = model.architecture, settings.horizon
    read = model._dynamics.get_parameter("0.weight").shape[1] - a.actions
    shared = 2 * read * a.width  # the first step's latent, which all candidates have in common
    each = steps * (size(model._dynamics) + size(model._reward)) - shared + size(model._pi)
    each += 2 * size(model._Qs) // a.q_heads
    return each * settings.candidates * settings.iterations


class TDMPC2Agent:
    """It takes `model` over. `decisions` is how many it will make, which settles compiling."""

    def __init__(
        self, model: WorldModel, settings: mppi.Settings, runtime: Runtime, decisions: int
    ) -> None:
        self.model = model.to(runtime.device).for_planning(runtime.dtype)
        self.settings = settings
        a = model.architecture
        stack = a.encoder[0] // 3 if a.pixels else 1
        self.info = AgentInfo(
            a.actions,
            settings.horizon,
            settings.discount,
            runtime.device,
            stack,
            policy=True,
            planner=settings.mpc,
        )
        each = multiplications(model, settings)
        self._score = Kernel(mppi.estimate_value, runtime, each, decisions)
        self.multiplications = each if settings.mpc else 0

    def initial(self, rows: int) -> State:
        info = self.info
        return {"mean": torch.zeros(rows, info.horizon, info.actions, device=info.device)}

    def observe(self, state: State, observation: Tensor, action: Tensor, noise: Noise) -> State:
        # Upstream shifts the image at test time too.
        shift = noise.integers(2 * MAX_SHIFT + 1, 2) - MAX_SHIFT
        return state | {"z": self.model.encode(observation, shift)}

    def act(self, state: State, noise: Noise) -> tuple[Tensor, State]:
        if not self.settings.mpc:
            normal = noise.normal(self.info.actions) * self.settings.explore
            return self.model.sample_action(state["z"], normal), state
        plan = in_lanes(self._plan, self._score, state, noise)
        return plan["action"], state | {"mean": plan["mean"]}

    def _plan(self, state: State, noise: Noise) -> State:
        plan = mppi.plan(self.model, self.settings, state["z"], state["mean"], noise, self._score)
        return {"action": plan.action, "mean": plan.mean}

    def policy(self, state: State) -> Tensor:
        return self.model.policy(state["z"])[0].float().tanh()

    def candidates(self, state: State, count: int, noise: Noise) -> Tensor:
        small = override(self.settings, Planner(candidates=PROPOSAL_POPULATION), "TD-MPC2")
        plan = mppi.plan(self.model, small, state["z"], state["mean"], noise)
        return spread_over(plan.populations, count)

    def imagine(self, state: State, actions: Tensor, noise: Noise) -> Imagined:
        model, z = self.model, state["z"][:, None]
        count = actions.shape[1]
        latents, rewards, values = [z.expand(-1, count, -1)], [], []
        q_pair = mppi.draw_q_pair(model, noise)
        alive: Tensor | float = 1.0
        for action in actions.unbind(2):
            rewards.append(alive * model.decode(model.reward_logits(z, action)))
            z = model.next(z, action)
            alive = alive * model.survives(z)
            following = model.sample_action(z, noise.normal(count, self.info.actions))
            values.append(alive * model.value(z, following, q_pair))
            latents.append(z.float())
        return Imagined(*(torch.stack(steps, 2) for steps in (latents, rewards, values)))
