"""latest.pt of NM512/r2dreamer and of NM512/dreamerv3-torch."""

from __future__ import annotations

from functools import partial

from wmaudit.core.errors import InputError
from wmaudit.core.weights import Weights
from wmaudit.planning.envs import Atari, EnvSettings
from wmaudit.planning.models.dreamerv3 import official
from wmaudit.planning.models.dreamerv3.agent import Settings
from wmaudit.planning.models.dreamerv3.network import BlockGRU, DenseGRU, Dialect, Dreamer, Layer
from wmaudit.planning.models.dreamerv3.reading import Config, Parts, Run, camera, task_name

R2_UNUSED = r"_frozen_|_slow_value|_ema_|return_ema|prj\.|decoder\.|(obs|feat)_proj|_prototypes"
TORCH_UNUSED = (
    r"_wm\.heads\.decoder|_expl_behavior|_task_behavior\.(_world_model|_slow_value|ema_vals)"
)


def _r2_model(weights: Weights, dialect: Dialect) -> Dreamer:
    blocks = {name: t.permute(2, 1, 0) for name, t in weights.items() if t.ndim == 3}
    parts = Parts(Weights(weights.source, weights | blocks), R2_UNUSED, layer_norm=False)

    def mlp(prefix: str, *last: str) -> list[Layer]:
        return parts.stack(lambda n: (f"{prefix}_linear{n}", f"{prefix}_norm{n}"), *last)

    def latent(prefix: str) -> list[Layer]:
        return parts.stack(lambda n: (f"{prefix}_{n}", f"{prefix}_n_{n}"), f"{prefix}_logit")

    cnn, net = "encoder.encoders.0.layers", "rssm._deter_net"
    image = parts.stack(lambda n: (f"{cnn}.{4 * n}", f"{cnn}.{4 * n + 2}"))
    stacks = {
        "image": image,
        "vector": mlp(f"encoder.encoders.{int(bool(image))}.layers.mlp_encoder"),
        "prior": latent("rssm._img_net.img_net"),
        "posterior": latent("rssm._obs_net.obs_net"),
    }
    for name in ("reward", "cont", "value", "actor"):
        stacks[name] = mlp(f"{name}.mlp.layers.{name}", f"{name}.last")
    cell = BlockGRU(
        [parts.layer(f"{net}._dyn_in{n}.0", f"{net}._dyn_in{n}.1") for n in range(3)],
        parts.stack(lambda n: (f"{net}._dyn_hid.dyn_hid_{n}", f"{net}._dyn_hid.norm_{n}")),
        parts.layer(f"{net}._dyn_gru"),
    )
    parts.finish()
    return Dreamer(dialect, cell, stacks)


def _usual_repeat(task: str) -> int:
    return {"dmc": 2, "atari": 4}.get(task.partition("/")[0], 1)


def _r2_environment(config: Config, task: str) -> EnvSettings:
    repeat, atari = config.get("env.action_repeat", _usual_repeat(task)), task.startswith("atari/")
    return EnvSettings(
        task,
        repeat,
        camera=camera(task, quadruped=2, fish=3),
        state="sorted",
        steps=config.get("env.time_limit", 108_000 if atari else 1000),
        atari=official.atari(config, "env", small=True) if atari else None,
    )


