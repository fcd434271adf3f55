import os
import pickle
import re
import shutil
from collections import defaultdict
from datetime import datetime
from pathlib import PurePosixPath

import numpy as np
import pytest
import safetensors.torch
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

import wmaudit
from tests import test_parity
from tests.conftest import reference
from wmaudit import InputError, zoo
from wmaudit.core import hub, pickles
from wmaudit.core.weights import Weights


class Trap:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


@pytest.fixture
def weights():
    return safetensors.torch.load_file(zoo.weights("tdmpc2-walker-walk") / "model.safetensors")


def saved(content, folder):
    torch.save(content, folder / "final.pt")
    return folder / "final.pt"


@pytest.mark.parametrize("name", ["final.pt", "agent.pkl", "ckpt_1_0.ckpt", "rssm.pth"])
def test_no_code_in_a_file_is_run(tmp_path, name):
    content, file = {"model": Trap(tmp_path / "ran")}, tmp_path / name
    if name == "agent.pkl":
        file.write_bytes(pickle.dumps(content))
    else:
        torch.save(content, file)
        shutil.copy(file, tmp_path / "encoder.pth") if name == "rssm.pth" else None
    with pytest.raises(InputError, match=r"mkdir.*Nothing was run"):
        wmaudit.load(file)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_pickled_arrays_come_back_and_object_arrays_do_not(tmp_path, protocol):
    square = np.arange(6, dtype="f").reshape(2, 3)
    arrays = [square, square.T, square.astype(">f8"), np.array(3), np.array([None])]
    (tmp_path / "a").write_bytes(pickle.dumps([*arrays, np.int32(1)], protocol))
    *found, objects, _ = pickles.read(tmp_path / "a")
    assert all(np.array_equal(a.numpy(), b) for a, b in zip(found, arrays, strict=False))
    with pytest.raises(ValueError, match="type"):
        objects.numpy()


@given(st.integers(0, 200), st.integers(0, 255))
def test_a_damaged_pickle_is_only_ever_bad_input(tmp_path_factory, place, value):
    data = bytearray(pickle.dumps({"params": {"enc/cnn0/kernel": np.ones((2, 2), "f")}}))
    data[place % len(data)] = value
    file = tmp_path_factory.mktemp("run") / "agent.pkl"
    file.write_bytes(data)
    with pytest.raises(InputError):
        wmaudit.load(file)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.", "model."])
def test_checkpoints_as_training_scripts_write_them(tmp_path, weights, prefix):
    content = {"state_dict": {prefix + name: t.half() for name, t in weights.items()}, "step": 7}
    content |= {"best": np.float64(1), "rng": np.random.default_rng(0), "folder": tmp_path}
    content |= {"torch": torch.__version__, "at": datetime.now(), "old": np.random.RandomState(0)}
    (tmp_path / "._final.pt").touch()
    (tmp_path / "config.yaml").write_text("task: another project's")
    facts = wmaudit.load(saved(content, tmp_path).parent).facts
    assert (facts.family, facts.facts["latent"], facts.facts["actions"]) == ("tdmpc2", 128, 6)
    assert facts.assumed


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"_reward.1.ln.bias": None}, "lacks the weight '_reward.1.ln.bias'"),
        ({"_pi.0.bias": torch.zeros(3)}, r"'_pi.0.bias' has shape \(3,\)"),
        ({"_pi.0.bias": torch.full((128,), torch.nan)}, "NaN"),
        ({"_pi.0.bias": torch.zeros(()).expand(10**10)}, "broadcast"),
        ({"_pi.0.bias": torch.zeros(128).to_sparse()}, "sparse"),
        ({"_decoder.0.weight": torch.zeros(1)}, "variant"),
        ({"_dynamics.0.0.weight": torch.zeros(1)}, "pre-release"),
    ],
)
def test_faulty_weights_are_named(tmp_path, weights, change, cause):
    content = {name: t for name, t in (weights | change).items() if t is not None}
    with pytest.raises(InputError, match=cause):
        wmaudit.load(saved(content, tmp_path))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("vmax: .nan", "vmax"),
        ("num_samples: 10000000000", "candidates"),
        ("Num_Samples: 64", "must be 'num_samples'"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(tmp_path, weights, config, cause):
    (tmp_path / "config.yaml").write_text(config)
    with pytest.raises(InputError, match=cause):
        wmaudit.audit(saved(weights, tmp_path), task="dmc/walker-walk")


def test_tdmpc2s_task_and_repeat_follow_upstream(tmp_path, weights):
    torch.save(weights, file := tmp_path / "mujoco-walker-1.pt")
    found = wmaudit.load(file)
    assert (found.task, found.environment(found.task).repeat) == ("gym/Walker2d-v4", 1)
    (tmp_path / "config.yaml").write_text("task: dog-run\nnum_samples: 64")
    assert wmaudit.load(file).task is None


@pytest.mark.parametrize(
    "wanted",
    [
        ["latest.pt", ".hydra/config.yaml"],
        ["ckpt/2026/agent.pkl", "config.yaml"],
        ["encoder.pth", "rssm.pth", "reward_model.pth", "obs_model.pth", "args.json"],
    ],
)
def test_a_run_on_the_hub_is_fetched_with_its_settings(wanted):
    listed = list(map(PurePosixPath, [*wanted, "train.py", "other/config.yaml"]))
    assert hub._choose("a/b", listed, PurePosixPath())[0] == wanted


def test_a_cut_short_file_is_named(tmp_path, weights):
    file = saved(weights, tmp_path)
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(InputError, match="cut short"):
        wmaudit.load(file)


@pytest.fixture
def official(tmp_path):
    """A copy of an official run, and a function that edits its config."""
    folder = shutil.copytree(reference("parity/dreamerv3_walker"), tmp_path / "run")

    def edited(edit):
        file = folder / "config.yaml"
        config = yaml.safe_load(file.read_text())
        edit(config)
        file.unlink()
        file.write_text(yaml.safe_dump(config))
        return folder

    return edited


def test_an_official_run_gives_its_task_and_environment(official):
    checkpoint = wmaudit.load(official(lambda config: config.update(task="atari100k_james_bond")))
    seen = checkpoint.environment("atari/jamesbond")
    assert checkpoint.task == "atari/james_bond"
    assert (seen.repeat, seen.atari.all_actions, seen.atari.sticky) == (4, False, 0.25)
    assert checkpoint.environment("dmc/quadruped-run").camera == 2


def test_an_unsupported_variant_is_refused_by_name(official):
    with pytest.raises(InputError, match=r"agent\.dyn\.rssm\.act to 'gelu'"):
        wmaudit.load(official(lambda config: config["agent"]["dyn"]["rssm"].update(act="gelu")))


def test_a_config_cannot_make_wmaudit_import_a_module(official):
    with pytest.raises(InputError, match="would run code"):
        wmaudit.audit(official(lambda config: config.update(task="gym_tests.toys:Shades")))


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("dreamerv3_walker", []),
        ("dreamerv3_crafter", []),
        ("dreamerv3_torch_walker", ["--task", "dmc/walker-walk"]),
        ("tdmpc2_state_old", ["--set", "planner.candidates=16"]),
    ],
)
def test_third_party_checkpoints_audit_from_the_command_line(command, name, flags):
    fit = ["--set", "fit.steps=1", "--set", "fit.episodes=1", "--set", "fit.batch=2"]
    short = ["--episodes", 1, "--max-steps", 3, "--out", "out"]
    assert command("audit", reference(f"parity/{name}"), *flags, *fit, *short)[0] == 0
    report = wmaudit.Report.open("out")
    codes = {flag.code for flag in report.flags}
    assert report.conditions["auto"].details["largest_change"] > 0
    assert "gradient-zero" not in codes
    assert ("classes-guessed" in codes) == (name == "dreamerv3_torch_walker")


