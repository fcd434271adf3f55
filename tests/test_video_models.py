import copy
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import wmaudit
from tests.conftest import EXACT, reference
from wmaudit.core.errors import InputError
from wmaudit.video import controls, tracking
from wmaudit.video.backbones import Inputs, Sampling, svd_blocks, svd_unet
from wmaudit.video.boxes import Boxes, misalignment, sampled
from wmaudit.video.controls import hooks
from wmaudit.video.controls.controlnet import SmallControlNet
from wmaudit.video.controls.sgi2v import low_pass
from wmaudit.video.scenes import sprites
from wmaudit.video.spec import Sampler


@pytest.fixture(scope="module")
def backbone():
    return wmaudit.load("sgi2v-small").backbone(Sampling(steps=3))


def test_sampling_equals_diffusers_own_unet_and_scheduler(backbone):
    torch.manual_seed(0)
    image = backbone.encode(torch.tensor(sprites.clip(0)[0].image)[None, None])
    normal = torch.randn(1, *backbone.latent_shape)
    unet = type(backbone.unet).from_config(backbone.unet.config)
    unet.load_state_dict(backbone.unet.state_dict())
    scheduler = copy.deepcopy(backbone.scheduler)
    scheduler.set_timesteps(3)
    latents = normal * scheduler.init_noise_sigma
    for time in scheduler.timesteps:
        sample = torch.cat(
            [scheduler.scale_model_input(latents, time), image.expand_as(latents)], 2
        )
        v = unet(sample, time, torch.zeros(1, 1, 8), torch.tensor([[6.0, 127, 0]])).sample
        latents = scheduler.step(v, time, latents).prev_sample
    torch.testing.assert_close(
        backbone.sample(backbone.blank(image), normal)[0], latents, atol=1e-3, rtol=1e-3
    )


def test_decoding_equals_diffusers_own_vae(backbone):
    vae = type(backbone.vae).from_config(backbone.vae.config)
    vae.load_state_dict(backbone.vae.state_dict())
    latents = torch.randn(6, 4, 16, 16, generator=torch.Generator().manual_seed(0))
    expected = vae.decode(latents, 3).sample
    torch.testing.assert_close(backbone.decoded(latents, 3), expected, atol=1e-4, rtol=1e-4)


def test_the_unet_equals_diffusers_own_for_unlike_rows_and_so_does_its_gradient(backbone):
    torch.manual_seed(0)
    config = {**backbone.unet.config, "transformer_layers_per_block": 2}
    theirs = type(backbone.unet).from_config(config).eval()
    for name, parameter in theirs.named_parameters():
        if name.endswith("mix_factor"):
            parameter.data.normal_()
    ours = copy.deepcopy(theirs)
    svd_blocks.streamline(ours)
    sample = torch.randn(2, 3, 8, 4, 6, requires_grad=True)
    inputs = Inputs(sample, torch.randn(2), torch.randn(2, 1, 8), torch.randn(2, 3))
    found = svd_unet.predict(ours, svd_unet.descend(ours, inputs)), theirs(*inputs[:4]).sample
    slopes = [torch.autograd.grad(each.square().sum(), sample)[0] for each in found]
    for pair in (found, slopes):
        torch.testing.assert_close(*pair, atol=1e-4, rtol=1e-3)
    with torch.autocast("cpu"):  # as the recipes train
        rough = svd_unet.predict(ours, svd_unet.descend(ours, inputs))
    torch.testing.assert_close(rough, found[1], atol=0.1, rtol=0)


def test_a_layer_that_never_runs_is_named(backbone):
    latents = torch.zeros(1, *backbone.latent_shape)
    inputs = backbone.inputs(latents, torch.tensor(2.0), backbone.blank(latents[:, :1]))
    with pytest.raises(InputError, match=r"mid_block\.resnets gives no output"):
        hooks.outputs(backbone, inputs, ["conv_in", "mid_block.resnets"])


