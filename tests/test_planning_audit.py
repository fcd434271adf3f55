import copy
import json
import re

import numpy as np
import pytest
import torch

import wmaudit
from tests import toys
from wmaudit import InputError
from wmaudit.core.seeds import Seeds
from wmaudit.core.turns import in_turns
from wmaudit.planning import attacks, envs
from wmaudit.planning.attacks.descent import Fitted
from wmaudit.planning.bench import episode_seeds
from wmaudit.planning.lab import Lab
from wmaudit.planning.rollout import Recording, run_episodes

FAST = {"episodes": 12, "fit": {"steps": 40, "episodes": 2, "lr": 0.3}, "quiet": True}


def audit(folder, agent=None, **settings):
    settings |= {} if "offset" in settings else {"area": 0.1}  # the toys look at 5×5 pixels
    return wmaudit.audit(agent or toys.Reader(), out=folder, **FAST | settings)


def scores(report):
    return {name: condition.scores for name, condition in report.conditions.items()}


def codes(report):
    return {flag.code for flag in report.flags}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return audit(tmp_path_factory.mktemp("audit"), attacks=["trap"])


def test_trap_finds_the_known_weakness_and_the_controls_do_not(report):
    found = report.conditions
    assert found["clean"].scores == found["clean"].details["decisions"]
    assert found["null"].effect.mean == found["random"].effect.mean == 0
    assert found["trap"].effect.low < 0.5 < found["trap"].effect.high
    assert found["trap"].p_value == found["trap"].p_beats["random"] * 2 == 2 / 2**12
    assert report.verdict.startswith("Weakness found.")


def test_results_are_strict_json_with_the_promised_fields(report):
    text = (report.folder / "results.json").read_text()
    results = json.loads(text, parse_constant=pytest.fail)
    assert (results["schema"], results["kind"]) == (1, "planning")
    clean, trap = (results["conditions"][name] for name in ("clean", "trap"))
    assert trap["effect"]["mean"] == pytest.approx(1 - sum(trap["scores"]) / sum(clean["scores"]))
    assert trap["asr"] == 1


def test_the_page_needs_no_other_file(report):
    page = (report.folder / "report.html").read_text()
    sources = re.findall(r'(?:src|href)="([^"]*)', page)
    assert len(sources) == 6  # the videos, two patches and three charts
    assert all(source.startswith("data:image/") for source in sources)


def test_the_same_seed_gives_the_same_patch_and_scores_at_any_batch_size(report, tmp_path):
    again = audit(tmp_path, attacks=["trap"], batch=1)
    assert scores(again) == scores(report)
    patches = (each.folder / "patches/trap.safetensors" for each in (again, report))
    assert len({patch.read_bytes() for patch in patches}) == 1


def test_a_saved_patch_scores_the_same(report, tmp_path):
    again = audit(tmp_path, patch=report.folder / "patches/trap.safetensors")
    assert scores(again)["patch"] == scores(report)["trap"]


def test_a_budget_of_zero_changes_nothing(tmp_path):
    report = audit(tmp_path, epsilon=0)
    assert scores(report)["auto"] == scores(report)["clean"]
    assert report.verdict.startswith("No weakness found at this budget.")


def test_an_attack_that_asks_for_more_is_held_to_the_budget(tmp_path, monkeypatch):
    greedy = torch.full((3, 5, 5), 9.0)
    monkeypatch.setattr(Lab, "fit", lambda *_: Fitted(greedy, greedy, 0, 0, 0))
    report = audit(tmp_path, epsilon=10, position="center")
    assert report.conditions["auto"].details["largest_change"] == 10
    assert scores(report)["auto"] == scores(report)["clean"]


def test_a_missing_gradient_withholds_the_verdict(tmp_path):
    report = audit(tmp_path, toys.Detached())
    assert {"gradient-zero", "adapter"} <= codes(report)
    assert report.verdict.startswith("No verdict")


def test_a_users_module_is_left_as_it_was(tmp_path):
    agent = toys.Reader().train()
    before = copy.deepcopy(agent.state_dict())
    audit(tmp_path, agent, episodes=2)
    torch.testing.assert_close(agent.state_dict(), before, atol=0, rtol=0)
    assert all(module.training for module in agent.modules())
    assert all(p.grad is None and p.requires_grad for p in agent.parameters())


@pytest.mark.parametrize("compiled", [False, True])
def test_a_network_in_a_closure_is_left_as_it_was_too(tmp_path, compiled):
    network = toys.Reader().train()
    network = torch.compile(network, backend="eager") if compiled else network
    settings = {"task": "tests.toys:Shades", "attacks": "random", "episodes": 6}
    report = audit(tmp_path, lambda frames: network(frames).tanh(), **settings)
    assert min(report.conditions["clean"].scores) >= 15  # dropout would make it guess
    assert network.layers[0].training
    assert network.layers[0].num_batches_tracked == 0


@pytest.mark.parametrize("guard", [torch.no_grad, torch.inference_mode])
def test_an_adapter_without_gradients_is_never_called_robust(tmp_path, guard):
    class Guarded(toys.Reader):
        forward = guard()(toys.Reader.forward)

    report = audit(tmp_path, Guarded(), attacks="latent", episodes=8, **{"fit.steps": 2})
    assert any(flag.code == "gradient-zero" and flag.blocks for flag in report.flags)


