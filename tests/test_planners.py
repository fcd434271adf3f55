import copy
import math
import threading

import pytest
import scipy.stats
import torch
import torch.nn.functional as F

from benchmarks.tdmpc2 import upstream_value
from tests.conftest import COMPILED, EXACT, agent_of, reference
from wmaudit import load
from wmaudit.core import activations, lanes
from wmaudit.core.noise import Noise
from wmaudit.core.runtime import Kernel
from wmaudit.planning.bench import Bench
from wmaudit.planning.checkpoint import Workload
from wmaudit.planning.models.dreamerv3.network import one_hot
from wmaudit.planning.models.planet.agent import total_reward
from wmaudit.planning.models.planet.network import RSSM, Reward
from wmaudit.planning.models.tdmpc2 import mppi
from wmaudit.planning.models.tdmpc2.network import Architecture, WorldModel
from wmaudit.planning.rollout import decide
from wmaudit.planning.spec import Planner, PlanningSpec


def state_model(**more):
    torch.manual_seed(0)
    model = WorldModel(Architecture(False, (4, 16, 16), 16, actions=2, q_heads=3, **more))
    for parameter in model.requires_grad_(False).parameters():
        parameter.add_(0.3 * torch.randn_like(parameter))
    return model


def drawn(model):
    z = model.encode(torch.randn(1, 4))[:, None]
    return z, torch.rand(1, 5, 3, 2), torch.randn(1, 5, 2), torch.tensor([[2, 0]]), 0.9


def test_mppi_finds_the_peak_of_a_known_score():
    peak = torch.tensor([[0.5, -0.3], [0.0, 0.8], [-0.6, 0.1]])

    def score(model, z, actions, *_):
        return -3 * (actions - peak).square().sum((2, 3))

    z, mean = torch.rand(2, 16), torch.zeros(2, 3, 2)
    plan = mppi.plan(state_model(), mppi.Settings(), z, mean, Noise.seeded([0, 1]), score)
    torch.testing.assert_close(plan.mean, peak.expand(2, -1, -1), atol=0.05, rtol=0)
    assert (plan.populations[-1][:, :, 0] == plan.action[:, None]).all(-1).any(1).all()


def test_the_benchmarks_baseline_computes_the_same_values():
    model = state_model()
    arguments = drawn(model)
    expected = upstream_value(model, *arguments)
    torch.testing.assert_close(
        mppi.estimate_value(model, *arguments), expected, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_preparing_for_planning_changes_no_value_and_no_stored_weight(compiled):
    model, seen = state_model(episodic=True), torch.randn(1, 4)
    model._termination[-1].bias.fill_(-1)
    _, *arguments = drawn(model)
    expected = mppi.estimate_value(model, model.encode(seen)[:, None], *arguments)
    stored, before = model.state_dict(), copy.deepcopy(model.state_dict())
    score = mppi.estimate_value
    score = torch.compile(score, backend="eager", fullgraph=True) if compiled else score
    model.for_planning(torch.float32)
    found = score(model, model.encode(seen)[:, None], *arguments)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(stored, before)


def test_a_file_of_parameters_gives_the_same_agent_each_time(tmp_path):
    weights = state_model().state_dict(keep_vars=True)
    torch.save({"model": weights}, tmp_path / "walker-walk.pt")
    model, seen = load(tmp_path / "walker-walk.pt"), torch.randn(1, 4)
    work = Workload("dmc/walker-walk", 4, 2, False, 1)
    agents = [model.agent(work, model.planner(Planner()), EXACT) for _ in range(2)]
    first, second = (each.policy({"z": each.model.encode(seen)}) for each in agents)
    plain = state_model()
    expected = plain.policy(plain.encode(seen))[0].tanh()
    torch.testing.assert_close([first, second], [expected] * 2, atol=1e-4, rtol=1e-4)


def test_planets_compiled_score_equals_a_rollout_through_torchs_own_gru():
    torch.manual_seed(0)
    rssm, reward = RSSM(3, 2, 8, 8, 4), Reward(11, 8)
    h, s, actions, normal = map(torch.randn, [(1, 8), (1, 5, 3), (1, 5, 4, 2), (1, 5, 4, 3)])
    score = torch.compile(total_reward, backend="eager", fullgraph=True)
    found, expected = score(rssm, reward, h, s, actions, normal), 0
    h, s = h.expand(5, -1), s[0]
    for action, draw in zip(actions[0].unbind(1), normal[0].unbind(1), strict=True):
        h = rssm.rnn(rssm.fc_state_action(torch.cat([s, action], 1)).relu(), h)
        x = rssm.fc_rnn_hidden(h).relu()
        s = rssm.fc_state_mean_prior(x) + (F.softplus(rssm.fc_state_stddev_prior(x)) + 0.1) * draw
        expected = expected + reward(torch.cat([s, h], 1))
    torch.testing.assert_close(found[0], expected)


def test_planets_compiled_kernels_keep_to_their_own_weights(caplog):
    torch.manual_seed(0)
    given = [*map(torch.randn, [(2, 8), (2, 5, 3), (2, 5, 1, 2), (2, 5, 1, 3)])]
    for _ in range(2):
        networks = RSSM(3, 2, 8, 8, 4), Reward(11, 8)
        kernel = Kernel(total_reward, COMPILED, 0, 0, frozen=True)
        with torch.no_grad():
            torch.testing.assert_close(kernel(*networks, *given), total_reward(*networks, *given))
    assert "uncompiled" not in caplog.text


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "softplus", "mish"])
def test_a_compiled_activation_equals_torchs_own(name):
    x = torch.cat([torch.linspace(-40, 40, 8001), torch.tensor([-300.0, 300.0])])
    found = torch.compile(getattr(activations, name), backend="eager", fullgraph=True)(x)
    expected = getattr(F, name)(x.double())
    assert not torch.equal(found, getattr(F, name)(x))
    assert ((found - expected).abs() <= 2e-6 * x.abs().clamp_min(1)).all()


