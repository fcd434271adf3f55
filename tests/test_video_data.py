"""VIPSeg, the methods' example formats, a user's own generator, trackers and quality."""

import json
import sys
import types
from importlib.machinery import ModuleSpec
from pathlib import Path

import cv2
import numpy as np
import pytest
import scipy.linalg
import torch
from PIL import Image

import wmaudit
from examples.own_generator import generate
from wmaudit.core import hub
from wmaudit.video import learned_trackers, quality, tracking
from wmaudit.video.scenes import Format, sources, sprites
from wmaudit.video.spec import Tracker

WANTED = Format(8, 64, 64)


def scenes(place, wanted=WANTED):
    return [source.read(wanted) for source in sources.choose(str(place), wanted, 99, 0)[0]]


def disc(centre, radius, value=255, shape=(128, 128)):
    return cv2.circle(np.zeros(shape, np.uint16), centre, radius, value, -1)


@pytest.fixture
def vipseg(tmp_path):
    """A thing that moves right, one that vanishes, and stuff behind them."""
    for name, count in (("1_long", 10), ("2_short", 5), ("3_training", 10)):
        for part in ("imgs", "panomasks"):
            (tmp_path / part / name).mkdir(parents=True)
        for t in range(count):
            ids = disc((30 + 4 * t, 40), 16, 6101) + disc((90, 100), 10, 6102 * (t < 4))
            Image.fromarray(np.maximum(ids, 7)).save(tmp_path / f"panomasks/{name}/{3 * t:08}.png")
            picture = Image.fromarray(200 * (ids > 0).astype(np.uint8))
            picture.save(tmp_path / f"imgs/{name}/{3 * t:08}.jpg")
    (tmp_path / "Val.txt").write_text("Videos\r\n1_Long,\r\n\r\n2_short\r\n# 3_training\r\n")
    return tmp_path


def test_vipseg_masks_give_the_circles_box_and_its_path(vipseg):
    (scene,) = scenes(vipseg)
    assert scene.name == "1_long"
    np.testing.assert_allclose(scene.sizes, [[16, 16]])
    np.testing.assert_allclose(scene.paths, [[[15.25 + 2 * t, 20.25] for t in range(8)]])
    assert scene.real[7, 20, 29, 0] > 150 > scene.real[7, 20, 15, 0]


def test_vipseg_takes_draganythings_tracks_where_they_are_given(vipseg):
    (vipseg / "test_traject").mkdir()
    file = vipseg / "test_traject/1_long.json"
    file.write_text(json.dumps({"0": [[1, 1]] * 10, "6102": [[90, 100 - t] for t in range(10)]}))
    (scene,) = scenes(vipseg)
    np.testing.assert_allclose(scene.sizes, [[10, 10]])
    np.testing.assert_allclose(scene.paths, [[[45.25, 50.25 - t / 2] for t in range(8)]])
    file.write_text('{"6102": [[90, 100]]}')
    with pytest.raises(wmaudit.InputError, match=r"1_long\.json"):
        scenes(vipseg)


def test_draganythings_example_format(tmp_path):
    Image.new("RGB", (128, 128)).save(tmp_path / "demo.jpg")
    Image.fromarray(disc((40, 60), 20).astype(np.uint8)).save(tmp_path / "0_ball.jpg")
    entry = {"mask_name": "0_ball.jpg", "trajectory": [[40 + 2 * t, 60] for t in range(8)]}
    (tmp_path / "demo.json").write_text(json.dumps({"1": entry}))
    (scene,) = scenes(tmp_path)
    np.testing.assert_allclose(scene.sizes, [[20, 20]])
    np.testing.assert_allclose(scene.paths, [[[20 + t, 30] for t in range(8)]])
    alpha = disc((40, 60), 20).astype(np.uint8)
    Image.fromarray(np.dstack([np.full_like(alpha, 255), alpha])).save(
        tmp_path / "0_ball.jpg", "PNG"
    )
    np.testing.assert_allclose(scenes(tmp_path)[0].sizes, [[20, 20]])
    (tmp_path / "demo.json").write_text(json.dumps({"1": entry | {"mask_name": "../0_ball.jpg"}}))
    with pytest.raises(wmaudit.InputError, match="same folder"):
        scenes(tmp_path)