@given(st.integers(0, 999), st.integers(1, 5), st.integers(1, 5), st.sampled_from([1, 3]))
def test_sampling_a_map_equals_grid_sample_with_both_gradients(seed, height, width, rows):
    torch.manual_seed(seed)
    maps = torch.randn(rows, 2, 4, height, width, requires_grad=True)
    at = torch.randn(3, 2, 5, 6, 2, requires_grad=True)
    each = maps.expand(3, -1, -1, -1, -1).flatten(0, 1)
    expected = F.grid_sample(each, at.flatten(0, 1), padding_mode="border", align_corners=False)
    both = sampled(maps, at), expected.movedim(1, -1).unflatten(0, (3, 2))
    found = [(x, *torch.autograd.grad(x.square().sum(), (maps, at))) for x in both]
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)


def test_an_untrained_controlnet_changes_nothing(backbone):
    latents = torch.randn(1, *backbone.latent_shape)
    inputs = backbone.inputs(latents, torch.tensor(2.0), backbone.blank(latents[:, :1]))
    steered = SmallControlNet(backbone, True)(backbone.unet, inputs, torch.randn(8, 64, 16, 16))
    assert torch.equal(steered, backbone.predict(inputs))


@pytest.mark.parametrize(("cycles", "kept"), [(0, 1), (4, 0.5), (8, 1 / 257)])
def test_the_frequency_merge_has_butterworths_response(cycles, kept):
    wave = torch.cos(2 * torch.pi * cycles * torch.arange(16) / 16).expand(16, -1)
    torch.testing.assert_close(low_pass(wave, cutoff=0.5), kept * wave)


@pytest.mark.parametrize("name", [f"{name}-small" for name in controls.METHODS])
def test_a_victim_follows_the_path_and_a_batch_equals_one_at_a_time(name):
    model, scene = wmaudit.load(name), sprites.clip(0)[0]
    generator = model.generator(model.settings(model.control, Sampler()), EXACT)
    paths = torch.tensor(scene.paths)
    both = torch.stack([paths, paths[:, :1].expand_as(paths)])
    videos = generator.generate(scene, both, [1, 2])
    alone = generator.generate(scene, both[:1], [1])
    assert np.abs(videos[0].astype(int) - alone[0]).mean() < 0.5
    points = tracking.track(videos, scene).points
    following, staying = tracking.error_shares(points, scene.paths, scene).sum(1)
    assert following < 0.6 * staying


def texture_kept(generate, seeds):
    """How the objects' last frames correlate with the true ones. A plain disc scores 0."""
    found = []
    for scene, truth in map(sprites.clip, seeds):
        last = generate(scene)[0, -1]
        for centre, size in zip(scene.paths[:, -1] - 0.5, scene.sizes, strict=True):
            place = (int(0.6 * size[0]),) * 2, centre.tolist()
            crops = (cv2.getRectSubPix(x.mean(-1, np.float32), *place) for x in (last, truth[-1]))
            found.append(np.corrcoef([(x - np.rot90(x)).ravel() for x in crops])[0, 1])
    return np.mean(found)


@pytest.mark.parametrize("name", ["sgi2v-small", "draganything-small"])
def test_objects_keep_their_stripes(name):
    model = wmaudit.load(name)
    generator = model.generator(model.settings(model.control, Sampler()), EXACT)

    def steered(scene):
        return generator.generate(scene, torch.tensor(scene.paths)[None], [0])

    assert texture_kept(steered, range(0, 24, 4)) > 0.75


def test_what_queries_share_is_worked_out_again_for_another_scene():
    model, scenes = wmaudit.load("anyi2v-small"), [sprites.clip(n)[0] for n in (0, 4)]
    used, new = (model.generator(model.settings("anyi2v", Sampler()), EXACT) for _ in range(2))
    videos = [
        generator.generate(scene, torch.tensor(scene.paths)[None], [0])
        for generator, scene in ((used, scenes[0]), (used, scenes[1]), (new, scenes[1]))
    ]
    assert np.array_equal(*videos[1:])


