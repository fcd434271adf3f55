"""A DreamerV3 checkpoint of SheepRL, with the config.yaml beside its `checkpoint` folder."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from wmaudit.core.errors import InputError
from wmaudit.core.weights import Weights
from wmaudit.planning.envs import Atari, EnvSettings
from wmaudit.planning.models.dreamerv3.agent import Settings
from wmaudit.planning.models.dreamerv3.network import DenseGRU, Dialect, Dreamer, Layer
from wmaudit.planning.models.dreamerv3.reading import Config, Parts, Run

NETWORKS = ("world_model", "actor", "critic")
HEADS = ("transition_model", "representation_model", "reward_model", "discount_model", "encoder")


def _model(weights: Weights, dialect: Dialect) -> Dreamer:
    parts = Parts(weights, r"world_model\.observation_model", layer_norm=True)

    def mlp(prefix: str, last: str | None = None, closed: bool = True) -> list[Layer]:
        """Layers count in threes: linear, norm, activation. The output has no norm after it."""
        prefix, depth = f"{prefix}._model", 0
        while f"{prefix}.{3 * depth + 1}.weight" in weights:
            depth += 1
        ends = [last or f"{prefix}.{3 * depth}"] * closed
        return parts.stack(lambda n: (f"{prefix}.{3 * n}", f"{prefix}.{3 * n + 1}"), *ends)

    rssm = "world_model.rssm"
    stacks = {
        "image": mlp("world_model.encoder.cnn_encoder.model.0", closed=False),
        "vector": mlp("world_model.encoder.mlp_encoder.model", closed=False),
        "prior": mlp(f"{rssm}.transition_model"),
        "posterior": mlp(f"{rssm}.representation_model"),
        "reward": mlp("world_model.reward_model"),
        "cont": mlp("world_model.continue_model"),
        "value": mlp("critic"),
        "actor": mlp("actor.model", "actor.mlp_heads.0"),
    }
    net = f"{rssm}.recurrent_model"
    entry = parts.layer(f"{net}.mlp._model.0", f"{net}.mlp._model.1")
    gates = parts.layer(f"{net}.rnn.linear", f"{net}.rnn.layer_norm", active=False)
    start = parts.take(f"{rssm}.initial_recurrent_state")
    parts.finish()
    return Dreamer(dialect, DenseGRU(entry, gates, deter_first=True), stacks, start)


def _task(config: Config) -> str | None:
    wrapper, name = config.get("env.wrapper._target_", ""), config.get("env.id", "")
    if wrapper.endswith("DMCWrapper"):
        domain, task = (config.get(f"env.wrapper.{key}_name", "") for key in ("domain", "task"))
        return f"dmc/{domain}-{task}"
    if wrapper.endswith("AtariPreprocessing"):
        return "atari/" + re.sub(r"^ALE/|(NoFrameskip)?-v\d$", "", name)
    return {"CrafterWrapper": "crafter", "make": f"gym/{name}"}.get(wrapper.rpartition(".")[2])


def _environment(config: Config, task: str) -> EnvSettings:
    repeat, atari = config.get("env.action_repeat", 1), None
    if task.startswith("atari/"):
        config.require("env.wrapper.terminal_on_life_loss", False)
        noops = config.get("env.wrapper.noop_max", 30)
        sticky = config.get("env.id", "")[-2:] != "v4"
        atari = Atari(0.25 * sticky, noops=(min(noops, 1), noops), opencv=True, palette_grey=True)
    return EnvSettings(
        task,
        repeat,
        camera=config.get("env.wrapper.camera_id", 0),
        rescale_actions=task.startswith("dmc/"),
        state="reward" if config.raw("algo.mlp_keys.encoder") == ["reward"] else "native",
        steps=max(config.get("env.max_episode_steps", 0), 0) * repeat or None,
        atari=atari,
    )


def _refuse_variants(config: Config) -> None:
    config.require("algo.name", "dreamer_v3")
    config.require("algo.world_model.decoupled_rssm", False)
    config.require("distribution.type", "auto", "scaled_normal", "discrete")
    config.require("algo.actor.action_clip", 1.0)
    config.require("algo.world_model.encoder.cnn_act", "torch.nn.SiLU")
    for network in ("actor", "critic", *(f"world_model.{head}" for head in HEADS)):
        config.require(f"algo.{network}.dense_act", "torch.nn.SiLU")
    for kind in ("cnn", "mlp"):
        config.require(f"algo.{kind}_layer_norm.kw.eps", 1e-3)
        if len(keys := config.get(f"algo.{kind}_keys.encoder", list[str]())) > 1:
            raise InputError(f"{config.file} has several {kind}_keys, {keys}; wmaudit runs one.")
    config.require("env.frame_stack", 1, -1, 0)
    config.require("env.mask_velocities", False)


def read(file: Path, content: Mapping[str, Any]) -> Run:
    beside = (folder / "config.yaml" for folder in file.absolute().parents[:2])
    config = Config(beside, "algo")
    if config.file is None:
        raise InputError(f"{file} is SheepRL's, and needs the config.yaml above its folder.")
    _refuse_variants(config)
    named = {
        f"{net}.{k}": v for net in NETWORKS for k, v in Weights.of(file, content.get(net)).items()
    }
    dialect = Dialect(
        unimix=config.get("algo.unimix", 0.01),
        actor_unimix=config.get("algo.unimix", 0.01),
        std_range=(config.get("algo.actor.min_std", 0.1), config.get("algo.actor.max_std", 1.0)),
        std_offset=config.get("algo.actor.init_std", 2.0),
    )
    settings = Settings(
        config.get("algo.world_model.discrete_size", 32),
        True,
        config.get("algo.horizon", 15),
        config.get("algo.gamma", 1 - 1 / 333),
    )
    model = _model(Weights(file, named), dialect)
    return Run("SheepRL", file, model, settings, _task(config), partial(_environment, config))