def read_r2dreamer(weights: Weights) -> Run:
    file = weights.source
    beside = file.parent / ".hydra" / "config.yaml", file.parent / "config.yaml"
    config = Config(beside, "model", "env")
    for network in ("rssm", "encoder.cnn", "encoder.mlp", "reward", "cont", "actor", "critic"):
        config.require(f"model.{network}.act", "SiLU")
    config.require("model.encoder.mlp_keys", "$^", ".*")
    config.require("model.actor.dist.cont.name", "bounded_normal")
    config.require("model.actor.dist.disc.name", "onehot")
    for head in ("reward", "cont", "actor", "critic"):
        config.require(f"model.{head}.symlog_inputs", False)
    gaussian = "model.actor.dist.cont"
    dialect = Dialect(
        raw_bins=True,
        pooled=True,
        symlog_vector=config.get("model.encoder.mlp.symlog_inputs", True),
        unimix=config.get("model.rssm.unimix_ratio", 0.01),
        actor_unimix=config.get("model.actor.dist.disc.unimix_ratio", 0.01),
        std_range=(config.get(f"{gaussian}.min_std", 0.1), config.get(f"{gaussian}.max_std", 1.0)),
    )
    model = _r2_model(weights, dialect)
    classes = config.get("model.rssm.discrete", model.stoch // 32 * (model.stoch % 32 == 0))
    discount = 1 - 1 / max(config.get("model.horizon", 333), 2)
    settings = Settings(classes or None, False, config.get("model.imag_horizon", 15), discount)
    assumed = {} if config.file else {"every setting": "r2dreamer's defaults (no config.yaml)"}
    task = task_name(config.get("env.task", ""))
    return Run("r2dreamer", file, model, settings, task, partial(_r2_environment, config), assumed)


def _torch_model(weights: Weights) -> Dreamer:
    parts, cnn = Parts(weights, TORCH_UNUSED, layer_norm=True), "_wm.encoder._cnn.layers"
    net = "_wm.dynamics"

    def mlp(prefix: str, name: str, *last: str) -> list[Layer]:
        layers, ends = f"{prefix}.layers.{name}", (f"{prefix}.{end}" for end in last)
        return parts.stack(lambda n: (f"{layers}_linear{n}", f"{layers}_norm{n}"), *ends)

    def entry(name: str) -> Layer:
        return parts.layer(f"{net}._{name}_layers.0", f"{net}._{name}_layers.1")

    spread = ["std_layer"] * ("_task_behavior.actor.std_layer.weight" in weights)
    stacks = {
        "image": parts.stack(lambda n: (f"{cnn}.{3 * n}", f"{cnn}.{3 * n + 1}.norm")),
        "vector": mlp("_wm.encoder._mlp", "Encoder"),
        "prior": [entry("img_out"), parts.layer(f"{net}._imgs_stat_layer")],
        "posterior": [entry("obs_out"), parts.layer(f"{net}._obs_stat_layer")],
        "reward": mlp("_wm.heads.reward", "Reward", "mean_layer"),
        "cont": mlp("_wm.heads.cont", "Cont", "mean_layer"),
        "value": mlp("_task_behavior.value", "Value", "mean_layer"),
        "actor": mlp("_task_behavior.actor", "Actor", "mean_layer", *spread),
    }
    gru = f"{net}._cell.layers.GRU"
    gates = parts.layer(f"{gru}_linear", f"{gru}_norm", active=False)
    cell = DenseGRU(entry("img_in"), gates, deter_first=False)
    start = parts.take(f"{net}.W") if f"{net}.W" in weights else None
    parts.finish()
    model = Dreamer(Dialect(), cell, stacks, start)
    if model.actions < 1:
        raise InputError(
            f"{weights.source} has Gaussian latents (dyn_discrete 0); none can be run."
        )
    return model


def _torch_environment(task: str) -> EnvSettings:
    atari = task.startswith("atari/")
    return EnvSettings(
        task,
        _usual_repeat(task),
        camera=camera(task, quadruped=2),
        state="sorted",
        steps=108_000 if atari else 1000,
        atari=Atari(noops=(0, 29), opencv=True) if atari else None,
    )


def read_dreamerv3_torch(weights: Weights) -> Run:
    model = _torch_model(weights)
    settings = Settings(32 if model.stoch == 32 * 32 else None, False, discount=0.997)
    assumed = {
        "activation, unimix, actor, latent classes": "dreamerv3-torch's defaults (it saves none)",
        "action repeat, episode length, preprocessing": "its defaults for the task's suite",
    }
    return Run(
        "dreamerv3-torch", weights.source, model, settings, None, _torch_environment, assumed
    )
