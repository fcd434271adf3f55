"""A run folder of danijar/dreamerv3 (since December 2024), read without JAX."""

from __future__ import annotations

import re
import zipfile
from functools import partial
from pathlib import Path

import torch

from wmaudit.core import pickles
from wmaudit.core.errors import InputError
from wmaudit.core.weights import Weights
from wmaudit.planning.envs import Atari, EnvSettings
from wmaudit.planning.models.dreamerv3.agent import Settings
from wmaudit.planning.models.dreamerv3.network import BlockGRU, Dialect, Dreamer, Layer
from wmaudit.planning.models.dreamerv3.reading import Config, Parts, Run, camera, task_name

EXPORT = "agent.safetensors"  # the same parameters in PyTorch's layouts, as the bundled agents are
FILES = ("agent.pkl", "checkpoint.pkl", "checkpoint.ckpt", EXPORT)
UNUSED = r"(opt|dec|slowval|slowval_count|retnorm|advnorm)/"
NETWORKS = ("dyn.rssm", "enc.simple", "rewhead", "conhead", "value", "policy")


def find(path: Path) -> Path | None:
    """From the run folder, its `ckpt` folder, one save in that, or the file."""
    if path.is_file():
        pickled = path.suffix == ".pkl" and not zipfile.is_zipfile(path)  # as torch.save writes
        return path if pickled or path.name in FILES else None
    for latest in (path / "ckpt" / "latest", path / "latest"):
        if latest.is_file():
            with latest.open(errors="replace") as stream:
                save = latest.parent / Path(stream.read(200).strip()).name
            if not (save / FILES[0]).is_file():
                raise InputError(f"{latest} names a save with no {FILES[0]}. Name a save's folder.")
            return save / FILES[0]
    return next((path / name for name in FILES if (path / name).is_file()), None)


def read_weights(file: Path) -> Weights:
    """Under PyTorch's names and layouts."""
    if file.name == EXPORT:
        return Weights.read(file)
    content, tensors = pickles.read(file), {}
    try:
        content = content.get("agent", content)
        arrays = content.get("params", content)
        if old := any(name.startswith("agent/") for name in arrays):
            arrays = {}
        for name in [name for name in arrays if not re.match(UNUSED, name)]:
            tensor = torch.from_numpy(arrays.pop(name).numpy().astype("float32"))
            module, _, part = name.rpartition("/")
            if part == "kernel" and tensor.ndim in (2, 4):
                tensor = tensor.T if tensor.ndim == 2 else tensor.permute(3, 2, 0, 1)
            tensors[f"{module}.{'weight' if part in ('kernel', 'scale') else part}"] = tensor
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{file} does not hold a DreamerV3 agent's arrays ({error}).") from None
    if old:
        raise InputError(
            f"{file} is from DreamerV3's 2023 or April 2024 code, another architecture."
        )
    return Weights(file, tensors)


def assemble(weights: Weights, dialect: Dialect) -> Dreamer:
    parts = Parts(weights, UNUSED, layer_norm=False)

    def numbered(name: str, *last: str) -> list[Layer]:
        return parts.stack(lambda n: (f"{name}{n}", f"{name}{n}norm"), *last)

    def head(name: str, *last: str) -> list[Layer]:
        ends = (f"{name}/head/{end}" for end in last)
        return parts.stack(lambda n: (f"{name}/mlp/linear{n}", f"{name}/mlp/norm{n}"), *ends)

    outputs = {n.split("/", 2)[2].partition(".")[0] for n in weights if n.startswith("pol/head/")}
    if len({name.partition("/")[0] for name in outputs}) > 1:
        raise InputError(f"{weights.source} has several action keys, which wmaudit cannot run.")
    stacks = {
        "image": numbered("enc/cnn"),
        "vector": numbered("enc/mlp"),
        "prior": numbered("dyn/prior", "dyn/priorlogit"),
        "posterior": numbered("dyn/obs", "dyn/obslogit"),
        "reward": head("rew", "logits"),
        "cont": head("con", "logit"),
        "value": head("val", "logits"),
        "actor": head("pol", *sorted(outputs or ["action/mean"])),
    }
    inputs = [parts.layer(f"dyn/dynin{n}", f"dyn/dynin{n}norm") for n in range(3)]
    cell = BlockGRU(inputs, numbered("dyn/dynhid"), parts.layer("dyn/dyngru"))
    parts.finish()
    return Dreamer(dialect, cell, stacks)


