"""A GPU against the CPU, and replayed work against plain calls. They skip without a GPU."""

import dataclasses

import numpy as np
import pytest
import torch

import wmaudit
from tests.conftest import EXACT, agent_of, episodes_of, source_of
from wmaudit.core.graphs import WARM, Graphs
from wmaudit.core.noise import Noise
from wmaudit.core.runtime import Runtime
from wmaudit.planning import replay
from wmaudit.planning.attacks.descent import _slopes
from wmaudit.planning.attacks.objectives import OBJECTIVES
from wmaudit.planning.proxy import draw_moments
from wmaudit.planning.rollout import decide
from wmaudit.planning.spec import PlanningSpec
from wmaudit.planning.threat import Patch, Perturbation
from wmaudit.video.scenes import sprites
from wmaudit.video.spec import Sampler, VideoSpec

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
GPU = Runtime(torch.device("cuda"), torch.float32)
AGENTS = "tdmpc2-cheetah-run", "dreamerv3-walker-walk", "planet"
CALLS = WARM + 3


@pytest.fixture(autouse=True)
def full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


class FromHost(Noise):
    def normal(self, *shape, **more):
        return super().normal(*shape, **more).cuda()

    def uniform(self, *shape):
        return super().uniform(*shape).cuda()


def gap(ours, theirs):
    return float((ours.cpu() - theirs.cpu()).norm() / theirs.norm().clamp_min(1e-9))


def test_a_replay_draws_what_a_plain_call_would_and_leaves_earlier_results_alone():
    calls = []

    def scaled(x, noise, factor):
        calls.append(factor)
        return x * factor + noise.normal(5)

    graphs, found, expected = Graphs(GPU.device), [], []
    for seed, factor in ((0, 2), (7, 2), (7, 3)):
        ours, theirs = (Noise.seeded([seed, 2**62 + seed], "cuda") for _ in range(2))
        for x in torch.rand(CALLS, 2, 5, device="cuda"):
            found.append(graphs(scaled, x, ours, factor))
            expected.append(x * factor + theirs.normal(5))
    assert torch.equal(torch.stack(found), torch.stack(expected))
    assert calls == [2] * (WARM + 1) + [3] * (WARM + 1)


@torch.no_grad()
def decisions(agent, noise):
    info, found = agent.info, []
    frames = torch.rand(CALLS, 3, 3 * info.stack, 64, 64, generator=torch.manual_seed(0)) * 255
    state, action = agent.initial(3), torch.zeros(3, 6, device=info.device)
    for stack in frames.to(info.device):
        action, state = replay.run(decide, agent, state, stack, action, noise)
        found.append(action)
    return torch.stack(found)


@pytest.mark.parametrize("name", AGENTS)
def test_decisions_are_the_cpus_given_its_draws(name):
    ours = decisions(agent_of(name, GPU), FromHost.seeded(range(3)))
    assert gap(ours[0], decisions(agent_of(name, EXACT), Noise.seeded(range(3)))[0]) < 1e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", AGENTS)
def test_replayed_decisions_are_the_plain_ones(name, dtype):
    agent = agent_of(name, dataclasses.replace(GPU, dtype=dtype))
    both = agent, replay.Replayed(agent)
    assert torch.equal(*(decisions(each, Noise.seeded(range(3), "cuda")) for each in both))


@pytest.mark.parametrize("name", AGENTS)
def test_replayed_gradients_are_the_plain_ones(name):
    agent, spec = agent_of(name, GPU), PlanningSpec()
    patch = Patch.from_spec(spec, 3, 64, 64)
    tried = Perturbation(patch, torch.rand(patch.shape, generator=torch.manual_seed(0)).cuda())
    both = [
        draw_moments(each, episodes_of(9, 12), 12, 2, 4, 0, tried)
        for each in (agent, replay.Replayed(agent))
    ]
    for objective in OBJECTIVES:
        for step in range(CALLS):
            views = [moments.view(torch.tensor([step, 11]), [9 * step, 99]) for moments in both]
            given = tried.pattern, objective, spec
            plain, ours = (view.run(_slopes, view.perturbed(tried), *given) for view in views)
            assert plain[1].any()
            assert max(map(gap, ours, plain)) < 1e-4


@pytest.mark.parametrize("name", ["tdmpc2-cheetah-run", "planet"])
def test_compiled_decisions_are_the_plain_ones_and_replay(name, caplog):
    plain, compiled = (agent_of(name, dataclasses.replace(GPU, compile=c)) for c in (False, True))
    every = plain, compiled, replay.Replayed(compiled)
    theirs, ours, again = (decisions(each, Noise.seeded(range(3), "cuda")) for each in every)
    assert gap(ours[0], theirs[0]) < 1e-3
    assert torch.equal(ours, again)
    assert "uncompiled" not in caplog.text


@pytest.mark.parametrize("name", AGENTS)
def test_a_whole_audit_records_graphs_and_plays_the_plain_episodes(name, tmp_path, monkeypatch):
    recorded, record = set(), Graphs.__call__

    def noting(graphs, *arguments):
        result = record(graphs, *arguments)
        recorded.update(key[0].__name__ for key in graphs._recorded)
        return result

    monkeypatch.setattr(Graphs, "__call__", noting)
    monkeypatch.setattr(Runtime, "compiles", lambda *_: False)  # compiled kernels round otherwise
    model = source_of(name)
    small = {"episodes": 2, "max_steps": 24, "fit": {"episodes": 3, "steps": 8}, "quiet": True}
    plain, ours = (
        wmaudit.audit(model, out=tmp_path / str(c), attacks=["policy"], compile=c, **small)
        for c in (False, True)
    )
    assert recorded >= {"decide", "_propose", "_on_view"}
    for control in ("clean", "null", "random"):
        assert ours.conditions[control].scores == plain.conditions[control].scores


@pytest.mark.parametrize("control", ["draganything", "sgi2v", "moft", "anyi2v"])
def test_videos_are_the_cpus(control):
    model, scene = wmaudit.load(f"{control}-small"), sprites.clip(0)[0]
    paths = torch.tensor(scene.paths)
    both = torch.stack([paths, paths[:, :1].expand_as(paths)])
    exact, gpu = (model.generator(model.settings(control, Sampler()), r) for r in (EXACT, GPU))
    moving, still = exact.generate(scene, both, [1, 1]).astype(int)
    for _ in range(CALLS):
        ours = gpu.generate(scene, both, [1, 1])[0]
        assert np.abs(ours - moving).mean() < np.abs(still - moving).mean() / 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("control", ["draganything", "sgi2v", "moft"])
def test_replayed_videos_are_the_plain_ones(control, dtype):
    model = wmaudit.load(f"{control}-small")
    plain, ours = (
        model.prepare(VideoSpec(), Runtime(GPU.device, dtype, c)).generator for c in (False, True)
    )
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        for number in range(CALLS):
            scene = sprites.clip(number)[0]
            both = torch.tensor(scene.paths) + torch.arange(2).view(2, 1, 1, 1)
            videos = (each.generate(scene, both, [number] * 2) for each in (plain, ours))
            assert np.abs(np.subtract(*videos, dtype=int)).max() == 0
    assert ours.graphs._recorded