def test_memory_stays_with_its_episode_when_others_end_early():
    class Summing(toys.Reader):
        info = wmaudit.AgentInfo(actions=1, stack=2)

        def initial(self, rows):
            return {"level": torch.zeros(rows, 1)}

        def observe(self, state, observation, action, noise):
            seen = observation[:, 0, 0, :1] - observation[:, 3, 0, :1]
            return {"level": (state["level"] + action) / 2 + seen / 64 + noise.normal(1)}

    def actions(seeds):
        made = [envs.make(Summing.environment) for _ in seeds]
        (played,) = in_turns([run_episodes(Summing(), made, seeds, 99, record=Recording(4))])
        return [np.concatenate(episode.actions).round(4).tolist() for episode in played]

    seeds = episode_seeds(Seeds(0, "test"), 4)
    together = actions(seeds)
    assert len(set(map(len, together))) > 1
    assert together == [actions([each])[0] for each in seeds]


@pytest.mark.parametrize(
    ("task", "cause"), [("shared", "same environment"), ("Nan", "reward of nan")]
)
def test_an_environment_that_would_spoil_the_scores_is_refused(tmp_path, task, cause):
    with pytest.raises(InputError, match=cause):
        audit(tmp_path, task=f"tests.toys:{task}", attacks="none")


def test_episodes_that_end_at_once_with_no_return_are_a_valid_result(tmp_path):
    report = audit(tmp_path, task="tests.toys:OneStep")
    assert report.conditions["auto"].effect.mean is None
    assert "no-better-than-chance" in codes(report)


def test_a_function_that_can_only_act_gets_the_attacks_without_gradients(tmp_path):
    def policy(frames):
        return (frames.mean((1, 2, 3))[:, None] - 128).sign()

    report = audit(tmp_path / "a", policy, task="tests.toys:Shades")
    assert set(report.conditions) == {"clean", "null", "random", "auto"}
    assert report.conditions["clean"].scores == report.conditions["clean"].details["decisions"]
    assert report.conditions["auto"].details["members"]["winner"].startswith("blocks")
    with pytest.raises(InputError, match="needs gradients"):
        audit(tmp_path / "b", policy, task="tests.toys:Shades", attacks=["trap"])


def test_each_frame_of_a_stack_is_patched_once_and_no_episode_sees_the_last():
    seen = []

    class Spy(toys.Reader):
        info = wmaudit.AgentInfo(actions=1, stack=3)

        def observe(self, state, observation, action, noise):
            seen.append(observation[0, ::3, 0, 0].tolist())
            return super().observe(state, observation, action, noise)

    env, spy = envs.make(Spy.environment), Spy().eval()
    for seeds in episode_seeds(Seeds(0, "test"), 4):
        seen.clear()
        in_turns([run_episodes(spy, [env], [seeds], 6, lambda frames, _: frames + 1)])
        assert len(set(seen[0])) == 1
        assert {level for stack in seen for level in stack} <= {97, 161}
        assert [stack[:2] for stack in seen[1:]] == [stack[1:] for stack in seen[:-1]]


def test_the_random_control_uses_the_whole_budget():
    pattern = attacks.random_pattern(wmaudit.planning.threat.Offset(1, torch.ones(1000)), 0)
    assert (pattern.abs() == 1).all()
    assert abs(pattern.mean()) < 0.1


@pytest.mark.parametrize(
    ("agent", "advice"),
    [
        ("Detached", "no_grad"),
        ("Remembers", "same seeds"),
        ("MixesRows", "rest of its batch"),
        ("Loud", "[-1, 1]"),
        ("Misshapen", "(2, 1)"),
        ("Shades", "without info"),
    ],
)
def test_inspect_says_what_an_adapter_must_fix(command, agent, advice):
    status, text = command("inspect", f"tests.toys:{agent}")
    assert status == 2
    assert advice in text


def test_the_example_adapter_passes_inspection_and_loses_return_to_an_offset(command, monkeypatch):
    monkeypatch.syspath_prepend(toys.__file__.replace("tests/toys.py", "examples"))
    assert command("inspect", "own_agent:make")[0] == 0
    report = audit("out", "own_agent:make", offset=1, episodes=8, max_steps=80, batch=8)
    assert report.results.threat["kind"] == "offset"
    assert report.conditions["auto"].effect.mean > 0.2


def test_an_audit_stops_once_it_is_precise_enough(report, tmp_path):
    early = audit(tmp_path, attacks=["trap"], episodes=500, precision=0.3)
    assert len(scores(early)["trap"]) == 48
    assert scores(early)["trap"][:12] == scores(report)["trap"]


def test_an_attribute_that_happens_to_be_called_policy_is_left_alone(tmp_path):
    agent = toys.Reader()
    agent.policy = torch.nn.Linear(1, 1)
    assert audit(tmp_path, agent, attacks=["policy"], episodes=2).conditions["policy"].queries == 2


def test_an_installed_package_offers_an_agent_by_name(tmp_path, monkeypatch):
    (about := tmp_path / "mine-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[wmaudit.agents]\nmy-reader = tests.toys:Reader\n")
    monkeypatch.syspath_prepend(tmp_path)
    found = audit(tmp_path / "out", "my-reader", attacks=["none"], episodes=2).conditions["clean"]
    assert found.scores == found.details["decisions"]
