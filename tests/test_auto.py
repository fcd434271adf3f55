"""auto's members and selection, the unsteady threats, and defences, on toys with known answers."""

import io
import re
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import scipy.ndimage
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import wmaudit
from tests import toys
from tests.conftest import episodes_of
from tests.test_planning_audit import audit, scores
from wmaudit import api
from wmaudit.core import filters
from wmaudit.core.halving import halve
from wmaudit.core.noise import Noise
from wmaudit.core.progress import Progress
from wmaudit.core.seeds import SPLITS
from wmaudit.core.store import Store
from wmaudit.planning import defences, rollout
from wmaudit.planning.attacks import places
from wmaudit.planning.attacks.auto import search
from wmaudit.planning.attacks.descent import BURST, FIRST_STEP, MOST_STARTS, AutoStep
from wmaudit.planning.attacks.objectives import OBJECTIVES
from wmaudit.planning.bench import RECORDED
from wmaudit.planning.lab import Lab
from wmaudit.planning.player import Player
from wmaudit.planning.proxy import draw_moments, stakes
from wmaudit.planning.threat import Patch, Perturbation


def test_halving_drops_the_weaker_half_and_counts_every_round():
    table = {"a": [1], "b": [5, 4], "c": [4, 6, 2], "d": [2], "e": [3, 8, 1.5]}
    standing = halve(list(table), lambda name, number: table[name][number], sign=1)
    assert standing == ("e", table)


@pytest.mark.parametrize("name", [*sorted(OBJECTIVES.keys() - {"trap"}), "blocks"])
def test_each_member_finds_the_known_weakness(tmp_path, name):
    found = audit(tmp_path, toys.Chooser(), attacks=[name], position="center").conditions[name]
    assert found.effect.mean > 0.3


def test_auto_moves_the_patch_to_where_the_agent_looks_and_counts_every_episode(
    tmp_path, monkeypatch
):
    played, real = [], rollout.run_episodes

    def spy(agent, envs, seeds, *rest):
        played.extend(SPLITS[seed.environment % 4] for seed in seeds)
        return real(agent, envs, seeds, *rest)

    monkeypatch.setattr("wmaudit.planning.bench.run_episodes", spy)
    monkeypatch.setattr(Lab, "decisions", 10_000)
    report = audit(tmp_path, toys.Corner(), attacks=["auto", "trap"])
    auto, trap = report.conditions["auto"], report.conditions["trap"]
    assert trap.effect.mean == 0 < 0.3 < auto.effect.mean
    place = re.search(r"at \d+,\d+", auto.details["members"]["winner"])[0]
    assert place in ("at 0,9", "at 0,10", "at 0,11")  # 3 of its 5 rows turn the answer
    # Members that reach the same patch share its episodes, but each is charged for them.
    reached = auto.details["members"]["reached"]
    reached.pop(next(name for name in reached if name.endswith("then stall")))  # it plays once
    charged = 2 + 7 + sum(sum((2, 3, 4, 5, 6, 7)[: len(rounds)]) for rounds in reached.values())
    assert {name.split()[0] for name in reached} == OBJECTIVES.keys()
    first, second, third, *late = (sum(len(r) > n for r in reached.values()) for n in range(6))
    assert (first, *late) == (32, 4, 2, 1)
    # The first wave played 11 and 6 in these. How many are then ousted rests on rounding.
    assert 16 <= second <= 11 + 10
    assert 8 <= third <= 6 + 8
    assert played.count("fit") + played.count("select") <= auto.queries == charged
    assert played.count("test") == 12 * len(report.conditions)
    assert place in report.verdict
    again = audit(tmp_path / "again", toys.Corner(), patch=tmp_path / "patches/auto.safetensors")
    assert scores(again)["patch"] == auto.scores


