"""A bundled DreamerV3 agent: a tutor, a student on pixels, then a run folder."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import yaml

from wmaudit.core import files
from wmaudit.core.errors import require_extra
from wmaudit.planning import envs
from wmaudit.planning.models.dreamerv3 import official
from wmaudit.zoo.recipes.dreamerv3_losses import CLASSES, HORIZON
from wmaudit.zoo.recipes.dreamerv3_student import Lessons, train_student

CHANNELS, KERNEL, DETER, BLOCKS, STOCH, UNITS, BINS = (3, 16, 32, 48, 64), 4, 256, 4, 512, 128, 255


def untrained(actions: int, discrete: bool) -> dict[str, torch.Tensor]:
    """Parameters under the official code's names. The two-hot heads start at zero, as there."""
    block, latent = DETER // BLOCKS, DETER + STOCH
    normed: dict[str, tuple[int, ...]] = {
        **{f"enc/cnn{n}": (CHANNELS[n + 1], CHANNELS[n], KERNEL, KERNEL) for n in range(4)},
        **{f"dyn/dynin{n}": (UNITS, size) for n, size in enumerate((DETER, STOCH, actions))},
        "dyn/dynhid0": (BLOCKS, block + 3 * UNITS, block),
        "dyn/obs0": (2 * UNITS, DETER + 16 * CHANNELS[-1]),
        "dyn/prior0": (2 * UNITS, DETER),
        **{f"{head}/mlp/linear0": (UNITS, latent) for head in ("rew", "con", "val")},
        "val/mlp/linear1": (UNITS, UNITS),
        "pol/mlp/linear0": (2 * UNITS, latent),
        "pol/mlp/linear1": (UNITS, 2 * UNITS),
    }
    plain: dict[str, tuple[int, ...]] = {
        "dyn/dyngru": (BLOCKS, block, 3 * block),
        **{f"dyn/{name}logit": (STOCH, 2 * UNITS) for name in ("obs", "prior")},
        **{f"{head}/head/logits": (BINS, UNITS) for head in ("rew", "val")},
        "con/head/logit": (1, UNITS),
    }
    for part in ("logits",) if discrete else ("mean", "stddev"):
        plain[f"pol/head/action/{part}"] = actions, UNITS
    tensors = {}
    for name, shape in (normed | plain).items():
        blocked, weight = len(shape) == 3, torch.randn(shape)
        inputs, outputs = (
            (shape[1], BLOCKS * shape[2]) if blocked else (weight[0].numel(), shape[0])
        )
        tensors[f"{name}.weight"] = weight * (outputs != BINS) / inputs**0.5
        tensors[f"{name}.bias"] = torch.zeros(outputs)
        if name in normed:
            norm = name.replace("linear", "norm") if "linear" in name else f"{name}norm"
            tensors[f"{norm}.weight"] = torch.ones(outputs)
    return tensors


def write_run(folder: Path, task: str, tensors: dict[str, torch.Tensor]) -> None:
    agent = {
        "dyn": {"rssm": {"classes": CLASSES}},
        "enc": {"simple": {"strided": True}},
        "contdisc": False,
        "horizon": HORIZON,
    }
    name = task.replace("atari", "atari100k").replace("/", "_").replace("-", "_")
    config = {"task": name, "agent": agent, "env": {"dmc": {"repeat": 2, "shadows": False}}}
    files.write(folder / "config.yaml", yaml.safe_dump(config).encode())
    halves = {name: tensor.detach().half().contiguous() for name, tensor in tensors.items()}
    files.write(folder / official.EXPORT, safetensors.torch.save(halves))


def train(folder: Path, task: str, tutor: str, teacher_rounds: int, **lessons: Any) -> None:
    require_extra(envs.EXTRAS[task.partition("/")[0]])
    probe = envs.make(envs.EnvSettings(task))
    torch.manual_seed(0)
    write_run(folder / "state", task, untrained(probe.actions, probe.discrete))
    probe.close()
    run = official.read(folder / "state" / official.EXPORT)
    # The layers take these tensors over, so that training them keeps their names.
    weights = official.read_weights(run.file)
    weights.update({name: tensor.float() for name, tensor in weights.items()})
    model, settings = official.assemble(weights, run.model.dialect), run.environment(task)
    teach = import_module(f"{__package__}.tutors.{tutor}").train
    teacher = teach(settings, teacher_rounds, folder / "state" / "teacher.pt")
    train_student(model, settings, teacher, Lessons(**lessons), folder / "state" / "student.pt")
    for part in () if model.discrete else ("weight", "bias"):  # these two were joined into one
        halves = model.get_parameter(f"stacks.actor.2.{part}").chunk(2)
        for name, half in zip(("mean", "stddev"), halves, strict=True):
            weights[f"pol/head/action/{name}.{part}"] = half
    write_run(folder, task, weights)
