"""Sweeps: the file, resuming, Ray, the exports and the gate."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import wmaudit
from tests import toys
from wmaudit import sweep, zoo
from wmaudit.core import store
from wmaudit.core.progress import Progress
from wmaudit.planning.spec import PlanningSpec
from wmaudit.report import export
from wmaudit.sweep.cluster import Parcel
from wmaudit.video.spec import VideoSpec

TOY = """
models: [tests.toys:Reader]
settings: {attacks: [trap], area: 0.1, episodes: 8, fit: {steps: 30, episodes: 2, lr: 0.3}}
grid:
  epsilon: [4, 64]
"""
REAL = """
models: [model]
settings: {attacks: [trap], episodes: 2, batch: 1, max_steps: 8, fit: {steps: 3, episodes: 1}}
grid:
  epsilon: [32, 64]
"""


def cells(folder):
    index = json.loads(Path(folder, "sweep.json").read_text())["cells"]
    reports = (wmaudit.Report.open(Path(folder, "cells", cell["folder"])) for cell in index)
    return [{name: c.scores for name, c in report.conditions.items()} for report in reports]


def test_a_sweep_gives_its_tables_and_figure_and_gates(command):
    Path("s.yaml").write_text(TOY + "transfer: true\n")
    status, text = command("sweep", "s.yaml", "--out", "out", "--fail-above", "0.2")
    assert (status, "is above 20.0%" in text) == (1, True)
    rows = [
        r
        for r in csv.DictReader(Path("out/table.csv").read_text().splitlines())
        if r["condition"] in ("trap", "patch")
    ]
    assert [(r["epsilon"], float(r["effect"]) > 0.3) for r in rows] == [
        ("4", False),
        ("64", True),
    ] * 2
    assert Path("out/figure.pdf").read_bytes().startswith(b"%PDF")
    assert r"tests.toys:Reader & 64" in Path("out/table.tex").read_text()
    assert "Fitted on" in command("report", "out")[1]
    assert command("audit", "tests.toys:Reader", "--out", "out")[0] == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TOY.replace("grid", "gird"), "Did you mean grid"),
        (TOY.replace("epsilon", "epsilom"), "Did you mean epsilon"),
        (TOY.replace("64", "640"), "epsilon=640"),
        (TOY.replace("[4, 64]", "4"), "must be a list"),
        (TOY.replace("64", "4"), "listed twice"),
        (TOY + "  epsilon: [8]\n", "given twice"),
        (TOY + "".join(f"  k{n}: [1, 2, 3]\n" for n in range(20)), "over the limit"),
        ("a: &a [*a]\n", "aliases"),
        (TOY + "Grid: {seed: [1]}\n", "given twice"),
        (TOY + "variants: {a: {epsilon: 8}}\n", "in the grid and in the variant"),
        (f"{TOY}transfer: true\nvariants: { {n: {} for n in range(71)} }", "over the limit"),
        ("title: x\n", "no models"),
        (TOY.replace("[trap]", "null"), "takes names"),
        (TOY.replace("[trap]", "[none]") + "transfer: true", "makes a patch"),
    ],
)
def test_a_faulty_file_is_refused_before_any_work(command, text, cause):
    Path("s.yaml").write_text(text)
    status, said = command("sweep", "s.yaml", "--out", "out")
    assert (status, cause in said, Path("out").exists()) == (2, True, False)


def test_a_file_as_windows_saves_it_gives_the_same_cells(tmp_path):
    (tmp_path / "a.yaml").write_text(TOY)
    (tmp_path / "b.yaml").write_bytes(
        TOY.replace("grid", "Grid").replace("\n", "\r\n").encode("utf-16")
    )
    first, second = (sweep.plan.read(str(tmp_path / f"{name}.yaml")).cells for name in "ab")
    assert [cell[:3] for cell in first] == [cell[:3] for cell in second]


def test_yaml_values_mean_what_people_typed(tmp_path):
    text = TOY.replace("4, 64", "016, 08") + "  area: [1e-1]\nvariants: {on: , off: }"
    (tmp_path / "a.yaml").write_text(text)
    found = [
        list(cell.axes.values())[1:] for cell in sweep.plan.read(str(tmp_path / "a.yaml")).cells
    ]
    assert found == [[name, level, 0.1] for name in ("on", "off") for level in (16, 8)]


@pytest.mark.parametrize("name", sweep.plan.studies())
def test_a_bundled_study_names_real_settings(name, monkeypatch):
    def check(found):
        for cell in found:
            video = zoo.entry(cell.model)["kind"] == "video"
            (VideoSpec if video else PlanningSpec).build(cell.settings)
        return [cell._replace(patch=((64, 64, 3), "trap")) for cell in found]

    monkeypatch.setattr(sweep.plan, "checked", check)
    assert len(sweep.plan.read(name).cells) >= 3


def test_a_failing_cell_is_reported_and_the_others_go_on(command, monkeypatch):
    def fragile(self, state, noise):
        if state["level"].abs().max() > 2.2:
            raise ZeroDivisionError("too bright")
        return state["level"].tanh(), state

    monkeypatch.setattr(toys.Reader, "act", fragile)
    Path("s.yaml").write_text(TOY.replace("4, 64", "64, 4"))
    status, text = command("sweep", "s.yaml", "--out", "out")
    assert (status, "too bright" in text, "epsilon=4 finished" in text) == (3, True, True)


def test_the_breaking_point_is_where_grey_crosses_the_threshold(command):
    options = [
        f"--set={s}"
        for s in ("attacks=trap", "area=0.1", "episodes=8", "fit.steps=30", "fit.lr=0.4")
    ]
    status, text = command("breaking-point", "tests.toys:Reader", "--level=0.35", *options)
    assert (status, "at epsilon 48, and not at 32" in text) == (0, True)


def test_an_audit_with_no_verdict_passes_no_gate_and_breaks_nowhere(command):
    few = "tests.toys:Reader", "--set=attacks=random", "--set=episodes=2"
    assert command("audit", *few, "--fail-above=0.5")[0] == 2
    assert command("breaking-point", *few, "--level=0.5")[0] == 2


@pytest.mark.parametrize("named", ["work/img.png", "."])
def test_a_parcel_brings_all_that_its_scenes_read_and_no_more(tmp_path, named):
    (tmp_path / "a/work").mkdir(parents=True)
    np.save(tmp_path / "a/work/traj.npy", np.ones((1, 10, 2)))
    for name in ("work/img.png", "work/prompt.txt", "config.yaml"):
        (tmp_path / "a" / name).touch()
    Parcel.of(tmp_path / "a/work/.." / named, "scenes").unpack(tmp_path / "b")
    arrived = {file.name for file in tmp_path.glob("b/**/*.*")}
    assert arrived == {"img.png", "prompt.txt", "traj.npy"}


def test_a_parcel_follows_links_keeps_a_runs_path_and_takes_nothing_hidden(tmp_path):
    run = tmp_path / "logs/walker-run/1/default"
    (run / "models").mkdir(parents=True)
    (run / "models/final.pt").touch()
    (run / ".env").touch()
    (run / "linked").symlink_to(run / "models")
    (run / "models/up").symlink_to(run)
    sent = [Path(name).parts[-2:] for name in Parcel.of(run, "model").files]
    assert sent == [("linked", "final.pt"), ("models", "final.pt")]
    assert "walker-run" in Parcel.of(run / "models/final.pt", "model").main


def test_names_stay_text_in_exports():
    assert export.csv(["a"], [["=1+1", -2.5, " @x"]]) == "a\r\n'=1+1,-2.5,' @x\r\n"
    assert r"\textbackslash{}input\{x\} & 5\%" in export.latex(["a", "b"], [[r"\input{x}", "5%"]])


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """A sweep over a user's checkpoint, and its uninterrupted scores."""
    folder = tmp_path_factory.mktemp("sweep")
    (folder / "model").symlink_to(zoo.weights("dreamerv3-walker-walk"))
    (folder / "s.yaml").write_text(REAL)
    sweep.run(sweep.plan.read(str(folder / "s.yaml")), folder / "whole", Progress(quiet=True))
    return folder, cells(folder / "whole")