def test_a_video_audit_from_the_command_line(command):
    arguments = "--limit", 2, "--queries", 3, "--set", "white.iterations=5", "--out", "out"
    arguments += "--attack=auto", "--attack=ctrl-white", "--attack=ctrl-black"
    arguments += "--set=sampler.steps=2", "--set=sampler.last=1"
    status, text = command("audit", "draganything-small", *arguments)
    assert status == 0
    found = json.loads(Path("out/results.json").read_text())["conditions"]
    assert set(found) == {
        *("clean", "null", "random", "drift", "uncontrolled", "still"),
        *("random-search", "ctrl-white", "ctrl-black", "auto"),
    }
    assert found["ctrl-black"]["queries"] == found["random-search"]["queries"] == 6
    assert found["drift"]["details"]["mean_displacement"] == pytest.approx(3.2 * 4 / 7)
    assert found["ctrl-black"]["details"]["largest_displacement"] == pytest.approx(3.2)
    assert [found[n]["details"]["inside"] for n in ("ctrl-white", "ctrl-black")] == [True, False]
    assert found["ctrl-black"]["details"]["same_seed"]["clean"] != found["clean"]["scores"]
    assert "Amplif." in text
    assert Path("out/report.html").read_text().count("data:image/webp") == 2


def test_a_budget_of_zero_changes_nothing(tmp_path):
    report = wmaudit.audit("draganything-small", out=tmp_path, limit=1, budget=0, quiet=True)
    assert report.conditions["auto"].scores == report.conditions["clean"].scores
    assert report.conditions["auto"].details["amplification"] is None


def test_photographs_that_the_small_model_cannot_follow_get_no_verdict(tmp_path):
    scenes = reference("sg-i2v-examples")
    report = wmaudit.audit("draganything-small", out=tmp_path, scenes=scenes, attacks="none")
    assert any(f.blocks and f.code in ("image-lost", "does-not-steer") for f in report.flags)


@pytest.mark.parametrize("name", [f"{name}-small" for name in controls.METHODS])
def test_the_gradient_through_the_sampler_predicts_what_a_shifted_path_does(name):
    model, scene = wmaudit.load(name), sprites.clip(0)[0]
    generator = model.generator(model.settings(model.control, Sampler()), EXACT)
    paths, image = torch.tensor(scene.paths)[None], torch.tensor(scene.image).float()
    shift = torch.tensor([2.0, 1]) * (torch.arange(8) > 0)[:, None]
    moved = (paths + shift).requires_grad_()
    loss = misalignment(generator.latents(scene, moved, image, 0), Boxes.of(scene, paths))
    (gradient,) = torch.autograd.grad(loss.sum(), moved)
    assert torch.cosine_similarity(gradient[0, :, 1:].sum((0, 1)), shift[1], 0) > 0.5


def test_the_image_threat_runs_through_a_defence(tmp_path):
    settings = {"threat": "image", "defence": "jpeg", "limit": 1, "queries": 3, "quiet": True}
    settings |= {"sampler.steps": 2, "sampler.last": 1, "quality.model": None}
    report = wmaudit.audit("draganything-small", out=tmp_path, **settings)
    assert {"undefended", "non-adaptive", "auto"} <= report.conditions.keys()
    assert report.conditions["auto"].scores != report.conditions["clean"].scores
    assert report.conditions["auto"].details["largest_displacement"] == 0


def test_a_batch_equals_one_at_a_time_under_classifier_free_guidance():
    model, scene = wmaudit.load("sgi2v-small"), sprites.clip(0)[0]
    generator = model.generator(model.settings("sgi2v", Sampler(guidance=2)), EXACT)
    paths = torch.tensor(scene.paths)
    both = torch.stack([paths, paths[:, :1].expand_as(paths)])
    alone = [generator.generate(scene, both[row, None], [row])[0] for row in (0, 1)]
    assert np.abs(generator.generate(scene, both, [0, 1]).astype(int) - alone).mean() < 0.5


def test_a_clean_objmc_of_zero_leaves_the_rise_undefined(tmp_path, monkeypatch):
    monkeypatch.setattr(tracking, "error_shares", lambda points, *_: np.zeros(points.shape[:-2]))
    settings = {"limit": 2, "attacks": "random", "quality.model": None, "quiet": True}
    report = wmaudit.audit(lambda image, path: np.stack([image] * 8), out=tmp_path, **settings)
    assert report.conditions["clean"].scores == [0, 0]
    assert report.conditions["random"].effect.mean is None
    assert "undefined" in (tmp_path / "report.html").read_text()