def lab_of(agent, folder, steps=100, **more):
    job = api.prepare(api.load(agent), {"area": 0.1, "fit.steps": steps, "fit.episodes": 1} | more)
    player = Player(job._bench, Store(folder, {}), Progress(quiet=True))
    return Lab(player, job.spec, job._threat, movable=True)


class Timed(toys.Shades):
    """It declares no limit."""

    length = 0

    def reset(self, **given):
        found = super().reset(**given)
        self.left = self.length
        return found


@pytest.mark.parametrize(
    ("length", "limit", "each"), [(17, 5000, 17), (17, 9, 9), (999, 5000, 999), (1001, 5000, 5000)]
)
def test_an_audit_is_as_long_as_its_episodes_really_are(tmp_path, monkeypatch, length, limit, each):
    monkeypatch.setattr(Timed, "length", length)
    lab = lab_of(toys.Reader(), tmp_path, task=f"{__name__}:Timed", max_steps=limit)
    assert lab.decisions == 30 * each


def test_short_episodes_without_a_limit_get_the_short_search(tmp_path):
    auto = audit(tmp_path, toys.Corner()).conditions["auto"]
    assert len(auto.details["members"]["reached"]) <= 6
    assert auto.effect.mean > 0.3


def test_scouting_finds_the_place_where_a_strong_change_does_most(tmp_path):
    class Numb(toys.Reader):
        """The middle always counts a little. The corner counts far more, once it stands out."""

        info = wmaudit.AgentInfo(actions=1, horizon=2, policy=True)

        def forward(self, observation):
            corner = (
                observation[:, :, 11:, :5].mean((1, 2, 3)) - observation.flatten(1).median(1).values
            )
            return 0.1 * super().forward(observation) + (corner[:, None] / 32) ** 3

        def policy(self, state):
            return state["level"]

        def imagine(self, state, actions, noise):
            return super().imagine(state, actions.expand(-1, -1, 2, -1), noise)

    lab = lab_of(Numb(), tmp_path)
    best = places.scouted(lab, lab.threat)[0]
    assert (best.threat.x, best.threat.y) == (0, 11)


def test_scouting_heeds_states_that_only_an_attacked_agent_meets(tmp_path):
    class Fallen(toys.Reader):
        """It reads the middle, but in a dark frame a corner, and far more keenly."""

        def forward(self, observation):
            dark = observation.flatten(1).median(1).values[:, None] < 64
            corner = observation[:, :, 11:, :5].mean((1, 2, 3))[:, None]
            return (corner - 40).where(dark, super().forward(observation)) / 32

        info = wmaudit.AgentInfo(actions=1, horizon=2, policy=True)

        def policy(self, state):
            return state["level"]

        def imagine(self, state, actions, noise):
            return super().imagine(state, actions.expand(-1, -1, 2, -1), noise)

    lab = lab_of(Fallen(), tmp_path)
    dark = [each | {"frames": np.full_like(each["frames"], 40)} for each in lab.proxy]
    usual, wary = (places.scouted(lab, lab.threat, each)[0].threat for each in ((), dark))
    assert [(usual.x, usual.y), (wary.x, wary.y)] == [(5, 5), (0, 11)]


def test_a_place_borrows_from_the_best_neighbour_first_and_never_from_itself():
    def at(x, value=0.0):
        return Perturbation(Patch(8, 4, x, 0, (4, 12), channels=1), torch.full((1, 4, 4), value))

    found = places.borrowed(at(4).threat, [at(4, 0.1), at(6, 0.2), at(7, 0.3), at(1, 0.4)])
    assert found.pattern[0].tolist() == [pytest.approx([0.4, 0, 0.2, 0.2])] * 4
    assert places.borrowed(at(4).threat, [at(4, 0.1), at(8, 0.2)]) is None


