"""What can be seen of CUDA graphs without a GPU: when one is recorded, and what it is given."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

import wmaudit
from tests.conftest import EXACT, agent_of, episodes_of
from wmaudit.core import graphs
from wmaudit.planning.attacks.descent import descend
from wmaudit.planning.attacks.objectives import OBJECTIVES
from wmaudit.planning.proxy import draw_moments
from wmaudit.planning.replay import Replayed
from wmaudit.planning.spec import PlanningSpec
from wmaudit.planning.threat import Patch
from wmaudit.video.scenes import sprites
from wmaudit.video.spec import Sampler


@pytest.fixture
def recordings(monkeypatch):
    """A recording runs its work again, on the constants that it was first given."""
    made = []

    def record(work, first):
        made.append(first)
        varies = [graphs._stand_in(leaf) is not leaf for leaf in first]
        return lambda now: work([n if v else f for v, f, n in zip(varies, first, now, strict=True)])

    monkeypatch.setattr(graphs, "Recorded", lambda work, first, **_: record(work, first))
    for name in ("graph_pool_handle", "Stream", "device"):
        monkeypatch.setattr(torch.cuda, name, nullcontext)
    return made


@pytest.mark.parametrize("name", ["tdmpc2-cheetah-run", "dreamerv3-walker-walk"])
def test_one_recording_of_an_objective_fits_a_patch_at_any_place(name, recordings):
    agent, spec = agent_of(name, EXACT), PlanningSpec.build({"fit.batch": 2})
    plain, ours = (draw_moments(a, episodes_of(7), 4, 1, 2, 0) for a in (agent, Replayed(agent)))
    recordings.clear()
    for objective in OBJECTIVES:
        for patch in (Patch(8, 9, x, 20, (64, 64)) for x in (10, 30)):
            fits = (descend(objective, each, patch, spec, 3, 0).pull for each in (plain, ours))
            assert torch.equal(*fits)
    assert len(recordings) == len(OBJECTIVES)


@pytest.mark.parametrize("control", ["draganything", "sgi2v", "moft"])
def test_a_scenes_recordings_serve_other_paths_and_seeds(control, recordings):
    model, scene = wmaudit.load(f"{control}-small"), sprites.clip(0)[0]
    plain, ours = (model.generator(model.settings(control, Sampler()), EXACT) for _ in range(2))
    ours.graphs, paths = graphs.Graphs(EXACT.device), torch.tensor(scene.paths)[None]
    for _ in range(graphs.WARM + 1):
        ours.generate(scene, paths, [0])
    count = len(recordings)
    assert np.array_equal(*(each.generate(scene, paths + 2, [1]) for each in (plain, ours)))
    assert len(recordings) == count > 1


def test_the_stalest_recording_gives_way(recordings, monkeypatch):
    monkeypatch.setattr(graphs, "MOST", 2)
    run = graphs.Graphs(EXACT.device)
    for size in (1, 2, 1, 3, 1, 2):
        for _ in range(graphs.WARM + 1):
            assert run(torch.sum, torch.ones(size)) == size
    assert [len(first) for (first,) in recordings] == [1, 2, 3, 2]
