import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from wmaudit import cli
from wmaudit.core.runtime import Runtime

EXACT = Runtime(torch.device("cpu"), torch.float32)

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