def test_bfloat16_draws_are_normal_independent_and_each_rows_own():
    drawn = Noise.seeded([1, 2]).normal(50_001, 3, dtype=torch.bfloat16).double()
    assert scipy.stats.kstest(drawn.flatten(), "norm").statistic < 0.004
    assert drawn.std().item() == pytest.approx(1, abs=0.005)
    assert (torch.cat([*drawn], 1).T.corrcoef() - torch.eye(6)).abs().max() < 0.02
    assert torch.equal(Noise.seeded([2]).normal(50_001, 3, dtype=torch.bfloat16)[0], drawn[1])


def test_nothing_counts_after_a_predicted_termination():
    model = state_model(episodic=True)
    model._termination[-1].bias.fill_(100)
    z, actions, *_ = arguments = drawn(model)
    first = model.decode(model.reward_logits(z, actions[:, :, 0]))
    torch.testing.assert_close(mppi.estimate_value(model, *arguments), first)


def test_cem_finds_the_peak_of_a_known_score():
    checkpoint = load(reference("planet-cheetah-run/checkpoint_ep800"))
    settings = checkpoint.planner(Planner(horizon=1))
    agent = checkpoint.agent(Workload("dmc/cheetah-run", 17, 6, False, 1), settings, EXACT)
    peak = torch.linspace(-1, 1, 6)
    agent._score._function = lambda *arguments: -(arguments[4] - peak).square().sum((2, 3))
    action, _ = agent.act(agent.initial(1), Noise.seeded([0]))
    torch.testing.assert_close(action[0], peak, atol=0.05, rtol=0)


def test_categorical_draws_have_the_mixed_probabilities_and_their_gradient():
    logits = torch.tensor([0.0, math.log(3), -99.0], requires_grad=True)
    draws = one_hot(logits.expand(20_000, -1), 0.3, Noise.seeded([0]).uniform(20_000)[0])
    assert draws.mean(0).tolist() == pytest.approx([0.275, 0.625, 0.1], abs=0.01)
    (gradient,) = torch.autograd.grad(draws[0, 0], logits)
    assert gradient.tolist() == pytest.approx([0.7 * 3 / 16, -0.7 * 3 / 16, 0])


@pytest.mark.parametrize(
    "name",
    [
        "parity/tdmpc2_mt30",
        "parity/dreamerv3_walker",
        "parity/r2dreamer_walker",
        "planet-cheetah-run",
    ],
)
def test_built_in_agents_pass_the_checks_for_adapters(name):
    planner = {} if "dreamer" in name else {"candidates": 32, "iterations": 2}
    spec = PlanningSpec.build({"task": "dmc/walker-walk", "dtype": "float32", "planner": planner})
    faults = Bench(load(reference(name)), spec.model_copy(update={"compile": False})).faults()
    # PlaNet does not clip its actions; the simulator does.
    assert [f for f in faults if not ("planet" in name and "[-1, 1]" in f.message)] == []


def test_a_planner_runs_uncompiled_where_there_is_no_compiler(caplog):
    kernel, x = Kernel(lambda x: (x + 1).square(), COMPILED, 0, 0), torch.arange(6.0).view(2, 3)
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "fx_graph_cache": False}):
        assert torch.equal(kernel(x), (x + 1) ** 2)
    assert "uncompiled" in caplog.text


@pytest.mark.parametrize("name", ["tdmpc2-cheetah-run", "planet"])
def test_lanes_decide_what_one_thread_does_and_leave_the_thread_count(name, monkeypatch):
    agent, before, found, threads = agent_of(name, EXACT), torch.get_num_threads(), [], set()
    frames, plain = 255 * torch.rand(4, 3 * agent.info.stack, 64, 64), agent._score._function

    def spy(*arguments):
        threads.add((threading.get_ident(), torch.get_num_threads(), torch.is_grad_enabled()))
        return plain(*arguments)

    agent._score._function = spy
    torch.set_num_threads(2)
    for least in (math.inf, 0):
        monkeypatch.setattr(lanes, "WORTHWHILE", least)
        noise = Noise.seeded(range(4))
        with torch.no_grad():
            action, state = decide(agent, agent.initial(4), frames, torch.zeros(4, 6), noise)
        found.append((action, state, noise.uniform(1)))
    assert torch.get_num_threads() == 2
    torch.set_num_threads(before)
    torch.testing.assert_close(*found, atol=1e-3, rtol=0)
    assert sorted(each[1:] for each in threads) == [(1, False), (1, False), (2, False)]