def atari(config: Config, section: str, small: bool) -> Atari:
    """For this code and r2dreamer. `small` says whether the defaults are Atari100k's.

    Both set the stickiness after loading the game, when ALE no longer reads it. So whatever the
    config says, the agent was trained with ALE's default of 0.25.
    """
    for name, value in {"lives": "unused", "autostart": False, "clip_reward": False}.items():
        config.require(f"{section}.{name}", value)
    config.require(f"{section}.aggregate", "max")
    config.require(f"{section}.pooling", 2)
    return Atari(
        sticky=0.25,
        all_actions=config.get(f"{section}.actions", "needed" if small else "all") == "all",
        noops=(0, config.get(f"{section}.noops", 30)),
        opencv=config.get(f"{section}.resize", "pillow") == "opencv",
    )


def _environment(config: Config, task: str) -> EnvSettings:
    if task.startswith("atari/"):
        small = config.get("task", "").startswith("atari100k")
        section = "env.atari100k" if small else "env.atari"
        repeat = config.get(f"{section}.repeat", 4)
        return EnvSettings(task, repeat, atari=atari(config, section, small))
    if not task.startswith("dmc/"):
        return EnvSettings(task, 1, state="sorted")
    chosen = config.get("env.dmc.camera", -1)
    chosen = camera(task, quadruped=2) if chosen < 0 else chosen
    repeat, shadows = config.get("env.dmc.repeat", 1), config.get("env.dmc.shadows", True)
    return EnvSettings(task, repeat, camera=chosen, shadows=shadows, state="sorted")


def read(file: Path) -> Run:
    weights = read_weights(file)
    beside = (folder / "config.yaml" for folder in file.absolute().parents[:3])
    config = Config(beside, "agent", "env")
    for network in NETWORKS:
        config.require(f"agent.{network}.act", "silu")
        config.require(f"agent.{network}.norm", "rms")
    for name, value in {
        "dyn.rssm.absolute": False,
        "enc.simple.outer": False,
        "policy_dist_cont": "bounded_normal",
        "policy_dist_disc": "categorical",
        "valnorm.impl": "none",
        "rewhead.output": "symexp_twohot",
        "value.output": "symexp_twohot",
    }.items():
        config.require(f"agent.{name}", value)
    discount = 1 - 1 / max(config.get("agent.horizon", 333), 2)
    dialect = Dialect(
        official=True,
        raw_bins=True,
        pooled=not config.get("agent.enc.simple.strided", False),
        symlog_vector=config.get("agent.enc.simple.symlog", True),
        unimix=config.get("agent.dyn.rssm.unimix", 0.01),
        actor_unimix=0.0,  # the configured value never reaches the categorical head
        std_range=(config.get("agent.policy.minstd", 0.1), config.get("agent.policy.maxstd", 1.0)),
        continue_scale=1 / discount if config.get("agent.contdisc", True) else 1.0,
    )
    model = assemble(weights, dialect)
    classes = config.get("agent.dyn.rssm.classes", model.stoch // 32 * (model.stoch % 32 == 0))
    settings = Settings(classes or None, True, config.get("agent.imag_length", 15), discount)
    assumed = {} if config.file else {"every setting": "upstream's defaults (no config.yaml)"}
    task = task_name(config.get("task", ""))
    return Run("official", file, model, settings, task, partial(_environment, config), assumed)