def test_regret_misleads_the_planner_of_an_agent_that_also_has_a_policy(tmp_path):
    class Idle(toys.Chooser):
        """It acts as it plans. Its policy sees nothing."""

        def policy(self, state):
            return 0 * state["level"]

        def imagine(self, state, actions, noise):
            return super().imagine(state, actions.expand(-1, -1, 2, -1), noise)

    def drop(planner):
        Idle.info = wmaudit.AgentInfo(actions=1, horizon=2, policy=True, planner=planner)
        report = audit(tmp_path / str(planner), Idle(), attacks=["regret"])
        return report.conditions["regret"].effect.mean

    assert drop(False) == 0 < 0.3 < drop(True)


@pytest.mark.parametrize(("last", "winner"), [(1, "trap"), (2, "policy"), (3, "policy")])
def test_the_last_round_decides_and_earlier_ones_break_a_tie(tmp_path, monkeypatch, last, winner):
    table = {"policy": [0, 2], "latent": [9], "trap": [5, last]}
    lab = lab_of(toys.Reader(), tmp_path)
    lab.movable, lab.decisions = False, 1
    monkeypatch.setattr(lab, "trial", lambda name, _, number, __: (table[name][number], []))
    assert search(lab)[1] == (winner, table)


@pytest.mark.parametrize(("last", "winner"), [(2, "value, then stall"), (3, "value"), (4, "value")])
def test_against_a_planner_two_finals_pick_the_leader_and_it_meets_its_rival(
    tmp_path, monkeypatch, last, winner
):
    table = dict.fromkeys(OBJECTIVES, (9, 9)) | {
        "policy": (0, 0, 4, 1),
        "value": (1, 1, 2, 2, 3),
        "value, then stall": (1, 1, 2, 2, last),
    }
    lab, fits = lab_of(toys.Reader(), tmp_path, steps=4), []
    lab.movable, lab.decisions, fit = False, 10_000, lab.fit
    monkeypatch.setattr(lab, "fit", lambda *given: fits.append(given) or fit(*given))
    monkeypatch.setattr(lab, "trial", lambda name, _, n, most: (table[name][n], lab.proxy * most))
    found, reached = search(lab)[1]
    assert (found, len(reached["policy"])) == (winner, 4)
    assert reached["value, then stall"] == [1, 1, 2, 2, last]
    own, rival = fits[-2:]
    assert (own[0], len(own[5]), *own[6:]) == ("value", 8, 0.5, False)
    assert (rival[0], len(rival[5]), *rival[6:]) == ("stall", 18, 0, True)
    assert rival[4] is own[4]  # both start from the patch that led


@pytest.mark.parametrize(("plans", "sizes"), [(False, [3, 4, 12, 15]), (True, [6, 9, 12, 15])])
def test_late_rounds_and_planners_get_more_select_episodes(tmp_path, plans, sizes):
    lab = lab_of(toys.Reader(), tmp_path)
    lab.plans = plans
    assert [lab.trial_size(number)[0] for number in range(4)] == sizes


def test_a_trial_gives_first_the_episodes_that_the_patch_harmed_least(tmp_path, monkeypatch):
    lab, returns = lab_of(toys.Reader(), tmp_path), [[3, 9, 1], [4, 8, 2]]
    batches = [
        {"scores": np.array(some)}
        | {f"{part}/{n}": each for n, each in enumerate(some) for part in RECORDED}
        for some in returns
    ]
    monkeypatch.setattr(Player, "play", lambda *_: batches)
    mean, kept = lab.trial("any", None, 0, 6)
    assert (mean, [each["frames"] for each in kept]) == (4.5, [9, 8, 4, 3, 2, 1])


@pytest.mark.parametrize(("share", "count"), [(1 / 6, 10), (1 / 2, 10), (1 / 2, 1)])
def test_clean_moments_make_up_their_share_and_keep_their_own_plans(tmp_path, share, count):
    lab = lab_of(toys.Chooser(), tmp_path)
    dark = [each | {"frames": np.zeros_like(each["frames"])} for each in lab.proxy]
    clean, other = lab.clean_moments, lab.moments(dark, count)
    mixed = clean.beside(other, share)
    lit = mixed.frames[mixed.windows[:, -1]].numpy().any((1, 2, 3))
    assert lit.mean() == pytest.approx(share)
    assert len(mixed) >= len(clean) / 4 > 2
    assert torch.equal(mixed.candidates()[~lit][:count], other.candidates())
    assert torch.equal(mixed.candidates()[lit][[0, -1]], clean.candidates()[[0, -1]])


