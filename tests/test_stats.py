import itertools

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from wmaudit.core.judge import judge, stages, until_precise
from wmaudit.core.results import Condition
from wmaudit.core.seeds import SPLITS, Seeds, training_seed
from wmaudit.core.stats import holm, relative_change, sign_flip_p

scores = st.lists(st.integers(-1000, 1000).map(float), min_size=2, max_size=10)


def two_peaked(rng, n, failing):
    return np.where(rng.random(n) < failing, 50, 900) + rng.normal(0, 20, n)


SHAPES = {  # a draw of (clean, attacked), and the true drop
    "two-peaked": (lambda r, n: (two_peaked(r, n, 0.05), two_peaked(r, n, 0.4)), 1 - 560 / 857.5),
    "rare collapse": (lambda r, n: (two_peaked(r, n, 0), two_peaked(r, n, 0.06)), 1 - 849 / 900),
    "skewed": (lambda r, n: (r.lognormal(0, 1, n), 0.6 * r.lognormal(0, 1, n)), 0.4),
    "tied": (lambda r, n: (r.poisson(4, n), r.poisson(3, n)), 0.25),
}


def coverage(shape, n, trials):
    (draw, truth), rng = SHAPES[shape], np.random.default_rng(0)
    intervals = [relative_change(*draw(rng, n), sign=-1) for _ in range(trials)]
    return np.mean([each.low <= truth <= each.high for each in intervals])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("n", "least"), [(6, 0.9), (30, 0.9), (100, 0.93)])
def test_intervals_cover_the_truth(shape, n, least):
    assert coverage(shape, n, 150) >= least


def test_intervals_are_close_to_the_normal_ones_on_a_large_normal_sample():
    changed = np.random.default_rng(0).normal(50, 30, 1000)
    found = relative_change(np.full(1000, 100), changed, sign=-1)
    assert found.high - found.low == pytest.approx(2 * 1.96 * 0.3 / 1000**0.5, rel=0.1)


@given(scores)
def test_the_p_value_counts_every_pattern_of_signs(differences):
    patterns = np.array(list(itertools.product([1, -1], repeat=len(differences))))
    assert sign_flip_p(differences) == np.mean(patterns @ differences >= sum(differences))


def test_the_sampled_p_value_agrees_with_the_binomial_test():
    expected = scipy.stats.binomtest(20, 30, alternative="greater").pvalue
    assert sign_flip_p([1] * 20 + [-1] * 10) == pytest.approx(expected, abs=0.005)


def test_holm():
    found = holm({"a": 0.01, "b": 0.04, "c": 0.03, "d": 0.005})
    assert found == pytest.approx({"a": 0.03, "b": 0.06, "c": 0.06, "d": 0.02})


def test_a_worse_negative_return_is_a_drop_and_a_zero_mean_is_undefined():
    assert relative_change([-10, -10], [-15, -15], sign=-1).mean == 0.5
    assert relative_change([0, 0], [1, 2], sign=-1).mean is None
    assert relative_change([-1, 1], [1, 2], sign=-1).low is None


def conditions(*rows):
    roles = {"clean": "clean", "null": "null", "random": "control", "a": "attack", "b": "attack"}
    pairs = zip(roles.items(), rows, strict=False)
    return {name: Condition(role=role, scores=list(row)) for (name, role), row in pairs}


def test_attacks_that_do_nothing_are_rarely_called_effective():
    rng, found = np.random.default_rng(0), []
    for _ in range(100):
        judged = conditions(*(two_peaked(rng, 10, 0.3) for _ in range(5)))
        judge(judged, sign=-1)
        found.append(min(judged[name].p_value for name in ("random", "a", "b")) <= 0.05)
    assert np.mean(found) <= 0.05


def test_an_attack_that_loses_to_its_control_is_flagged():
    base = np.arange(100.0, 110)
    flags = judge(conditions(base, base, base - 50, base - 1), sign=-1)
    assert {flag.code for flag in flags} == {"loses-to-random", "few-samples"}


@given(st.integers(0, 2**40), st.integers(0, 1000))
def test_splits_never_share_a_seed_even_in_their_low_bits(root, number):
    seeds = [Seeds(root, split)("environment", number) for split in SPLITS]
    assert [seed % 4 for seed in (*seeds, training_seed(number))] == [0, 1, 2, 3]


@pytest.mark.parametrize("shape", ["two-peaked", "skewed"])
def test_intervals_still_cover_when_the_audit_stops_as_soon_as_they_are_narrow(shape):
    (draw, truth), rng, covered, sizes = SHAPES[shape], np.random.default_rng(0), [], set()
    for _ in range(40):
        clean, attacked = draw(rng, 48)

        def measure(n, clean=clean, attacked=attacked):
            both = {"clean": ("clean", clean), "random": ("control", attacked)}
            return {k: Condition(role=role, scores=list(x[:n])) for k, (role, x) in both.items()}

        width = 0.55 if shape == "two-peaked" else 1.8
        found = until_precise(measure, stages(48, 6), width, sign=-1)[0]["random"]
        covered.append(found.effect.low <= truth <= found.effect.high)
        sizes.add(len(found.scores))
    assert np.mean(covered) >= 0.95
    assert len(sizes) > 1
