"""What this machine can do, for `wmaudit doctor`."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from functools import partial

import torch

from wmaudit.core.errors import EXTRAS, InputError, require_extra
from wmaudit.core.runtime import Runtime
from wmaudit.core.spec import Spec


def _outcome(check: Callable[[], None]) -> str:
    try:
        check()
    except InputError as error:
        return str(error)
    return "ok"


def _render() -> None:
    require_extra("planning")
    from wmaudit.planning.envs.dmc import check_renderer

    check_renderer()


def findings() -> dict[str, str]:
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    return {
        "torch": f"{torch.__version__}, {torch.get_num_threads()} threads",
        **Runtime.choose(Spec()).facts(),
        "C++ compiler": compiler or "none, so long audits run uncompiled and take longer",
        **{f"extra {name}": _outcome(partial(require_extra, name)) for name in EXTRAS},
        "renderer": _outcome(_render),
    }
