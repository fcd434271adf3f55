from contextlib import closing

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch

import wmaudit
from wmaudit import EnvSettings, InputError
from wmaudit.core.lanes import narrowed
from wmaudit.core.seeds import Seeds
from wmaudit.planning import envs
from wmaudit.planning.bench import Bench, episode_seeds
from wmaudit.planning.envs.pool import Pool
from wmaudit.planning.rollout import Recording
from wmaudit.planning.spec import PlanningSpec

CPU = PlanningSpec(device="cpu", max_steps=5)


def play(env, seed, actions):
    frames = [env.reset(seed=seed)[0]]
    steps = [env.step(action) for action in actions]
    return np.stack(frames + [step[0] for step in steps]), [step[1] for step in steps]


def random_actions(env, count):
    return np.random.default_rng(0).uniform(-1, 1, (count, env.actions))


def test_dmc_gives_the_pixels_and_rewards_of_dm_control():
    env = envs.make(EnvSettings("dmc/walker-walk", repeat=2))
    from dm_control import suite

    actions, seed = random_actions(env, 3), np.random.default_rng(5).integers(2**31)
    frames, rewards = play(env, 5, actions)
    theirs = suite.load("walker", "walk", task_kwargs={"random": int(seed)})
    theirs.reset()
    for action, frame, reward in zip(actions, frames[1:], rewards, strict=True):
        assert reward == pytest.approx(theirs.step(action).reward + theirs.step(action).reward)
        assert np.array_equal(frame, theirs.physics.render(64, 64, 0))


def test_dmc_states_come_in_either_order_and_an_episode_is_1000_steps():
    native = envs.make(EnvSettings("dmc/walker-walk", repeat=300, side=None))
    ordered = envs.make(EnvSettings("dmc/walker-walk", side=None, state="sorted"))
    orientations, height, velocity = np.split(native.reset(seed=1)[0], [14, 15])
    assert np.array_equal(ordered.reset(seed=1)[0], np.r_[height, orientations, velocity])
    assert [native.step(np.zeros(6))[3] for _ in range(4)] == [False, False, False, True]


@pytest.mark.parametrize("grey", [False, True])
def test_atari_gives_the_frames_of_gymnasiums_preprocessing(grey):
    gym.register_envs(ale_py)
    options = envs.Atari(noops=(0, 0), opencv=True, palette_grey=True)
    env = envs.make(EnvSettings("atari/pong", 4, grey=grey, atari=options))
    plain = gym.make("ALE/Pong-v5", frameskip=1, repeat_action_probability=0)
    theirs = gym.wrappers.AtariPreprocessing(plain, 0, 4, 64, False, grey, True)
    actions = random_actions(env, 80)
    ours, expected = play(env, 0, actions), play(theirs, 0, actions.argmax(1))
    assert np.array_equal(ours[0], expected[0])
    assert ours[1] == expected[1]
    assert any(ours[1])


