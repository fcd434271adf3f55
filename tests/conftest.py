import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

import wmaudit
from wmaudit import cli
from wmaudit.core.runtime import Runtime
from wmaudit.planning.checkpoint import Workload
from wmaudit.planning.spec import Planner

EXACT = Runtime(torch.device("cpu"), torch.float32)
COMPILED = Runtime(EXACT.device, EXACT.dtype, compile=True)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

REFERENCE = Path(
    os.environ.get("WMAUDIT_REFERENCE_DATA", Path(__file__).parents[2] / "shared" / "data")
)


def reference(name):
    """Third-party data. Without it a test skips, except in CI, where it fails."""
    path = REFERENCE / name
    if not path.exists():
        reason = f"{path} is absent; set WMAUDIT_REFERENCE_DATA"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return path


def source_of(name):
    """What to load for a trained agent. PlaNet alone is not bundled."""
    return reference("planet-cheetah-run") if name == "planet" else name


def agent_of(name, runtime):
    """A trained agent with six actions, which plans with few candidates."""
    model = wmaudit.load(source_of(name))
    planner = model.planner(Planner() if "dreamer" in name else Planner(candidates=32))
    return model.agent(Workload(model.task, 17, 6, False, 1), planner, runtime)


def episodes_of(*lengths):
    """Recordings of random frames and actions."""
    rng = np.random.default_rng(0)
    return [
        {
            "frames": rng.integers(256, size=(n, 64, 64, 3), dtype=np.uint8),
            "vectors": np.zeros((n, 17)),
            "actions": rng.uniform(-1, 1, (n, 6)).astype("f"),
        }
        for n in lengths
    ]


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs the command line in an empty folder, and gives its status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["wmaudit", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, "".join(capsys.readouterr())

    return run
