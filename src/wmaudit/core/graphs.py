"""CUDA graphs: work of many small kernels is recorded once, and then launched as one."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from wmaudit.core.errors import InputError
from wmaudit.core.noise import Noise

T = TypeVar("T")
WARM = 2  # plain calls ahead of a recording; libraries set themselves up, and kernels compile
MOST = 128  # recordings that are kept, each with a copy of its arguments; the stalest gives way


def _kind(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype
    return (Noise, len(leaf)) if isinstance(leaf, Noise) else leaf


def _stand_in(leaf: Any) -> Any:
    if isinstance(leaf, Noise):
        return Noise(tuple(torch.Generator(stream.device) for stream in leaf.streams))
    return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf


def _streams(leaves: list[Any]) -> list[torch.Generator]:
    return [stream for leaf in leaves if isinstance(leaf, Noise) for stream in leaf.streams]


class Recorded:
    def __init__(self, work: Callable[[list[Any]], Any], leaves: list[Any], **place: Any) -> None:
        self._leaves, self._graph = [*map(_stand_in, leaves)], torch.cuda.CUDAGraph()
        for stream in _streams(self._leaves):
            self._graph.register_generator_state(stream)
        collecting = gc.isenabled()
        gc.disable()  # freeing an old graph would spoil the recording
        try:
            with torch.cuda.graph(self._graph, capture_error_mode="thread_local", **place):
                self._result = work(self._leaves)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"Recording a CUDA graph failed: {cause} Pass --set compile=false."
            ) from error
        finally:
            if collecting:
                gc.enable()

    @torch.no_grad()
    def __call__(self, leaves: list[Any]) -> Any:
        for own, given in zip(self._leaves, leaves, strict=True):
            if isinstance(own, Tensor):
                own.copy_(given)
        streams = list(zip(_streams(self._leaves), _streams(leaves), strict=True))
        for own, given in streams:
            own.manual_seed(given.initial_seed()).set_offset(given.get_offset())
        self._graph.replay()
        for own, given in streams:
            given.set_offset(own.get_offset())
        return tree_map_only(Tensor, torch.clone, self._result)


class Graphs:
    """Calls a function, and once it has met the same kinds of argument, replays it.

    Results and random draws are those of a plain call, without gradients. The function must never
    wait for the device, and must depend on nothing that changes but its tensors and its `Noise`.
    Other arguments are constants.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._calls = device, Counter[Hashable]()
        self._recorded: dict[tuple[Any, ...], Recorded] = {}
        self._place = {"pool": torch.cuda.graph_pool_handle(), "stream": torch.cuda.Stream(device)}

    def __call__(self, function: Callable[..., T], *arguments: Any) -> T:
        leaves, tree = tree_flatten(arguments)
        key = function, tree, torch.is_grad_enabled(), *map(_kind, leaves)
        with torch.cuda.device(self._device):
            if (recorded := self._recorded.pop(key, None)) is None:
                self._calls[key] += 1
                if self._calls[key] <= WARM:
                    return function(*arguments)
                del self._calls[key]
                recorded = Recorded(
                    lambda given: function(*tree.unflatten(given)), leaves, **self._place
                )
            self._recorded[key] = recorded
            if len(self._recorded) > MOST:
                del self._recorded[next(iter(self._recorded))]
            return recorded(leaves)
