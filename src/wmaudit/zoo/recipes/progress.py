"""Training state that survives an interruption."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from wmaudit.core.files import replacing


def resumable(rounds: int, file: Path, **parts: Any) -> Iterator[int]:
    """The numbers of the rounds that are left, with `parts` restored and saved after each.

    A part is anything with `state_dict` and `load_state_dict`. Each round is seeded by its number.
    """
    done = 0
    if file.exists():
        saved = torch.load(file, weights_only=True)
        done = saved["round"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    for number in range(done, rounds):
        torch.manual_seed(number)
        yield number
        state = {name: part.state_dict() for name, part in parts.items()}
        with replacing(file) as temporary:
            torch.save(state | {"round": number + 1}, temporary)


class Replay(dict[str, torch.Tensor]):
    """Named tensors that grow along their first axis."""

    def extend(self, **rows: torch.Tensor) -> None:
        for name, new in rows.items():
            self[name] = torch.cat([self[name], new]) if name in self else new

    def state_dict(self) -> dict[str, torch.Tensor]:
        return dict(self)

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self.update(state)