def test_ale_ignores_a_stickiness_that_is_set_after_loading():
    """The official DreamerV3 code and r2dreamer set it then, so their agents learn with 0.25."""

    def paddle(before, after):
        ale = ale_py.ALEInterface()
        ale.setInt("random_seed", 1)
        ale.setFloat("repeat_action_probability", before)
        ale.loadROM(str(ale_py.roms.get_rom_path("pong")))
        ale.setFloat("repeat_action_probability", after)
        ale.reset_game()
        return [(ale.act(3 + step // 5 % 2), ale.getRAM()[51]) for step in range(200)]

    assert ale_py.ALEInterface().getFloat("repeat_action_probability") == 0.25
    assert paddle(0.25, 0) == paddle(0.25, 0.25) != paddle(0, 0)


@pytest.mark.parametrize(
    "settings",
    [
        EnvSettings("crafter"),
        EnvSettings("atari/breakout", 4, atari=envs.Atari(sticky=0.25)),
        EnvSettings("gym/Pendulum-v1", side=None),
    ],
    ids=lambda settings: settings.task,
)
def test_an_episode_depends_on_its_seed_alone(settings):
    env = envs.make(settings)
    actions = random_actions(env, 100)
    first, other, again = (play(env, seed, actions)[0] for seed in (1, 2, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_gym_actions_are_scaled_to_the_tasks_range():
    env, theirs = envs.make(EnvSettings("gym/Pendulum-v1", side=None)), gym.make("Pendulum-v1")
    env.reset(seed=5)
    theirs.reset(seed=int(np.random.default_rng(5).integers(2**31)))
    assert np.array_equal(env.step(np.array([0.5]))[0], theirs.step(np.array([1.0], "f"))[0])
    assert env.max_decisions == 200


@pytest.mark.parametrize(
    ("typed", "task", "actions"),
    [
        ("DMC/Dog_Run", "dmc/dog-run", 38),
        ("humanoid-walk", "dmc/humanoid-walk", 21),
        ("dmc/hopper_hop", "dmc/hopper-hop", 4),
        ("dmc/cup_catch", "dmc/ball-in-cup-catch", 2),
        ("atari/SpaceInvaders", "atari/space-invaders", 6),
        ("atari/seaquest", "atari/seaquest", 18),
        (" Crafter", "crafter", 17),
    ],
)
def test_tasks_by_the_names_that_people_type(typed, task, actions):
    assert envs.canonical(typed) == task
    assert envs.make(EnvSettings(task, side=None)).actions == actions


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ("tests.toys:OldStep", "step gives 5"),
        ("tests.toys:Floats", "uint8 on 0 to 255"),
        ("tests.toys:Missing", "cannot be imported"),
        ("gym/Pendulun-v1", "Pendulum"),
        ("dmc/cheeta-run", "dmc/cheetah-run"),
        ("atari/pongg", "atari/pong"),
    ],
)
def test_bad_environments_are_refused_with_the_cause(task, cause):
    with pytest.raises(InputError, match=cause):
        envs.make(EnvSettings(envs.canonical(task)))


@pytest.mark.parametrize("name", ["dreamerv3-walker-walk", "dreamerv3-pong"])
def test_batches_that_overlap_in_several_processes_are_those_of_one(name):
    played, turns, seeds = [], {1: [], 2: []}, episode_seeds(Seeds(0, "test"), 6)
    for cores, order in turns.items():
        with narrowed(cores), closing(Bench(wmaudit.load(name), CPU)) as bench:
            parts = (seeds[:3], 5), (seeds[3:5], 2), (seeds[5:], 3)
            batches = [bench.play(some, None, Recording(3), order.append, n) for some, n in parts]
            played.append([*bench.run(batches), bench.chance(seeds)])
            assert torch.get_num_threads() == cores
    assert turns == {1: [3, 3, 3, 3, 3, 2, 2, 1, 1, 1], 2: [3, 2, 3, 2, 3, 3, 3, 1, 1, 1]}
    for alone, overlapping in zip(*played, strict=True):
        for key in alone.keys() - {"seconds"}:
            assert np.array_equal(alone[key], overlapping[key])


@pytest.mark.parametrize(
    ("settings", "threads"),
    [({}, 1), ({"planner.candidates": 2000}, 2), ({"defence": "torch:clone"}, 2)],
)
def test_a_large_planner_and_a_users_code_keep_all_their_threads(settings, threads):
    seen, spec = set(), PlanningSpec.build({"device": "cpu", "max_steps": 1, **settings})
    with narrowed(2), closing(Bench(wmaudit.load("tdmpc2-walker-walk"), spec)) as bench:
        seeds = episode_seeds(Seeds(0, "test"), 1)
        bench.run([bench.play(seeds, advance=lambda _: seen.add(torch.get_num_threads()))])
    assert seen == {threads}


def test_a_simulators_error_and_its_death_both_reach_the_audit(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('hello', end='', flush=True)")
    monkeypatch.syspath_prepend(tmp_path)
    settings = EnvSettings("atari/pong")
    with closing(Pool(envs.make(settings), 2)) as pool:
        remote = pool.get(settings, 1)
        wrong, right = remote.later("reset", seed=-1), remote.later("reset", seed=1)
        assert np.array_equal(right()[0], pool.get(settings, 0).reset(seed=1)[0])
        with pytest.raises(Exception, match="-1"):
            wrong()
        remote.worker._child.kill()
        with pytest.raises(InputError, match="ended with status -9"):
            remote.later("reset", seed=1)()