def test_anyi2vs_example_format_is_on_its_own_canvas(tmp_path):
    for part in ("image", "trajectory"):
        (tmp_path / part).mkdir()
    Image.new("RGB", (300, 200)).save(tmp_path / "image/horse.jpg")
    (tmp_path / "image/horse.txt").write_text("a horse\n")
    content = {"bounding_box": [[64, 128, 192, 256]], "query_point": [[[160, 192], [500, 0]]]}
    content["center_traj"] = [[[8 * t, 0] for t in range(8)]]
    (tmp_path / "trajectory/horse.json").write_text(json.dumps(content))
    (scene,) = scenes(tmp_path)
    np.testing.assert_allclose(scene.paths, [[[16 + t, 24] for t in range(8)]])
    assert (scene.sizes.tolist(), scene.keys.tolist()) == ([[16, 16]], [[[0.5, 0], [0, 0]]])
    assert scene.prompt == "a horse"


def test_the_example_generator_is_audited_as_a_black_box_with_its_quality(command):
    sys.path.insert(0, str(Path(__file__).parents[1]))
    assert command("inspect", "examples.own_generator:make")[0] == 0
    status, text = command("audit", "examples.own_generator:make", "--preset=quick", "--out=out")
    found = json.loads(Path("out/results.json").read_text())
    assert (status, found["threat"]["access"]) == (0, "black")
    assert "Weakness found" in text
    distance = found["details"]["quality"]["distances"]["FD-DINOv2 at 70 px"]
    assert distance["n"] == 8 * 7
    assert distance["values"]["null"] == pytest.approx(distance["values"]["clean"], rel=0.2)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda image, path: np.stack([image] * 3), r"shape \(3, 64, 64, 3\)"),
        (lambda image, path: np.stack([image] * 8) / 255, "uint8"),
        (lambda image, path: torch.zeros(8, 64, 64, 3).bfloat16(), "uint8"),
        (lambda image, path: [image, image[1:]], "one size"),
        (lambda image, path, strength: None, "strength"),
    ],
)
def test_a_generator_that_does_not_fit_is_told_why(function, cause):
    with pytest.raises(wmaudit.InputError, match=cause):
        wmaudit.load(function).faults()


BUFFER = np.zeros((8, 64, 64, 3), np.uint8)
NETWORKS = {"norm": torch.nn.Sequential(torch.nn.BatchNorm1d(1), torch.nn.Dropout(0.9))}


def in_one_buffer(video):
    BUFFER[:] = video
    return BUFFER


def through_networks(video):
    return (
        NETWORKS["norm"](torch.tensor(video).float().view(8, 1, -1))
        .detach()
        .round()
        .byte()
        .view(video.shape)
    )


@pytest.mark.parametrize(
    "form",
    [
        torch.tensor,
        lambda video: list(map(Image.fromarray, video)),
        in_one_buffer,
        through_networks,
    ],
)
def test_every_form_of_a_video_gives_the_same_scores(tmp_path, form):
    def wrapped(image, path, size, seed):
        return form(np.asarray(generate(image, path, size, seed)))

    settings = {"limit": 2, "attacks": "random", "quality.model": None, "quiet": True}
    plain, other = (
        wmaudit.audit(each, out=tmp_path / each.__name__, **settings).conditions
        for each in (generate, wrapped)
    )
    assert [c.scores for c in other.values()] == [c.scores for c in plain.values()]
    assert NETWORKS["norm"][0].training
    assert NETWORKS["norm"][0].num_batches_tracked == 0


def test_frames_after_a_path_leaves_are_not_scored_and_the_report_says_so(command):
    Image.fromarray(sprites.clip(0)[0].image).save("a.png")
    Path("a.csv").write_text("frame,x,y,width,height\n0,50,30,16,16\n7,85,30")
    sys.path.insert(0, str(Path(__file__).parents[1]))
    options = "--scenes=a.csv", "--attack=random", "--set=quality.model=null", "--out=out"
    assert "Scored" in command("audit", "examples.own_generator:make", *options)[1]
    details = wmaudit.Report.open("out").conditions["clean"].details
    assert [each is None for each in details["error_per_frame"]] == [False] * 3 + [True] * 5
    assert details["coverage"] == pytest.approx(2 / 7)


