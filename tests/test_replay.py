"""What can be seen of CUDA graphs without a GPU: when one is recorded, and what it is given."""

from contextlib import nullcontext

import pytest
import torch

from tests.conftest import EXACT, agent_of, episodes_of
from wmaudit.core import graphs
from wmaudit.planning.attacks.descent import descend
from wmaudit.planning.attacks.objectives import OBJECTIVES
from wmaudit.planning.proxy import draw_moments
from wmaudit.planning.replay import Replayed
from wmaudit.planning.spec import PlanningSpec
from wmaudit.planning.threat import Patch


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
        monkeypatch.setattr(torch.cuda, name, lambda *_: nullcontext())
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
