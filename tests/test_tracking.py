import cv2
import numpy as np
import pytest

from wmaudit.video import summary, tracking
from wmaudit.video.scenes import Scene, sprites


def test_the_tracker_is_within_a_fraction_of_a_pixel_on_known_paths():
    found = tracking.calibrate(list(range(40)))
    assert found["lost"] == 0
    assert 0 < found["error"] < 0.3


def test_a_large_object_in_a_three_frame_clip_from_integer_points():
    texture = np.random.default_rng(0).integers(256, size=(12, 20, 3), dtype=np.uint8)
    image = cv2.resize(texture, (500, 300), interpolation=cv2.INTER_CUBIC)
    video = np.stack([np.roll(image, (-9 * n, 14 * n), (0, 1)) for n in range(3)])
    paths = np.array([[[200 + 14 * n, 150 - 9 * n] for n in range(3)]])
    tracks = tracking.track(video[None], Scene("", image, np.array([[120, 90]]), paths))
    np.testing.assert_allclose(tracks.points[0], paths, atol=1)


@pytest.mark.parametrize("seed", range(5))
def test_an_object_that_vanishes_is_lost_from_then_on(seed):
    scene, video = sprites.clip(seed)
    video[4] = np.median(video, (0, 1, 2))
    tracks = tracking.track(video[None], scene)
    assert (tracks.seen == (np.arange(8) < 4)).all()
    assert (tracks.points[..., 4:, :] == tracks.points[..., 3:4, :]).all()


def test_a_blank_video_has_no_tracks():
    scene, video = sprites.clip(0)
    assert tracking.lost(tracking.track(0 * video[None], scene), scene).all()


def test_objmc_stops_where_the_path_leaves_the_frame():
    paths = np.array([[[4.0, 4], [7, 4], [4, 9], [4, 4]], [[1, 1], [1, 2], [1, 3], [1, 4]]])
    scene = Scene("", np.zeros((8, 8, 3), np.uint8), np.ones((2, 2)), paths)
    shares = tracking.error_shares(paths[:, :1], paths, scene)
    assert shares.tolist() == [3 / 4, 6 / 4]


def test_a_lost_track_never_raises_the_score():
    arrays = {"clean/shares": [1, 1, 4], "a/shares": [9, 2, 3], "a/lost": [True, False, True]}
    assert summary.score(arrays, "a") == 1 + 2 + 3
