"""Our networks against upstream's outputs, for whichever sets the reference folder has."""

import numpy as np
import torch
import torch.nn.functional as F

import wmaudit
from tests.conftest import REFERENCE, reference
from wmaudit.planning.models.tdmpc2 import mppi

SETS = sorted(file.parent.name for file in REFERENCE.glob("parity/*/golden.npz"))


def pytest_generate_tests(metafunc):
    metafunc.parametrize("name", SETS or ["any-set"])


def golden(folder):
    with np.load(folder / "golden.npz") as arrays:
        return {key: torch.from_numpy(value) for key, value in arrays.items()}


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def check_tdmpc2(checkpoint, g):
    for row, observation in enumerate(g["obs"].float()):
        task, width = int(g["task"][row]) if "task" in g else 0, g["actions"].shape[-1]
        used = int(g["action_dims"][task]) if "task" in g else width
        model = checkpoint.network(task, used)
        actions = g["actions"][:, row, :used]
        z = [model.encode(observation[None])]
        if "shift" in g:
            close(model.encode(observation[None], g["shift"][row, None])[0], g["z_shifted"][row])
        for action in actions:
            z.append(model.next(z[-1], action[None]))
        z = torch.cat(z)
        close(z, g["z"][:, row])
        logits = model.reward_logits(z[:-1], actions)
        close(logits, g["reward_logits"][:, row])
        close(model.decode(logits), g["reward"][:, row])
        for head in range(g["q"].shape[1]):
            logits = model.q_logits(z[None, :-1], actions[None], torch.tensor([head]))[0]
            close(logits, g["q_logits"][:, head, row])
            close(model.decode(logits), g["q"][:, head, row])
        mean, log_std = model.policy(z)
        close(F.pad(mean.tanh(), (0, width - used)), g["pi_mean"][:, row])
        close(F.pad(log_std, (0, width - used)), g["pi_log_std"][:, row])
        # Two candidates, so that the path which shares the first latent is the one checked.
        draws = g["value_eps"][row, :used].expand(1, 2, -1), g["value_q_idx"][None]
        plans, discount = actions.expand(1, 2, -1, -1), float(g["discount"])
        value = mppi.estimate_value(model, z[None, :1], plans, *draws, discount)
        close(value, g["value"][row].expand(1, 2))


def check_dreamerv3(checkpoint, g):
    model, (rows, steps, _, classes) = checkpoint.model, g["post_stoch"].shape
    tokens = model.encode(g["image"].flatten(0, 1).movedim(-1, 1).float(), None)
    tokens = tokens.view(rows, steps, -1)
    close(tokens, g["tokens"])
    actions = torch.cat([g["prev_action"], g["imag_action"]], 1)
    actions = F.one_hot(actions.long(), model.actions).float() if model.discrete else actions
    stochs = torch.cat([g["post_stoch"], g["imag_stoch"]], 1).flatten(2)
    first = F.pad(g["is_first"], (0, stochs.shape[1] - steps))[..., None]
    deter, stoch = start = model.initial(classes)
    deters = []
    for step, reset in enumerate(first.unbind(1)):
        before = (torch.where(reset, *pair) for pair in zip(start, (deter, stoch), strict=True))
        deter, stoch = model.cell(*before, actions[:, step] * ~reset), stochs[:, step]
        deters.append(deter)
    deters = torch.stack(deters, 1)
    close(deters, torch.cat([g["post_deter"], g["imag_deter"]], 1))
    close(model.posterior(deters[:, :steps], tokens), g["post_logits"].flatten(2))
    close(model.prior(deters), torch.cat([g["post_prior_logits"], g["imag_logits"]], 1).flatten(2))
    for name in ("reward", "value"):
        logits = model.head(name, deters, stochs)
        close(logits, g[f"{name}_logits"])
        close(model.decode(logits), g[name])
    close(model.head("cont", deters, stochs)[..., 0], g["cont_logit"])
    output = model.head("actor", deters, stochs)
    if model.discrete:
        close(output, g["policy_logits"])
    else:
        close(model.gaussian(output), (g["policy_mean"], g["policy_std"]))


CHECKS = {"tdmpc2": check_tdmpc2, "dreamerv3": check_dreamerv3}


def test_parity(name):
    folder = reference(f"parity/{name}")
    checkpoint = wmaudit.load(folder)
    CHECKS[checkpoint.facts.family](checkpoint, golden(folder))
