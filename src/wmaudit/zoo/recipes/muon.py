"""The optimiser of the video and DreamerV3 recipes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from wmaudit.core.runtime import has_bfloat16

NARROW = 32


def reduced_precision() -> torch.autocast:
    return torch.autocast("cpu", enabled=has_bfloat16(torch.device("cpu")))


class Muon:
    """Muon for matrices and convolutions, and Adam for whatever is narrow."""

    def __init__(self, module: nn.Module, rate: float) -> None:
        self._rate, self._all = rate, list(module.parameters())
        wide = [p.ndim > 1 and min(len(p), p[0].numel()) >= NARROW for p in self._all]
        matrices = [p for p, is_wide in zip(self._all, wide, strict=True) if is_wide]
        rest = [p for p, is_wide in zip(self._all, wide, strict=True) if not is_wide]
        # PyTorch's Muon takes matrices only, so it gets views that share the weights' memory.
        self._views = {p: p.detach().view(len(p), -1) for p in matrices}
        self._parts: list[torch.optim.Optimizer] = [
            torch.optim.Muon(
                self._views.values(), weight_decay=0.02, ns_steps=4, adjust_lr_fn="match_rms_adamw"
            ),
            torch.optim.Adam(rest, betas=(0.9, 0.99), fused=True),
        ]

    def descend(self, loss: Tensor, done: float) -> float:
        """One step, at a rate that warms up, holds, and falls to zero as `done` reaches 1."""
        loss.backward()
        nn.utils.clip_grad_norm_(self._all, 1, foreach=True)
        for weight, view in self._views.items():
            view.grad = None if weight.grad is None else weight.grad.reshape(view.shape)
        for part in self._parts:
            part.param_groups[0]["lr"] = self._rate * min(0.05 + 50 * done, 1, (1 - done) / 0.6)
            part.step()
        for weight in self._all:
            weight.grad = None
        return loss.item()

    def state_dict(self) -> list[dict[str, Any]]:
        return [part.state_dict() for part in self._parts]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        for part, state in zip(self._parts, states, strict=True):
            part.load_state_dict(state)
