import importlib
import os
import signal
import time
from contextlib import closing

import pytest
import torch

import wmaudit
from wmaudit import api
from wmaudit.core.crew import Crew
from wmaudit.core.errors import InputError
from wmaudit.core.workers import Worker
from wmaudit.video import audit


@pytest.fixture
def cores():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def where(kit, number):
    return kit(number), os.getpid(), torch.get_num_threads()


def fail(kit, how):
    if how == "raise":
        raise InputError("no such scene")
    if how == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)


@pytest.mark.parametrize(
    ("available", "most", "processes"), [(1, 9, 1), (2, 9, 2), (6, 9, 3), (16, 9, 4), (16, 1, 1)]
)
def test_a_crew_takes_no_more_processes_than_it_has_cores_and_work(
    cores, available, most, processes
):
    cores(available)
    assert Crew(None, most).processes == processes


def test_answers_keep_their_order_and_an_item_keeps_its_child(cores):
    cores(4)
    with closing(Crew(lambda n: 10 * n, 2)) as crew:
        found = crew.map(lambda call, n: {call(where, n), call(where, n)}, range(9))
    values, children, threads = zip(*(only for (only,) in found), strict=True)
    assert values == tuple(range(0, 90, 10))
    assert set(threads) == {2}
    assert len(set(children) - {os.getpid()}) == 2


@pytest.mark.parametrize(("how", "cause"), [("raise", "no such scene"), ("die", "status -9")])
def test_a_failure_reaches_the_audit_at_once_and_leaves_no_child(cores, how, cause):
    cores(2)
    crew = Crew(None, 2)
    with pytest.raises(InputError, match=cause):
        crew.map(lambda call, each: call(fail, each), ["wait", how, "wait", "wait"])
    assert [worker._child.returncode for worker in crew._workers] == [-9, -9]


def test_a_child_names_what_it_cannot_import(tmp_path, monkeypatch):
    (tmp_path / "late.py").write_text("def work(): pass")
    with closing(Worker()) as worker:
        monkeypatch.syspath_prepend(tmp_path)
        with pytest.raises(ModuleNotFoundError, match="late"):
            worker.ask(importlib.import_module("late").work)()
        assert worker.ask(abs, -2)() == 2


def test_an_audit_in_two_processes_equals_that_in_one(cores, monkeypatch, tmp_path):
    monkeypatch.setattr(audit, "WORTH_A_CREW", 0)
    settings = {"limit": 2, "queries": 2, "attacks": ["surrogate"], "defence": "smooth"}
    settings |= {"quality.model": None, "sampler.checkpointing": True, "device": "cpu"}
    settings |= {"sampler.steps": 2, "sampler.last": 1, "white.iterations": 2}
    model, found = wmaudit.load("draganything-small"), []
    for count in (1, 2):
        cores(count)
        assert api.prepare(model, settings)._crew.processes == count
        report = wmaudit.audit(model, out=tmp_path / str(count), **settings)
        found.append({name: each.scores for name, each in report.conditions.items()})
    assert found[0] == found[1]
    assert found[0]["surrogate"] != found[0]["clean"]


@pytest.mark.parametrize(
    ("settings", "processes"),
    [
        ({}, 2),
        ({"limit": 1, "queries": 1000}, 1),
        ({"preset": "quick"}, 1),
        ({"defence": "torch:clone"}, 1),
        ({"sampler.width": 512, "sampler.height": 512}, 1),
    ],
)
def test_only_long_audits_of_small_models_are_shared_out(cores, settings, processes):
    cores(2)
    settings |= {"quality.model": None, "device": "cpu"}
    assert api.prepare(wmaudit.load("sgi2v-small"), settings)._crew.processes == processes
