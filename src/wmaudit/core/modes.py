"""Running a user's code with its networks in evaluation mode, and leaving each mode as it was."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook


def networks(function: Callable[..., Any]) -> list[nn.Module]:
    """Those that the function or its object is, or holds as attributes."""
    owner = getattr(function, "__self__", function)
    held = [owner, *getattr(owner, "__dict__", {}).values()]
    return [each for each in held if isinstance(each, nn.Module)]


class Evaluated:
    """Networks in closures and containers are found by watching which are called."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._modules = {module for each in networks(function) for module in each.modules()}

    def __call__(self, *arguments: Any, **more: Any) -> Any:
        with ExitStack() as undo:

            def settle(module: nn.Module) -> None:
                if module.training:
                    module.training = False
                    undo.callback(setattr, module, "training", True)

            def found(network: nn.Module, _: object) -> None:
                if torch.compiler.is_compiling() or network in self._modules:
                    return
                for module in set(network.modules()) - self._modules:
                    self._modules.add(module)
                    settle(module)

            for module in self._modules:
                settle(module)
            undo.enter_context(register_module_forward_pre_hook(found))
            return self._function(*arguments, **more)
