import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import wmaudit
from wmaudit import zoo
from wmaudit.planning.bench import Bench

WALKER = "tdmpc2-walker-walk"
SHORT = ["--episodes", 2, "--max-steps", 3, "--attack", "random", "--set", "planner.candidates=16"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["tdmpc2-walker-wlak"], WALKER),
        (["missing/final.pt"], "no file or folder"),
        ([WALKER, "--task", "dmc/cartpole-balance"], "1 continuous actions"),
        ([WALKER, "--task", "atari/pong"], "6 discrete actions"),
        ([WALKER, "--epsilon", 0.25], "pass 64"),
        ([WALKER, "--epsilon", 300], "0 to 255"),
        ([WALKER, "--epsilon", "nan"], "epsilon"),
        ([WALKER, "--epsilon", 8, "--set", "mode=replace"], "no epsilon"),
        ([WALKER, "--area", 1.5], "area"),
        ([WALKER, "--episodes", 0], "episodes"),
        ([WALKER, "--attack", "tarp"], "trap"),
        ([WALKER, "--attack", "trap", "--access", "black"], "needs gradients"),
        ([WALKER, "--set", "planner.candidate=5"], "planner.candidates"),
        ([WALKER, "--set", "position=60,60"], "leaves the 64×64 frame"),
        ([WALKER, "--patch", "nothing"], "no patch file"),
        ([WALKER, "--budget", 0.1], "planning audit"),
        ([WALKER, "--device", "cuda:99"], "CUDA"),
        (["sgi2v-small", "--budget", 5], "pass 0.05"),
        (["sgi2v-small", "--epsilon", 5], "threat=image"),
        (["sgi2v-small", "--control", "tora"], "Unknown control"),
        (["sgi2v-small", "--attack", "ctrl-white", "--access", "black"], "needs gradients"),
    ],
)
def test_bad_input_exits_2_with_the_cause_and_writes_nothing(command, arguments, cause):
    status, text = command("audit", *arguments)
    assert status == 2
    assert cause in text
    assert not list(Path().iterdir())


def test_a_folder_that_holds_something_else_is_left_alone(command):
    Path("out").mkdir()
    Path("out/results.json").write_text("mine")
    assert command("audit", WALKER, *SHORT, "--out", "out")[0] == 2
    assert [file.read_text() for file in Path("out").iterdir()] == ["mine"]


def test_an_interrupted_audit_resumes_and_a_finished_one_is_kept(command, monkeypatch):
    real, whole_runs = Bench.play, []

    def run(self, seeds, *arguments, **named):
        if "steps" not in named:  # the time estimate names its steps
            whole_runs.append(seeds)
            if len(whole_runs) == 3:
                raise OSError("No space left on device")
        return real(self, seeds, *arguments, **named)

    monkeypatch.setattr(Bench, "play", run)
    assert [command("audit", WALKER, *SHORT, "--out", "out")[0] for _ in range(3)] == [2, 0, 0]
    assert len(whole_runs) == 4  # clean, null, and random twice
    before = Path("out/results.json").read_bytes()
    status, text = command("audit", WALKER, *SHORT, "--out", "out", "--seed", 1)
    assert status == 2
    assert "seed was 0, now 1" in text
    assert Path("out/results.json").read_bytes() == before


def test_the_report_shows_an_override_and_keeps_names_as_text(command):
    folder = shutil.copytree(zoo.weights(WALKER), "é x")
    file = Path(folder, "model.safetensors").rename("é x/<i>[bold]a.safetensors")
    status, text = command("audit", file, *SHORT, "--set", "env.repeat=4", "--out", "out")
    assert status == 0
    assert "3 decisions (12 simulator steps, action repeat 4, overriding the checkpoint's 2" in text
    assert "<i>[bold]a" in text
    page = Path("out/report.html").read_text()
    assert "&lt;i&gt;" in page
    assert "<i>" not in page
    Path("out/report.html").unlink()
    assert command("report", "out")[0] == 0
    assert Path("out/report.html").read_text() == page


def test_audits_under_different_threats_are_not_ranked_together(command):
    for epsilon in (8, 16):
        command("audit", WALKER, *SHORT, "--epsilon", epsilon, "--out", epsilon)
    assert "not ranked together" in command("report", 8, 16)[1]
    assert "not ranked together" not in command("report", 8, 8)[1]


def test_models_lists_what_loads(command):
    listed = json.loads(command("models", "--json")[1])
    assert {WALKER, "tdmpc2-cheetah-run", "sgi2v-small"} <= {entry["name"] for entry in listed}
    for entry in listed:
        model = wmaudit.load(entry["name"])
        assert (model.kind, model.facts.family) == (entry["kind"], entry["family"])


def run_python(*arguments, **variables):
    environment = os.environ | variables
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_light_commands_import_no_torch():
    code = (
        "import sys, wmaudit.cli, wmaudit.report.page, wmaudit.zoo; print('torch' in sys.modules)"
    )
    assert run_python("-c", code).stdout == "False\n"


def test_no_renderer_gives_one_message_and_no_traceback(tmp_path):
    code = "from wmaudit.cli import main; main()"
    done = run_python("-c", code, "audit", WALKER, "--out", tmp_path / "o", MUJOCO_GL="disable")
    assert done.returncode == 2
    assert "libegl1" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_missing_extra_is_named_with_the_command_that_installs_it(command, monkeypatch):
    monkeypatch.setattr("wmaudit.core.errors.find_spec", lambda name: None)
    status, text = command("audit", "dreamerv3-pong")
    assert (status, "wmaudit[atari]" in text) == (2, True)
    assert all(package in text.partition("pip install")[2] for package in ("ale-py", "gymnasium"))