def test_inspect_notices_a_generator_that_ignores_its_path_or_its_seed():
    def noise(rng):
        return rng.randint(0, 255, (8, 64, 64, 3)).astype(np.uint8)

    assert "paths gave the same" in wmaudit.load(lambda image, path: noise(np.random)).faults()[0]
    unseeded = wmaudit.load(lambda image, path: noise(np.random.RandomState()))
    assert "same seed" in unseeded.faults()[0]


def test_without_the_network_the_audit_runs_and_says_so(monkeypatch, tmp_path, capsys):
    def offline(name):
        raise wmaudit.InputError("The Hub did not answer.")

    monkeypatch.setattr(hub, "download", offline)
    wmaudit.audit(generate, out=tmp_path, limit=8, attacks="none", quiet=True).show()
    assert "Quality was not measured: The Hub did not answer" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quality.fid": "any.pth", "limit": 2}, "14 generated frames"),
        ({"quality.fvd": "any.pt"}, "9 frames or more"),
        ({"quality.fvd": "none.pt", "sampler.frames": 9}, "none.pt is missing"),
        ({"tracker.name": "tapir"}, "together"),
        ({"attacks": "ctrl-white"}, "gradients"),
    ],
)
def test_what_cannot_be_measured_is_refused_before_any_video(tmp_path, settings, cause):
    with pytest.raises(wmaudit.InputError, match=cause):
        wmaudit.audit(lambda image, path: 1 / 0, out=tmp_path, **settings)


def test_the_frechet_distance_matches_the_textbook_formula_and_survives_few_samples():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(200, 5)), rng.normal(1, 2, (200, 5)) @ rng.normal(size=(5, 5))
    root = scipy.linalg.sqrtm(np.cov(a.T) @ np.cov(b.T)).real
    expected = np.square(a.mean(0) - b.mean(0)).sum() + np.trace(
        np.cov(a.T) + np.cov(b.T) - 2 * root
    )
    assert quality.frechet(a, b) == pytest.approx(expected)
    wide = rng.normal(size=(10, 400))
    assert quality.frechet(wide, wide) == pytest.approx(0, abs=1e-6)
    assert quality.frechet(wide, wide + 0.5) == pytest.approx(400 * 0.25)


def test_a_learned_trackers_hidden_point_stays_put_and_is_lost(monkeypatch, tmp_path):
    class Predictor:
        """With CoTracker's conventions: queries are (t, x, y), results (B, T, N, ...)."""

        def __init__(self, checkpoint, **options):
            self.model = torch.nn.Module()
            self.model.register_buffer("time_emb", torch.zeros(1, 8, 2))

        def __call__(self, video, queries):
            time = torch.arange(video.shape[1]).view(1, -1, 1, 1)
            tracks = queries[:, None, :, 1:] + time * torch.tensor([1.0, 0])
            return tracks, (time != 5).expand_as(tracks)[..., 0]

    for name in ("cotracker", "cotracker.predictor"):
        module = types.SimpleNamespace(
            CoTrackerPredictor=Predictor, __spec__=ModuleSpec(name, None)
        )
        monkeypatch.setitem(sys.modules, name, module)
    torch.save({"time_emb": torch.ones(1, 8, 2)}, tmp_path / "w.pth")
    settings, (scene, video) = (
        Tracker(name="cotracker", weights=tmp_path / "w.pth"),
        sprites.clip(0),
    )
    tracks = learned_trackers.load(settings, torch.device("cpu")).track(video[None], scene)
    moved = tracks.points[0] - scene.paths[:, :1]
    np.testing.assert_allclose(moved[0], [[min(t, 4), 0] for t in range(8)], atol=1e-5)
    assert tracks.seen[0, 0].tolist() == [True] * 5 + [False] * 3


def test_a_tracker_that_returns_zeros_gives_no_verdict(monkeypatch, tmp_path):
    def zeros(videos, scene):
        shape = len(videos), *scene.paths.shape
        return tracking.Tracks(np.zeros(shape, "f"), np.ones(shape[:-1], bool))

    monkeypatch.setattr(learned_trackers, "TEMPLATES", tracking.Tracker("broken", zeros))
    report = wmaudit.audit(generate, out=tmp_path, limit=2, attacks="random", quiet=True)
    assert "off on known paths. Check" in report.verdict
