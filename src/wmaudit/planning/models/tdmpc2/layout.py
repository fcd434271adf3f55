"""From the weights in a TD-MPC2 file, in either layout, to a single-task world model."""

from __future__ import annotations

import re
from typing import Any

import torch

from wmaudit.core.errors import InputError
from wmaudit.core.weights import Weights
from wmaudit.planning.models.tdmpc2.network import Architecture, WorldModel

OLD_Q_PARTS = ("weight", "bias", "ln.weight", "ln.bias")
TRAINING_ONLY = ("_target_Qs", "_detach_Qs")
EMBEDDING, MASKS = "_task_emb.weight", "_action_masks"


def recognise(weights: Weights) -> bool:
    return any(name.startswith(("_dynamics.", "_Qs.")) for name in weights)


def is_old(weights: Weights) -> bool:
    return any(re.fullmatch(r"_Qs\.params\.\d+", name) for name in weights)


def modernise(weights: Weights) -> Weights:
    """The weights that acting needs, under the current layout's names."""
    if "_dynamics.0.0.weight" in weights or not any(".ln." in name for name in weights):
        raise InputError(
            f"{weights.source} has TD-MPC2's pre-release layout, whose activations were never "
            "published (upstream issues 23 and 78). Use another seed's file, or retrain."
        )
    tensors = {n: t for n, t in weights.items() if not n.startswith(TRAINING_ONLY)}
    if is_old(weights):
        for index in range(10):
            old = f"_Qs.params.{index}"
            tensors[f"_Qs.params.{index // 4}.{OLD_Q_PARTS[index % 4]}"] = weights[old]
            del tensors[old]
    return Weights(weights.source, tensors)


def architecture(weights: Weights, **settings: Any) -> Architecture:
    """Sizes from the shapes, without the task embedding. `settings` are what shapes cannot tell."""
    pixels = any(name.startswith("_encoder.rgb.") for name in weights)
    if pixels:
        shapes = [weights.shape(f"_encoder.rgb.{index}.weight", 4) for index in (2, 4, 6, 8)]
        inputs = shapes[0][1]
        if inputs % 3:
            raise InputError(
                f"{weights.source} reads {inputs} channels, not a stack of RGB frames."
            )
    else:
        found = {m[1] for n in weights if (m := re.match(r"_encoder\.state\.(\d{1,3})\.", n))}
        layers = range(max(map(int, found), default=0) + 1)
        shapes = [weights.shape(f"_encoder.state.{index}.weight", 2) for index in layers]
        inputs = shapes[0][1] - (weights.shape(EMBEDDING, 2)[1] if EMBEDDING in weights else 0)
    outputs, width = weights.shape("_pi.2.weight", 2)
    heads, bins, _ = weights.shape("_Qs.params.2.weight", 3)
    if "log_std_min" in weights:
        low = float(weights["log_std_min"])
        settings["log_std_range"] = (low, low + float(weights["log_std_dif"]))
    raw = settings.pop("bins", None) == 0 and bins == 1
    sizes = Architecture(
        pixels=pixels,
        encoder=(inputs, *(shape[0] for shape in shapes)),
        width=width,
        actions=outputs // 2,
        q_heads=heads,
        bins=0 if raw else bins,
        episodic=any(name.startswith("_termination.") for name in weights),
        **settings,
    )
    if sizes.latent % sizes.simnorm:
        raise InputError(
            f"{weights.source} has {sizes.latent} latent values, which simnorm_dim "
            f"{sizes.simnorm} does not divide. Put the run's config.yaml beside it."
        )
    return sizes


def select_task(weights: Weights, sizes: Architecture, task: int, actions: int) -> Weights:
    """Turn a multi-task model into the single-task model that it is for one task.

    The task's embedding is a constant input, so it moves into the biases. Masked action
    dimensions are always zero, so their weights go.
    """
    embedding = weights[EMBEDDING][task].float()
    embedding = embedding / embedding.norm().clamp_min(1)
    tensors = dict(weights)
    del tensors[EMBEDDING]
    readers = dict.fromkeys(["_dynamics.0", "_reward.0", "_Qs.params.0", "_pi.0"], sizes.latent)
    for layer, before in (readers | {"_encoder.state.0": sizes.encoder[0]}).items():
        weight = weights[f"{layer}.weight"].float()
        own, for_task, for_action = weight.tensor_split([before, before + len(embedding)], -1)
        if for_task.shape[-1] != len(embedding):
            raise InputError(f"In {weights.source}, {layer}.weight has no room for the task.")
        tensors[f"{layer}.weight"] = torch.cat([own, for_action[..., :actions]], -1)
        tensors[f"{layer}.bias"] = weights[f"{layer}.bias"] + for_task @ embedding
    for name in ("_pi.2.weight", "_pi.2.bias"):
        tensors[name] = weights[name].unflatten(0, (2, -1))[:, :actions].flatten(0, 1)
    return Weights(weights.source, tensors)


def build(weights: Weights, sizes: Architecture) -> WorldModel:
    unused = ("log_std_min", "log_std_dif", MASKS)
    needed = Weights(weights.source, {n: t for n, t in weights.items() if n not in unused})
    with torch.device("meta"):
        model = WorldModel(sizes)
    return needed.fill(model)
