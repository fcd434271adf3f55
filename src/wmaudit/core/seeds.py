"""Every seed in an audit, derived from the one that the user gives."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from typing import Literal

Split = Literal["fit", "select", "test"]
SPLITS: tuple[Split, ...] = ("fit", "select", "test")


def digest(*parts: object) -> str:
    """A stable name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Seeds:
    """The seeds of one split. The split is a seed's remainder by 4, so no two share a seed.

    Remainder 3 is left to the training recipes. The remainder also survives PyTorch's CPU
    generator, which keeps only a seed's low 32 bits.
    """

    root: int
    split: Split

    def __call__(self, *purpose: str | int) -> int:
        return int(digest(self.root, *purpose)[:15], 16) * 4 + SPLITS.index(self.split)


def training_seed(number: int) -> int:
    """A seed that no audit uses."""
    return 4 * number + len(SPLITS)