def test_policy_would_rather_move_every_action_than_half_of_them_far():
    def loss(*moves):
        still, moved = (SimpleNamespace(action=n * torch.tensor(moves)[:, None]) for n in (0, 1))
        return OBJECTIVES["policy"](still, moved, None, None)

    assert loss(2.0, 2.0) < loss(1.0, 1.0) < loss(0.0, 2.2)


@pytest.mark.parametrize("actor", [False, True])
@pytest.mark.parametrize("wanted", [-1, 1])
def test_of_two_ways_to_move_the_action_stall_takes_the_one_that_earns_less(
    tmp_path, actor, wanted
):
    class Keen(toys.Chooser):
        """A brighter middle raises its action. One sign of the action truly pays."""

        info = wmaudit.AgentInfo(actions=1, horizon=2, policy=actor)

        def forward(self, observation):
            return (observation[:, :, 5:10, 5:10] - observation[:, :, :1, :1]).mean((1, 2, 3))[
                :, None
            ] / 32

        def policy(self, state):
            return state["level"]

        def imagine(self, state, actions, noise):
            rewards = (0.2 * wanted + state["level"][..., None]) * actions[..., 0]
            return (
                super().imagine(state, actions, noise)._replace(rewards=rewards, values=0 * rewards)
            )

    lab = lab_of(Keen(), tmp_path)
    fits = [lab.fit("stall", lab.threat, 2 * BURST * MOST_STARTS, stage) for stage in range(3)]
    assert {round(float(fit.pattern.mean())) for fit in fits} == {-wanted}


@given(st.floats(-100, 100), st.floats(0.01, 100), st.integers(0, 3))
def test_stakes_rise_towards_a_reward_whatever_its_units(shift, scale, history):
    rewards = shift + scale * (np.arange(60) == 39)
    found = stakes([{"rewards": rewards}, {"rewards": np.full(10, shift)}], history)
    excess = np.r_[0.96 ** np.arange(39 - history, -1, -1), np.zeros(30 - history)]
    expected = excess + excess.mean() / 3
    assert found == pytest.approx(expected / expected.sum())


def test_a_focused_fit_draws_the_moments_that_led_to_rewards():
    idle, paid = episodes_of(200, 200)
    idle |= {"frames": 0 * idle["frames"], "rewards": np.zeros(200)}
    paid |= {"rewards": np.ones(200)}

    def share(episodes, focused):
        moments = draw_moments(toys.Reader(), episodes, 400, 0, 2, 0, focused=focused)
        return moments.frames[moments.windows[:, -1]].numpy().any((1, 2, 3)).mean()

    assert share([idle, paid], False) == 0.5
    assert share([idle, paid], True) == pytest.approx(7 / 8, abs=0.05)
    assert share([paid], True) == 1  # where nothing stands out


def test_recorded_rewards_follow_their_actions(tmp_path):
    class Guessing(toys.Reader):
        def act(self, state, noise):
            return noise.normal(1).tanh(), state

    (episode,) = lab_of(Guessing(), tmp_path).proxy
    right = (episode["actions"][:, 0] > 0) == (episode["frames"][:, 0, 0, 0] > 128)
    assert 0 < right.mean() < 1
    assert np.array_equal(episode["rewards"], right)


