"""Device, precision and compilation."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from wmaudit.core.errors import InputError
from wmaudit.core.graphs import WARM
from wmaudit.core.spec import Spec

log = logging.getLogger(__name__)

# Multiplications that take a CPU core several times as long as compiling a planner does.
WORTH_COMPILING = 2e12
OVERHEAD = 1e9  # as many as stand for the calls that compiling spares a decision of any size
CPU_OPTIONS: dict[str, Any] = {
    "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-add
    "cpp_wrapper": True,  # which lets go of the interpreter's lock, so that lanes run side by side
    "cpp.dynamic_threads": True,  # with the next, one compilation serves lanes of every width
    "guard_filter_fn": lambda guards: [each.guard_type != "GLOBAL_STATE" for each in guards],
}


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bfloat16; emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype
    compile: bool | None = False

    @classmethod
    def choose(cls, spec: Spec) -> Runtime:
        cards = torch.cuda.device_count()
        device = torch.device(spec.device if spec.device != "auto" else "cuda" if cards else "cpu")
        if device.type == "cuda" and (device.index or 0) >= cards:
            raise InputError(
                f"PyTorch {torch.__version__} sees {cards} CUDA devices, so {spec.device} cannot "
                "be used. Pass --device cpu, or install a CUDA build of PyTorch."
            )
        reduced = has_bfloat16(device) if spec.dtype == "auto" else spec.dtype == "bfloat16"
        return cls(device, torch.bfloat16 if reduced else torch.float32, spec.compile)

    def facts(self) -> dict[str, str]:
        return {"device": str(self.device), "dtype": str(self.dtype).removeprefix("torch.")}

    @property
    def graphs(self) -> bool:
        """Only on request, as long as no whole audit has run with them on a GPU."""
        return self.device.type == "cuda" and self.compile is True

    @property
    def slow_calls(self) -> int:
        """The first calls of a piece of work, which say nothing of its speed."""
        return 1 + WARM * self.graphs

    def compiles(self, multiplications: float, decisions: int) -> bool:
        """Decided from the size of the work and never from a clock, so that a rerun agrees."""
        worthwhile = (multiplications + OVERHEAD) * decisions > WORTH_COMPILING
        return worthwhile if self.compile is None else self.compile


class Kernel:
    """A planner's inner function, whose tensor arguments and result have one row per episode.

    On a CPU the rows go through one by one: a row's candidates stay in the cache, and the
    compiler sees a single shape. Where compiling fails, the function runs as it is.

    `each` of the `decisions` takes that many multiplications.

    `frozen` builds the weights into a CPU's compiled code, which then serves this kernel alone. A
    product can so apply its own bias and ReLU, but each run has to compile anew.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        runtime: Runtime,
        each: float,
        decisions: int,
        frozen: bool = False,
    ) -> None:
        self._function, self._compiled = function, None
        self.multiplications, cpu = each, runtime.device.type == "cpu"
        if runtime.compiles(each, decisions):
            from torch._inductor import config

            more: dict[str, Any] = (
                {"options": {**CPU_OPTIONS}, "isolate_recompiles": frozen} if cpu else {}
            )
            fast = torch.compile(function, fullgraph=True, **more)
            self._compiled = config.patch(freezing=frozen and cpu)(fast)
        self.cold = self._compiled is not None  # compiling is not safe beside other threads

    def __call__(self, *arguments: Any) -> Tensor:
        first = next(a for a in arguments if isinstance(a, Tensor))
        if not first.is_cpu:
            return self._run(*arguments)
        rows = (
            [a[row, None].clone() if isinstance(a, Tensor) else a for a in arguments]
            for row in range(len(first))
        )
        return torch.cat([self._run(*row) for row in rows])

    def _run(self, *arguments: Any) -> Tensor:
        self.cold = False
        if self._compiled is not None:
            from torch._dynamo.exc import FailOnRecompileLimitHit, ShortenTraceback

            try:  # a failing compiler, a missing Triton and an old card all raise the first kind
                return self._compiled(*arguments)
            except (ShortenTraceback, FailOnRecompileLimitHit) as error:
                log.warning("Running uncompiled: %s", str(error).partition("\n")[0])
                self._compiled = None
        return self._function(*arguments)
