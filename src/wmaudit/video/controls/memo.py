"""Work that depends on a scene's image and prompt alone, which all of its queries share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class LastImage(Generic[T]):
    """Keeps one result, so memory does not grow with the scenes."""

    def __init__(self) -> None:
        self._kept: tuple[Tensor, T] | None = None

    def __call__(self, image: Tensor, work: Callable[[], T]) -> T:
        if image.requires_grad:
            return work()
        if self._kept is None or not torch.equal(self._kept[0], image):
            self._kept = image, work()
        return self._kept[1]