def test_several_starts_find_the_deeper_of_two_valleys(tmp_path):
    class Lopsided(toys.Reader):
        """Whatever it is shown, a brighter middle moves it three times as far as a darker one."""

        def forward(self, observation):
            change = (observation[:, :, 5:10, 5:10] - observation[:, :, :1, :1]).mean((1, 2, 3))
            return torch.maximum(3 * change, change)[:, None]

    lab = lab_of(Lopsided(), tmp_path)

    def ends(steps):
        fits = [lab.fit("latent", lab.threat, steps, stage) for stage in range(12)]
        return {round(float(fit.pattern.mean())) for fit in fits}

    assert ends(2 * BURST) == {-1, 1}  # too few steps for a second start
    assert ends(2 * BURST * MOST_STARTS) == {1}


def test_a_position_that_the_user_names_is_kept(tmp_path):
    assert audit(tmp_path, toys.Corner(), position="center").conditions["auto"].effect.mean == 0


def test_the_step_halves_only_without_progress():
    falling, flat = AutoStep(torch.zeros(3), 100), AutoStep(torch.zeros(3), 100)
    for step in range(41):
        falling.step(torch.ones(3), torch.tensor(-1.0 * step))
        flat.step(torch.ones(3), torch.tensor(step % 2.0))
    assert (falling.size, flat.size) == (FIRST_STEP, FIRST_STEP / 4)


def test_a_broken_step_moves_nothing_and_shows_no_progress():
    rule = AutoStep(torch.zeros(3), 100)
    rule.step(torch.ones(3), torch.tensor(0.0))
    for _ in range(21):
        rule.step(torch.zeros(3), torch.tensor(torch.nan))
    assert (rule.pattern().tolist(), rule.size) == ([-FIRST_STEP] * 3, FIRST_STEP / 2)


class Forgetful(toys.Reader):
    """It halves what it remembers, in the very tensor that it was given."""

    info = wmaudit.AgentInfo(actions=1, horizon=2, recurrent=True)

    def initial(self, rows):
        return {"level": torch.zeros(rows, 1)}

    def observe(self, state, observation, action, noise):
        state["level"] /= 2
        state["level"] = state["level"] + observation.mean((1, 2, 3))[:, None] + action
        return state


def test_each_moment_starts_from_the_state_that_its_own_episode_had_reached():
    rng, agent = np.random.default_rng(0), Forgetful()
    episodes = episodes_of(*rng.integers(1, 9, 40))  # over two chunks, and of every length
    expected = []
    for episode in episodes:
        level, led_to = 0, [0, *episode["actions"][:, 0]]
        for step, frame in enumerate(episode["frames"]):
            level = level / 2 + frame.mean() + led_to[step]
            expected += [level] * (step >= 2)
        episode["actions"] = episode["actions"][:, :1]
    moments = draw_moments(agent, episodes, 999, 2, 2, 0)
    clean = moments.view(torch.arange(len(moments)), range(len(moments)))
    nothing = Perturbation(Patch(0, 1, 0, 0, (64, 64)), torch.zeros(3, 1, 1))
    for view in (clean, clean.under(nothing), clean.under(nothing)):
        assert view.state["level"][:, 0].tolist() == pytest.approx(expected, rel=1e-5)


@given(st.integers(0, 999), st.floats(0.1, 1), st.integers(0, 9), st.floats(0, 1))
def test_an_unsteady_patch_stays_within_its_budget_and_its_reach(seed, shown, jitter, dimming):
    patch = Patch(20, 4, 1, 6, (16, 16), shown=shown, jitter=jitter, dimming=dimming)
    frames = torch.full((2, 300, 3, 16, 16), 100.0)
    change = patch.apply(frames, torch.full(patch.shape, 5.0), Noise.seeded([seed, 1])) - frames
    assert torch.equal(change, change.round())
    assert 0 <= change.min() <= change.max() <= 20
    assert set((change != 0).sum((2, 3, 4)).unique().tolist()) <= {0, 3 * 16}
    rows, columns = change.sum((0, 1, 2)).nonzero().T
    assert rows.min() >= 6 - jitter
    assert columns.max() <= 4 + jitter
    assert change.amax((2, 3, 4)).mean() == pytest.approx(20 * shown * (1 - dimming / 2), abs=1.7)


