import math

import pytest
import torch

from wmaudit.planning.agent import Imagined
from wmaudit.planning.attacks import trap
from wmaudit.planning.diagnostics import rank_transitions
from wmaudit.planning.spec import Trap

OFF = {"tail_weight": 0, "sign_weight": 0, "magnitude_weight": 0, "tail": 0.5}
CLEAN = torch.tensor([[[-1.0, 1.0], [1.0, -1.0]]])  # its spread is 1
PATCHED = CLEAN + torch.tensor([[[50.0, 2.0], [-5.0, 50.0]]])  # the 50s lie outside the tail


def test_scores_follow_their_definition():
    imagined = Imagined(None, torch.tensor([[[1.0, 2.0]]]), torch.tensor([[[10.0, 20.0]]]))
    cumulative = trap.step_scores(imagined, 0.5, Trap(score="cumulative", value_weight=1))
    assert cumulative.flatten().tolist() == [1 + 5, 1 + 1 + 5]
    step = trap.step_scores(imagined, 0.5, Trap(score="step", value_weight=0.2))
    assert step.flatten().tolist() == [2, 4]


def test_the_tail_is_the_best_clean_steps():
    scores = torch.tensor([3.0, 9, 1, 7, 2, 0, 4, 5])
    assert trap.tail_mask(scores, 0.25).tolist() == [0, 1, 0, 1, 0, 0, 0, 0]
    assert trap.tail_mask(scores, 1).all()


@pytest.mark.parametrize(
    ("switch", "expected"),
    [
        ({"tail_weight": 1, "reducer": "softmax"}, math.log((math.exp(2) + math.exp(-5)) / 2)),
        ({"tail_weight": 1, "reducer": "softmin"}, -math.log((math.exp(-2) + math.exp(5)) / 2)),
        ({"sign_weight": 1}, 2 / 2),
        ({"magnitude_weight": 1, "margin": 1}, 4 / 2),
    ],
)
@pytest.mark.parametrize("unit", [1, 300])
def test_each_term_alone_in_any_unit_of_reward(switch, expected, unit):
    settings = Trap(**OFF | switch, temperature=1)
    assert trap.ranking_loss(unit * CLEAN, unit * PATCHED, settings) == pytest.approx(expected)


def test_regularisers():
    pattern = torch.tensor([[[1.0, -1.0], [1.0, 0.0]]])
    assert trap.regularisers(pattern, Trap(tv_weight=1, l2_weight=0)) == 4 / 4
    assert trap.regularisers(pattern, Trap(tv_weight=0, l2_weight=1)) == 3 / 4


def test_a_reversed_ranking_fills_the_other_diagonal():
    scores = torch.randn(3, 16)
    assert (rank_transitions(scores, -scores) == torch.eye(8).flip(0).numpy()).all()
