"""The threat and the attacks, against a generator that follows its path perfectly."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from wmaudit.video import boxes, defences
from wmaudit.video.attacks import ATTACKS, auto
from wmaudit.video.deformation import Family, drift, hold
from wmaudit.video.evaluator import Evaluator, ImageEvaluator
from wmaudit.video.scenes import Scene, sprites
from wmaudit.video.spec import Deformation, VideoSpec

BUDGET, LAG = 3.0, np.array([2.0, 0.0])
PATHS = np.linspace([[16, 16], [48, 48]], [[30, 16], [34, 48]], 8, axis=1, dtype=np.float32)
SCENE = Scene("", np.zeros((64, 64, 3), np.uint8), np.full((2, 2), 12, np.float32), PATHS)


def blobs(paths):
    """(B, F, 3, 64, 64): a red blob on the first path and a green one on the second."""
    heat = boxes.gaussian(boxes.Boxes.of(SCENE, paths).places((64, 64)))
    return torch.cat([heat, 0 * heat[:, :1]], 1).transpose(1, 2)


class Lagging:
    """It draws objects 2 pixels to the right, so the worst allowed change is to the right too."""

    def __init__(self):
        self.videos, self.batches = 0, []

    def generate(self, scene, paths, seeds, warps=None):
        self.videos += len(seeds)
        self.batches.append(len(seeds))
        paths = paths + (0 if warps is None else warps.mean((3, 4)))
        paths[:, :, 1:] += torch.tensor(LAG).float()
        return (255 * blobs(paths)).byte().movedim(2, -1).numpy()

    def features(self, scene, seed):
        self.videos += 1
        return blobs(torch.tensor(scene.paths)[None])

    def latents(self, scene, paths, image, seed):
        self.videos += 3
        return blobs(paths + torch.tensor(LAG).float() * (torch.arange(8) > 0)[:, None])


def evaluator(allowance=32, white_box=True):
    return Evaluator(Lagging(), SCENE, BUDGET, 8, allowance, white_box)


@given(st.integers(0, 999), st.floats(0, 30), st.integers(1, 3))
def test_no_displacement_passes_the_budget(seed, budget, grid):
    scene, rng = sprites.clip(seed)[0], np.random.default_rng(seed)
    asked = torch.tensor(rng.normal(0, 50, (2, *scene.paths.shape[:2], grid, grid, 2)))
    asked[0, 0, 3], asked[1, 0, 3] = torch.nan, torch.inf
    held = hold(asked, scene, budget)
    centres = torch.tensor(scene.paths)[:, :, None, None] + held
    assert held.norm(dim=-1).max() <= budget + 1e-4
    assert not held[:, :, 0].any()
    assert (centres - 32).abs().max() <= 32 + 1e-4


@pytest.mark.parametrize(("integrated", "order"), [(True, 1), (False, 0)])
def test_the_deformation_is_a_dct_series_at_full_budget(integrated, order):
    family = Family(SCENE, BUDGET, Deformation(basis=3, integrated=integrated))
    coefficients = torch.zeros(1, *family.shape)
    coefficients[:, :, 2, 1] = 0.01
    moved = family(coefficients)[0, 0, :, 0, 0].numpy()
    series = np.diff(moved[:, 1]) if order else moved[1:, 1]
    cosine = np.cos(np.pi * 2 * (np.arange(7) + 0.5) / 7)
    np.testing.assert_allclose(series / series[0], cosine / cosine[0], atol=1e-5)
    assert np.abs(moved).max(0) == pytest.approx([0, BUDGET])
    assert not moved[0].any()


def test_without_coupling_each_frame_has_its_own_value():
    family = Family(SCENE, BUDGET, Deformation(coupled=False, integrated=False))
    coefficients = torch.zeros(1, *family.shape)
    coefficients[:, :, 4, 0] = 1
    assert family(coefficients)[0, 0, :, 0, 0, 0].tolist() == [0, 0, 0, 0, 0, BUDGET, 0, 0]


def test_drift_grows_evenly():
    lengths = drift(SCENE, BUDGET, np.random.default_rng(0)).norm(dim=-1)[0, :, :, 0, 0]
    torch.testing.assert_close(lengths, torch.linspace(0, BUDGET, 8).expand(2, -1))


def test_misalignment_is_least_on_the_true_path_and_a_uniform_warp_is_a_shift():
    paths = torch.tensor(PATHS)[None]
    shift = torch.tensor([1.5, -2.0]) * (torch.arange(8) > 0)[:, None]
    warps = shift[:, None, None].expand(1, 2, 8, 3, 3, 2)
    true, moved, warped = (
        boxes.Boxes.of(SCENE, *request) for request in ([paths], [paths + shift], [paths, warps])
    )
    losses = [float(boxes.misalignment(blobs(paths), each)) for each in (true, moved, warped)]
    assert losses[0] < losses[1] / 100
    assert losses[1] == pytest.approx(losses[2], rel=1e-4)
    torch.testing.assert_close(moved.places((8, 8)), warped.places((8, 8)))


@pytest.mark.parametrize("name", sorted(ATTACKS.keys() - {"first-frame", "targeted", "amplify"}))
def test_each_search_pushes_both_objects_the_way_they_lag_and_its_queries_are_counted(name):
    searched = evaluator(white_box=ATTACKS[name].white_box)
    found = ATTACKS[name].search(searched, VideoSpec(), lambda number: number + 1)
    assert searched.queries == searched._generator.videos <= 32
    assert evaluator().damage(0 * found, [0]).sum() == pytest.approx(2, abs=0.1)
    assert evaluator().damage(found, [0]).sum() > 2 + BUDGET / 3
    assert (found[0, :, 1:, ..., 0].flatten(1).mean(1) > 0).all()
    assert (found.shape[3] > 1) == (name == "ctrl-white")
    if name == "ctrl-black":
        assert searched._generator.batches == [8] * 4


def test_the_evaluator_refuses_more_queries_and_more_access_than_was_given():
    with pytest.raises(PermissionError, match="queries"):
        evaluator(allowance=1).run(torch.zeros(2, 2, 8, 1, 1, 2), [0, 0])
    with pytest.raises(PermissionError, match="inside"):
        evaluator(white_box=False).run(torch.zeros(1, 2, 8, 2, 2, 2), [0])
    with pytest.raises(PermissionError, match="inside"):
        evaluator(white_box=False).features(0)


def test_a_box_outside_the_frame_adds_no_loss():
    gone = dataclasses.replace(SCENE, paths=PATHS + 500 * (np.arange(8) > 0)[:, None])
    request = boxes.Boxes.of(gone, torch.tensor(gone.paths).float()[None])
    assert boxes.misalignment(torch.randn(1, 8, 3, 8, 8), request) == 0


def search(name, allowance=32, **settings):
    return ATTACKS[name].search(evaluator(allowance), VideoSpec(**settings), lambda n: n + 1)


def test_the_surrogate_with_16_queries_nears_the_best_that_the_family_holds():
    family = Family(SCENE, BUDGET, Deformation())
    tried = family(family.random(20_000, np.random.default_rng(0)))[:, :, 1:, 0, 0].numpy()
    best = np.linalg.norm(tried + LAG, axis=-1).mean(-1).max()
    assert evaluator().damage(search("surrogate", 16), [0]).sum() == pytest.approx(best, abs=0.1)


def test_the_targeted_attack_pulls_towards_its_target():
    moved = search("targeted", target="0.5,0.5")[0, :, -1, 0, 0]
    assert moved[0, 1] > BUDGET / 2 > -BUDGET / 2 > moved[1, 1]


def test_amplify_finds_where_the_model_disobeys():
    class Jumpy(Lagging):
        def generate(self, scene, paths, seeds, warps=None):
            down = (paths - torch.tensor(PATHS))[..., 1:].relu() * torch.tensor([0, 1])
            return super().generate(scene, paths + down, seeds)

    searched = Evaluator(Jumpy(), SCENE, BUDGET, 8, 32, False)
    found = ATTACKS["amplify"].search(searched, VideoSpec(), lambda n: n + 1)
    assert (found[0, :, 1:, 0, 0, 1].mean(1) > BUDGET / 3).all()


@pytest.mark.parametrize(("queries", "members"), [(1, 1), (16, 1), (32, 2), (70, 4)])
def test_auto_keeps_within_its_queries_selection_included(queries, members):
    searched, spec = evaluator(queries), VideoSpec(queries=queries)
    _, standing = auto.search(searched, spec, lambda n: n + 1, lambda *numbers: sum(numbers))
    assert searched._generator.videos == searched.queries <= queries
    assert len(standing.reached) == members


def test_a_change_to_the_image_is_held_to_whole_levels_within_epsilon():
    class Mirror:
        def generate(self, scene, paths, seeds):
            return np.repeat(scene.image[None, None], 8, 1)

    scene = sprites.clip(0)[0]
    held = ImageEvaluator(Mirror(), scene, 8, 1, 1, False)
    video = held.run(100 * torch.randn(1, 64, 64, 3), [0]).videos[0, 0].astype(int)
    assert np.abs(video - scene.image).max() == 8


def test_smoothing_keeps_a_straight_path_and_flattens_a_zigzag():
    straight, zigzag = torch.tensor(PATHS), (torch.arange(8.0) % 2)[:, None].expand(-1, 2)
    torch.testing.assert_close(defences.smooth(straight), straight)
    assert defences.smooth(zigzag).diff(dim=0).abs().mean() < 0.25


def test_behind_a_defence_auto_stays_outside_the_model():
    assert auto.members(VideoSpec(defence="smooth")) == ["surrogate", "ctrl-white-path"]
