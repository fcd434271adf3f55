"""DreamerV3 behind the Agent protocol. It acts from its policy; only an attack makes it imagine."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from wmaudit.core.noise import Noise
from wmaudit.core.results import Flag
from wmaudit.core.runtime import Runtime
from wmaudit.planning.agent import AgentInfo, Imagined, State
from wmaudit.planning.models.dreamerv3.network import Dreamer, clip, one_hot

USES = 8  # about how often a decision multiplies by a weight, with the convolutions


@dataclass(frozen=True)
class Settings:
    classes: int | None  # of each categorical latent; None where the files do not tell
    explore: bool  # whether acting samples the actor or takes its mode
    horizon: int = 15
    discount: float = 1 - 1 / 333


class DreamerAgent:
    """It takes `model` over."""

    def __init__(self, model: Dreamer, settings: Settings, runtime: Runtime) -> None:
        s, flags = settings, []
        self.model, self._explore = model.to(runtime.device, runtime.dtype), s.explore
        self._classes = s.classes or max(n for n in range(1, 33) if model.stoch % n == 0)
        if s.classes is None:
            message = (
                f"The files do not say how the {model.stoch} latent values split into classes, so "
                f"{self._classes} was guessed. Pass the run's value with --set planner.classes=N."
            )
            flags.append(Flag(code="classes-guessed", message=message, blocks=True))
        self.multiplications = USES * sum(weight.numel() for weight in model.parameters())
        self.info = AgentInfo(
            model.actions,
            s.horizon,
            s.discount,
            runtime.device,
            recurrent=True,
            vector=bool(model.side and model.vector),
            flags=tuple(flags),
            policy=True,
        )

    def initial(self, rows: int) -> State:
        deter, stoch = (x.expand(rows, -1) for x in self.model.initial(self._classes))
        return {"deter": deter, "stoch": stoch}

    def observe(self, state: State, observation: Tensor, action: Tensor, noise: Noise) -> State:
        model = self.model
        inputs = (observation, state.get("vector")) if model.side else (None, observation)
        deter = model.cell(state["deter"], state["stoch"], action)
        logits = model.posterior(deter, model.encode(*inputs))
        return {"deter": deter.float(), "stoch": self._draw(logits, noise)}

    def act(self, state: State, noise: Noise) -> tuple[Tensor, State]:
        return self._choose(state["deter"], state["stoch"], noise if self._explore else None), state

    def policy(self, state: State) -> Tensor:
        return self.model.policy(state["deter"], state["stoch"])

    def candidates(self, state: State, count: int, noise: Noise) -> Tensor:
        """No actions: each imagined future takes them from the actor, in its own states."""
        return state["deter"].new_zeros(len(noise), count, self.info.horizon, 0)

    def imagine(self, state: State, actions: Tensor, noise: Noise) -> Imagined:
        model, count = self.model, actions.shape[1]
        path = [tuple(state[name][:, None].expand(-1, count, -1) for name in ("deter", "stoch"))]
        for given in actions.unbind(2):
            deter, stoch = path[-1]
            action = given if given.numel() else self._choose(deter, stoch, noise)
            deter = model.cell(deter, stoch, action).float()
            path.append((deter, self._draw(model.prior(deter), noise)))
        deter, stoch = (torch.stack(steps, 2) for steps in zip(*path, strict=True))
        reward, value, cont = (
            model.head(name, deter[:, :, 1:], stoch[:, :, 1:])
            for name in ("reward", "value", "cont")
        )
        going = math.log(model.dialect.continue_scale) + F.logsigmoid(cont[..., 0])
        alive = going.cumsum(-1).exp()  # the gradient of a running product waits for the device
        was_alive = torch.cat([torch.ones_like(alive[..., :1]), alive[..., :-1]], -1)
        latents = torch.cat([deter, stoch], -1)
        return Imagined(latents, was_alive * model.decode(reward), alive * model.decode(value))

    def _draw(self, logits: Tensor, noise: Noise) -> Tensor:
        logits = logits.unflatten(-1, (-1, self._classes))
        uniform = noise.uniform(*logits.shape[1:-1])
        return one_hot(logits, self.model.dialect.unimix, uniform).flatten(-2)

    def _choose(self, deter: Tensor, stoch: Tensor, noise: Noise | None) -> Tensor:
        output = self.model.head("actor", deter, stoch)
        if self.model.discrete:
            uniform = None if noise is None else noise.uniform(*output.shape[1:-1])
            return one_hot(output, self.model.dialect.actor_unimix, uniform)
        mean, std = self.model.gaussian(output)
        return mean if noise is None else clip(mean + std * noise.normal(*mean.shape[1:]))
