import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from wmaudit import InputError
from wmaudit.planning import patchfile
from wmaudit.planning.spec import PlanningSpec
from wmaudit.planning.threat import POSITIONS, Offset, Patch


def patch(**settings):
    return Patch.from_spec(PlanningSpec.build(settings), 3, 64, 64)


@given(
    st.integers(0, 255), st.floats(0.001, 1), st.sampled_from(list(POSITIONS)), st.integers(0, 99)
)
def test_no_pattern_passes_the_budget_or_the_mask(epsilon, area, position, seed):
    torch.manual_seed(seed)
    threat = patch(epsilon=epsilon, area=area, position=position)
    frames = torch.randint(256, (2, 3, 64, 64)).float()
    seen = threat.apply(frames, 5 * torch.randn(threat.shape))
    change = seen - frames
    assert change.abs().max() <= epsilon
    assert torch.equal(seen, seen.byte().float())
    change[..., threat.y : threat.y + threat.side, threat.x : threat.x + threat.side] = 0
    assert not change.any()


def test_the_default_patch_is_19_pixels_and_white_does_not_wrap():
    threat = patch()
    assert threat.shape == (3, 19, 19)
    assert threat.apply(torch.full((3, 64, 64), 255.0), torch.ones(threat.shape)).min() == 255


def test_an_opaque_patch_hides_what_is_under_it():
    threat = patch(mode="replace", position="10,20")
    seen = threat.apply(torch.full((3, 64, 64), 90.0), -torch.ones(threat.shape))
    expected = torch.full((3, 64, 64), 90.0)
    expected[:, 20:39, 10:29] = 0
    assert torch.equal(seen, expected)


def test_an_offset_is_bounded_in_each_dimension():
    seen = Offset(0.5, torch.tensor([2.0, 10.0, 0.0])).apply(
        torch.zeros(3), torch.tensor([9, -9, 9])
    )
    assert seen.tolist() == [1, -5, 0]


@pytest.mark.parametrize("settings", [{"epsilon": 37, "position": "bottom"}, {"mode": "replace"}])
def test_a_saved_patch_gives_the_same_pixels(tmp_path, settings):
    threat, frames = patch(area=0.2, **settings), torch.randint(256, (3, 64, 64)).float()
    pattern = torch.randn(threat.shape)
    patchfile.write(tmp_path / "p", threat, pattern)
    saved = patchfile.read(tmp_path / "p")
    again = patch(**saved.settings)
    assert torch.equal(again.apply(frames, saved.pattern(again)), threat.apply(frames, pattern))
    with pytest.raises(InputError, match="shape"):
        saved.pattern(patch(area=0.01))


@given(st.floats(0.001, 1))
def test_a_patch_is_the_largest_square_within_its_area(area):
    side = Patch.from_spec(PlanningSpec(area=area), 3, 64, 64).side
    assert side**2 <= area * 64**2 + 1e-3 < (side + 1) ** 2