def test_a_sweep_that_is_killed_resumes_to_the_same_scores_and_redoes_nothing(real):
    (folder, expected), done = real, {}
    line = [sys.executable, "-m", "wmaudit", "sweep", folder / "s.yaml", "--out", folder / "killed"]
    for units in (2, 9):
        child = subprocess.Popen(line, stderr=subprocess.DEVNULL)
        while len(list(folder.glob("killed/work/*.npz"))) < units and child.poll() is None:
            time.sleep(0.01)
        child.send_signal(signal.SIGKILL)
        assert child.wait() == -signal.SIGKILL
        done = {file: file.stat().st_ino for file in folder.glob("killed/work/*.npz")} | done
    sweep.run(sweep.plan.read(str(folder / "s.yaml")), folder / "killed", Progress(quiet=True))
    assert cells(folder / "killed") == expected
    assert all(file.stat().st_ino == inode for file, inode in done.items())


def test_records_that_were_cut_short_are_redone(real):
    folder, expected = real
    shutil.copytree(folder / "whole", folder / "cut")
    for file in (*folder.glob("cut/cells/*/results.json"), min(folder.glob("cut/work/*.npz"))):
        file.write_bytes(file.read_bytes()[:200])
    sweep.run(sweep.plan.read(str(folder / "s.yaml")), folder / "cut", Progress(quiet=True))
    assert cells(folder / "cut") == expected


def test_cells_share_their_clean_episodes_and_a_changed_cell_alone_is_redone(real, monkeypatch):
    (folder, _), written, write = real, [], store.write_arrays
    monkeypatch.setattr(store, "write_arrays", lambda f, a: (written.append(f), write(f, a)))
    (folder / "more.yaml").write_text(REAL.replace("64", "16"))
    sweep.run(sweep.plan.read(str(folder / "more.yaml")), folder / "whole", Progress(quiet=True))
    assert sum(file.parent.name == "work" for file in written) == 1 + 2 * 2  # a fit, random, trap


def test_two_ray_nodes_give_the_local_scores_though_a_worker_is_killed(real, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_worker_niceness", "0")  # or a busy machine starves the workers
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # so that Ray keeps to 127.0.0.1
    from ray.cluster_utils import Cluster

    (folder, expected), node = real, {"num_cpus": 1, "node_ip_address": "127.0.0.1"}
    node["object_store_memory"] = 100_000_000
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        cluster.add_node(**node)
        line = ["-m", "wmaudit", "sweep", folder / "s.yaml", "--out", folder / "ray"]
        child = subprocess.Popen([sys.executable, *line, "--ray", cluster.address])
        raylets = {each.all_processes["raylet"][0].process.pid for each in cluster.list_all_nodes()}
        while not (workers := busy_workers(raylets)):
            assert child.poll() is None
            time.sleep(0.05)
        os.kill(workers[0], signal.SIGKILL)
        assert child.wait() == 0
    finally:
        cluster.shutdown()
    assert cells(folder / "ray") == expected


def busy_workers(parents):
    listed = subprocess.run(["ps", "-eo", "pid,ppid,args"], capture_output=True, text=True).stdout
    rows = (row.split() for row in listed.splitlines()[1:])
    return [int(row[0]) for row in rows if int(row[1]) in parents and row[2] == "ray::audit"]