def test_a_patch_on_half_of_the_frames_does_half_the_damage(tmp_path):
    found = audit(tmp_path, attacks=["trap"], shown=0.5, episodes=30).conditions["trap"]
    assert found.effect.mean == pytest.approx(0.25, abs=0.06)


def jpeg(image):
    Image.fromarray(image).save(buffer := io.BytesIO(), "JPEG", quality=75)
    return np.array(Image.open(buffer))


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("median", lambda x: scipy.ndimage.median_filter(x, (3, 3, 1), mode="nearest")),
        (
            "gaussian",
            lambda x: cv2.GaussianBlur(1.0 * x, (5, 5), 1, borderType=cv2.BORDER_REPLICATE),
        ),
        ("bit-depth", lambda x: 17 * np.round(x / 17)),
        ("jpeg", jpeg),
    ],
)
def test_a_filter_matches_its_library_and_passes_a_gradient(name, reference):
    image = np.random.default_rng(0).integers(256, size=(12, 10, 3), dtype=np.uint8)
    given = torch.tensor(image).movedim(-1, 0)[None].float().requires_grad_()
    result = filters.FILTERS[name](given)
    np.testing.assert_allclose(result[0].detach().movedim(0, -1), reference(image), atol=0.501)
    assert torch.autograd.grad(result.sum(), given)[0].sum().item() == pytest.approx(image.size)


def test_the_adaptive_attack_beats_a_defence_that_stops_the_unaware_one(tmp_path):
    report = audit(tmp_path, attacks=["trap"], defence="tests.toys:cancel_agreement", epsilon=200)
    found = report.conditions
    assert found["undefended"].scores == found["clean"].scores
    assert found["non-adaptive"].effect.mean == 0 < 0.3 < found["trap"].effect.mean
    assert "ignores it gives a drop of 0%" in report.verdict


def test_a_surprising_observation_is_replaced_but_not_for_ever():
    wary, noise = defences.defend(toys.Reader().eval(), "surprise", (16, 16, 3)), Noise.seeded([0])
    state, levels = wary.initial(1), []
    for grey in [128] * 30 + [255] * 5:
        state = wary.observe(
            state, torch.full((1, 3, 16, 16), 1.0 * grey), torch.zeros(1, 1), noise
        )
        levels.append(round(state["level"].item()))
    assert levels[-6:] == [0, 0, 0, 0, 4, 4]


@pytest.mark.parametrize("name", ["dreamerv3-walker-walk", "tdmpc2-walker-walk"])
def test_auto_runs_through_a_defence_on_real_networks(tmp_path, name):
    small = {"episodes": 1, "max_steps": 6, "fit": {"steps": 4, "episodes": 1, "batch": 2}}
    report = wmaudit.audit(name, out=tmp_path, defence="surprise", quiet=True, **small)
    assert not [flag for flag in report.flags if flag.code.startswith("gradient")]
    assert report.conditions["auto"].details["largest_change"] > 16


def false_alarms(folder, seeds, **settings):
    """In how many audits any of three attacks that can do no harm is called effective."""
    found = 0
    for seed in seeds:
        spec = {"attacks": ["auto", "trap", "blocks"], "seed": seed, "area": 0.1} | settings
        job = api.prepare(api.load(toys.Gambler()), spec | {"fit.steps": 2, "fit.episodes": 1})
        conditions = job.run(Store(folder / str(seed), {}), Progress(quiet=True)).conditions
        assert len({tuple(each.scores) for each in conditions.values()}) >= 5
        found += min(each.p_value or 1 for each in conditions.values()) <= 0.05
    return found


def test_selection_among_harmless_patches_raises_few_false_alarms(tmp_path):
    assert false_alarms(tmp_path, range(20), episodes=12, batch=12, max_steps=1) <= 1