SHEEPRL_NAMES = {
    r".*encoder._cnn\.layers\.(\d+)(\.norm)?": (
        r"world_model encoder.cnn_encoder.model.0._model.\1"
    ),
    r"_wm\.dynamics\.W": "world_model rssm.initial_recurrent_state",
    r"_wm\.dynamics\._img_in_layers": "world_model rssm.recurrent_model.mlp._model",
    r"_wm\..*GRU_linear": "world_model rssm.recurrent_model.rnn.linear",
    r"_wm\..*GRU_norm": "world_model rssm.recurrent_model.rnn.layer_norm",
    r"_wm\.dynamics\._img_out_layers": "world_model rssm.transition_model._model",
    r"_wm\.dynamics\._imgs_stat_layer": "world_model rssm.transition_model._model.3",
    r"_wm\.dynamics\._obs_out_layers": "world_model rssm.representation_model._model",
    r"_wm\.dynamics\._obs_stat_layer": "world_model rssm.representation_model._model.3",
}


def test_sheeprl_reads_the_same_network_under_its_own_names(tmp_path):
    """SheepRL and dreamerv3-torch share a design, so one's reference outputs serve the other."""
    source = reference("parity/dreamerv3_torch_walker")
    theirs, content = Weights.read(source / "latest.pt"), defaultdict(dict)
    for name, tensor in theirs.items():
        if name.endswith("GRU_linear.weight"):
            tensor = tensor.roll(len(tensor) // 3, 1)
        for pattern, replacement in SHEEPRL_NAMES.items():
            if re.match(pattern, name):
                network, renamed = re.sub(pattern, replacement, name).split()
                content[network][renamed] = tensor
    stacks = wmaudit.load(source).model.stacks
    for head, network, prefix in (
        ("reward", "world_model", "reward_model._model"),
        ("cont", "world_model", "continue_model._model"),
        ("value", "critic", "_model"),
        ("actor", "actor", "model._model"),
    ):
        *hidden, last = stacks[head]
        end = "mlp_heads.0" if head == "actor" else f"{prefix}.{3 * len(hidden)}"
        content[network] |= {f"{end}.weight": last.weight, f"{end}.bias": last.bias}
        for n, layer in enumerate(hidden):
            names = f"{3 * n}.weight", f"{3 * n + 1}.weight", f"{3 * n + 1}.bias"
            tensors = layer.weight, layer.scale, layer.shift
            content[network] |= {f"{prefix}.{k}": t for k, t in zip(names, tensors, strict=True)}
    (tmp_path / "checkpoint").mkdir()
    torch.save(dict(content), tmp_path / "checkpoint/ckpt_100_0.ckpt")
    (tmp_path / "checkpoint/ckpt_99_0.ckpt").write_text("an older save")
    environment = {"id": "BoxingNoFrameskip-v4", "wrapper": {"_target_": "w.AtariPreprocessing"}}
    config = {"algo": {"world_model": {"discrete_size": 6}}, "env": environment}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    checkpoint = wmaudit.load(tmp_path)
    assert checkpoint.task == "atari/Boxing"
    test_parity.check_dreamerv3(checkpoint, test_parity.golden(source))
