"""The recipes at a tiny size: what they write must load, and resuming must change nothing."""

import pytest
import torch

import wmaudit
from wmaudit import zoo
from wmaudit.zoo.recipes import dreamerv3_student, svd, tdmpc2_student, teacher
from wmaudit.zoo.recipes.tutors import pong

TINY = {
    teacher: {"ENVS": 4, "DECISIONS": 6, "UPDATES": 2, "RESTART": 1, "MODEL_ROUNDS": 1},
    tdmpc2_student: {"DECISIONS": 4, "FIRST_EPISODES": 2, "EPISODES": 2, "UPDATES": 2, "PAIRS": 2},
    dreamerv3_student: {"ENVS": 2, "BATCH": 2, "LENGTH": 3, "UPDATES": 2},
    pong: {"ENVS": 2, "DECISIONS": 6, "UPDATES": 2},
    svd: {"CLIPS": 2, "UPDATES": 1, "BATCH": 2, "DECODER_ROUNDS": 1},
}


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    for module, sizes in TINY.items():
        for name, size in sizes.items():
            monkeypatch.setattr(module, name, size)
    entry = zoo.entry

    def shortened(name):
        recipe = {k: 2 if k.endswith("rounds") else v for k, v in entry(name)["recipe"].items()}
        recipe |= {"episodes": 2, "decisions": 5} if "episodes" in recipe else {}
        return entry(name) | {"recipe": recipe}

    monkeypatch.setattr(zoo, "entry", shortened)
    with torch.compiler.set_stance("force_eager"):
        yield
    torch.set_flush_denormal(False)


@pytest.mark.parametrize("name", ["tdmpc2-cheetah-run", "dreamerv3-pong", "draganything-small"])
def test_a_recipe_builds_the_bundled_architecture_and_resumes_exactly(command, monkeypatch, name):
    assert command("train", name, "--out", "whole")[0] == 0
    real, saves = torch.save, []

    def save(*arguments):
        saves.append(None)
        if len(saves) % 2 == 0:
            raise OSError("No space left on device")
        real(*arguments)

    monkeypatch.setattr(torch, "save", save)
    while command("train", name, "--out", "resumed")[0]:
        assert len(saves) < 20
    whole, resumed, bundled = (wmaudit.load(each).facts for each in ("whole", "resumed", name))
    assert len(saves) > 4
    assert whole.digest == resumed.digest != bundled.digest
    assert whole.facts | {"controls": None} == bundled.facts | {"controls": None}


@pytest.mark.parametrize("name", ["dreamerv3-walker-walk", "dreamerv3-crafter"])
def test_every_trained_dreamer_weight_reaches_the_exported_file(command, name):
    assert command("train", name, "--out", "out")[0] == 0
    trained = torch.load("out/state/student.pt")["both"]
    for key, exported in wmaudit.load("out").model.state_dict().items():
        assert torch.equal(exported, trained[f"0.{key}"].half().float())
