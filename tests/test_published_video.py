"""The published backbones and methods, at tiny sizes and, without weights, at their full ones."""

import dataclasses
import json
import shutil
from pathlib import Path, PurePosixPath

import diffusers
import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import wmaudit
from tests import pipelines
from tests.conftest import EXACT
from wmaudit.core import hub
from wmaudit.core.noise import Noise
from wmaudit.video import checkpoint, controls, parts
from wmaudit.video.backbones import Sampling, animatediff
from wmaudit.video.backbones.svd import SVD
from wmaudit.video.checkpoint import check_fit
from wmaudit.video.controls import hooks
from wmaudit.video.controls.published_controlnet import PublishedControlNet
from wmaudit.video.scenes import Format, sprites
from wmaudit.video.spec import Parts, VideoSpec

SIZES = {"frames": 3, "width": 128, "height": 64, "steps": 3}
SCENE = dataclasses.replace(sprites.clip(0)[0].fitted(Format(3, 128, 64)), prompt="a red ball")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, svd, image = (
        tmp_path_factory.mktemp("models"),
        pipelines.svd(),
        pipelines.stable_diffusion(),
    )
    adapter = diffusers.MotionAdapter(pipelines.WIDTHS, motion_num_attention_heads=2)
    svd.save_pretrained(folder / "svd")
    image.save_pretrained(folder / "sd")
    adapter.save_pretrained(folder / "motion")
    pipelines.save_controlnet(svd.unet, folder / "controlnet")
    places = {"motion": "motion", "controlnet": "controlnet", "entities": "sd"}
    return (
        folder,
        {name: str(folder / place) for name, place in places.items()},
        svd,
        image,
        adapter,
    )


def frames(backbone, **changes):
    noise = Noise.seeded([5])
    with torch.no_grad():
        context = backbone.context(SCENE, noise)._replace(**changes)
        normal = noise.normal(*backbone.latent_shape)
        return backbone.decode(backbone.sample(context, normal)[0])[0].numpy(), normal


def test_without_control_the_frames_are_those_of_diffusers_svd_pipeline(saved):
    folder, _, pipeline, _, _ = saved
    sampling = Sampling(**SIZES, guidance=3, image_noise=0.02, chunk=2)
    ours, _ = frames(wmaudit.load(folder / "svd").backbone(sampling))
    generator, image = torch.Generator().manual_seed(5), Image.fromarray(SCENE.image)
    theirs = pipeline(image, 64, 128, 3, 3, decode_chunk_size=2, generator=generator).frames[0]
    assert np.abs(ours - np.array(theirs, int)).max() <= 1 < ours.std()


def test_without_control_the_frames_are_those_of_diffusers_animatediff_pipeline(saved):
    folder, named, _, image, adapter = saved
    sampling = Sampling(**SIZES, guidance=7.5, negative_prompt="blur")
    backbone = wmaudit.load(folder / "sd").backbone(sampling, Parts(**named))
    ours, normal = frames(backbone, pinned=False)
    shared = image.vae, image.text_encoder, image.tokenizer, image.unet
    pipeline = diffusers.AnimateDiffPipeline(*shared, adapter, image.scheduler)
    pipeline.unet.eval()
    options = {"negative_prompt": "blur", "latents": normal.transpose(1, 2)}
    theirs = pipeline(SCENE.prompt, 3, 64, 128, 3, 7.5, **options).frames[0]
    assert np.abs(ours - np.array(theirs, int)).max() <= 1 < ours.std()
    held = backbone.decode(backbone.encode(torch.tensor(SCENE.image)[None, None]))[0, 0].numpy()
    assert np.abs(frames(backbone)[0][0] - held.astype(int)).max() <= 1


def prepared(saved, model, control, **sampler):
    folder, named, *_ = saved
    guided = {} if control == "draganything" else {"first": 0, "iterations": 1}
    sampler = SIZES | {"steps": 2, "last": 1} | guided | sampler
    spec = VideoSpec(control=control, parts=named, sampler=sampler)
    return wmaudit.load(folder / model).prepare(spec, EXACT).generator


@pytest.mark.parametrize(
    ("model", "control"),
    [
        ("svd", "sgi2v"),
        ("svd", "draganything"),
        ("sd", "moft"),
        ("sd", "anyi2v"),
        ("svd", "anyi2v"),
    ],
)
def test_each_method_runs_on_its_published_layers(saved, monkeypatch, model, control):
    monkeypatch.setitem(controls.METHODS["anyi2v"].published, "inversion_steps", 1)
    paths = torch.tensor(SCENE.paths)
    both = torch.stack([paths, paths[:, :1].expand_as(paths)])
    moving, still = prepared(saved, model, control).generate(SCENE, both, [1, 1]).astype(int)
    plain = prepared(saved, model, control, checkpointing=False)
    alone = plain.generate(SCENE, both[:1], [1])[0]
    rounding, steering = (np.abs(moving - other).mean() for other in (alone, still))
    assert rounding < steering / 4


def test_mofts_channels_are_chosen_again_for_another_prompt(saved):
    other, paths = dataclasses.replace(SCENE, prompt="a"), torch.tensor(SCENE.paths)[None]
    used, new = (prepared(saved, "sd", "moft") for _ in range(2))
    for generator, scene in ((used, other), (used, SCENE), (new, SCENE)):
        generator.generate(scene, paths, [1])
    assert torch.equal(used._calibrated._kept[1], new._calibrated._kept[1])


def test_the_command_line_audits_a_diffusers_folder(saved, command):
    sampler = SIZES | {"steps": 2, "first": 0, "last": 1, "iterations": 1}
    options = [f"--set=sampler.{key}={value}" for key, value in sampler.items()]
    options += ["--attack=ctrl-white-path", "--limit=1", "--queries=2", "--out=out"]
    assert command("audit", saved[0] / "svd", "--control", "SG-I2V", *options)[0] == 0
    spec = json.loads(Path("out/results.json").read_text())["spec"]["sampler"]
    assert (spec["lr"], spec["layers"], spec["guidance"]) == (0.21, [[2, 1], [2, 2]], 3)


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("svd", [], "--control"),
        ("svd", ["--control=draganything"], "parts.controlnet"),
        ("svd", ["--control=sgi2v", "--set=sampler.width=100"], "multiples of 64"),
        ("sd", ["--control=moft"], "parts.motion"),
        ("sd", ["--control=draganything"], "Unknown control"),
    ],
)
def test_what_a_published_model_lacks_is_named(saved, command, model, options, cause):
    status, text = command("audit", saved[0] / model, *options)
    assert status == 2
    assert cause in text


def test_a_missing_encoder_weight_is_not_drawn_at_random(saved, tmp_path):
    file = shutil.copytree(saved[0] / "svd", tmp_path / "svd") / "image_encoder/model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    del tensors["visual_projection.weight"]
    safetensors.torch.save_file(tensors, file)
    with pytest.raises(wmaudit.InputError, match="visual_projection"):
        wmaudit.load(tmp_path / "svd").backbone(Sampling())


def test_a_batch_shrinks_when_memory_runs_out(monkeypatch):
    generator = wmaudit.load("draganything-small").prepare(VideoSpec(), EXACT).generator
    scene, sizes, decode = sprites.clip(0)[0], [], generator.backbone.decode
    paths = torch.tensor(scene.paths).expand(3, -1, -1, -1)
    whole = generator.generate(scene, paths, [1, 2, 3]).astype(int)

    def tight(latents):
        sizes.append(len(latents))
        if len(latents) > most:
            raise torch.OutOfMemoryError
        return decode(latents)

    monkeypatch.setattr(generator.backbone, "decode", tight)
    most = 1
    assert np.abs(generator.generate(scene, paths, [1, 2, 3]) - whole).max() <= 1
    assert sizes == [3, 1, 1, 1]
    most = 0
    with pytest.raises(wmaudit.InputError, match=r"sampler\.width"):
        generator.generate(scene, paths, [1, 2, 3])


@pytest.fixture(scope="module")
def full_size():
    eighth = pipelines.VAE | {"block_out_channels": (128, 256, 512, 512)}
    with torch.device("meta"):
        return {
            "svd": (
                SVD,
                diffusers.AutoencoderKLTemporalDecoder(**eighth),
                diffusers.UNetSpatioTemporalConditionModel(96),
            ),
            "animatediff": (
                animatediff.AnimateDiff,
                diffusers.AutoencoderKL(**eighth, up_block_types=["UpDecoderBlock2D"] * 4),
                diffusers.UNetMotionModel(64, cross_attention_dim=768),
            ),
        }


@pytest.mark.parametrize(
    ("control", "layer", "shape"),
    [
        ("sgi2v", -1, (14, 36 * 64, 640)),
        ("moft", -1, (16, 1280, 32, 32)),
        ("anyi2v", 0, (16, 1280, 16, 16)),
        ("anyi2v", 5, (16, 32 * 32, 640)),
    ],
)
def test_hooked_layers_have_their_published_shapes_at_full_size(full_size, control, layer, shape):
    method = controls.METHODS[control]
    (kind, vae, unet), settings = full_size[method.family], method.settings(**method.published)
    generator = method.generator(kind(vae, unet, None, settings), settings)
    check_fit(generator)
    frames, _, *side = generator.backbone.latent_shape
    unet.to("meta")
    with torch.device("meta"):
        inputs = hooks.Inputs(
            torch.empty(1, frames, unet.config.in_channels, *side),
            torch.empty(1),
            torch.empty(1, 1, unet.config.cross_attention_dim),
            torch.empty(1, 3),
        )
        assert hooks.outputs(generator.backbone, inputs, generator.hooked())[layer].shape == shape


def test_the_published_controlnet_has_upstreams_names_and_shapes(full_size):
    unet = full_size["svd"][2]
    with torch.device("meta"):
        controlnet = PublishedControlNet(unet)
    shapes = {k: tuple(v.shape) for k, v in controlnet.state_dict().items()}
    copied = {k: tuple(v.shape) for k, v in unet.state_dict().items()}
    expected = {
        k: v for k, v in copied.items() if not k.startswith(("up_", "conv_out", "conv_norm"))
    }
    heat = [3, 16, 16, 32, 32, 96, 96, 256, 320]
    entity = [160, 160, 160, 160, 256, 256, 256, 320]
    for names, widths in (
        (["conv_in", *(f"blocks.{n}" for n in range(6)), "conv_out"], heat),
        ([*(f"blocks_feature.{n}" for n in range(6)), "conv_out_feature"], entity),
    ):
        for name, inputs, outputs in zip(names, widths, widths[1:], strict=False):
            expected[f"controlnet_cond_embedding.{name}.weight"] = outputs, inputs, 3, 3
            expected[f"controlnet_cond_embedding.{name}.bias"] = (outputs,)
    zeroed = {f"down_blocks.{n}": w for n, w in enumerate([320] * 4 + [640] * 3 + [1280] * 5)}
    for name, width in (zeroed | {"mid_block": 1280}).items():
        expected[f"controlnet_{name}.weight"] = width, width, 1, 1
        expected[f"controlnet_{name}.bias"] = (width,)
    assert shapes == expected
    assert controlnet.gains == [4, 4, 4, 4, 3, 3, 3, 2, 2, 2, 1, 1]


def test_a_hub_pipeline_is_fetched_in_one_form_and_without_code():
    wanted = ["model_index.json", "tokenizer/merges.txt", "tokenizer/tokenizer_config.json"]
    wanted += ["unet/config.json", "unet/diffusion_pytorch_model.fp16.safetensors"]
    wanted += ["vae/config.json", "vae/diffusion_pytorch_model.bin"]
    others = ["unet/diffusion_pytorch_model.safetensors", "svd.safetensors", "pipeline.py"]
    others += ["safety_checker/config.json", "safety_checker/model.safetensors"]
    assert hub.one_form(list(map(PurePosixPath, wanted + others)), PurePosixPath()) == wanted


def test_a_config_cannot_choose_an_attention_kernel_to_fetch(saved, tmp_path):
    folder = shutil.copytree(saved[0] / "svd/image_encoder", tmp_path / "encoder")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"attn_implementation": "eager"}))
    model = parts.transformers_model("CLIPVisionModelWithProjection", folder)
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("name", ["entities/unet/a.safetensors", "model.safetensors", "vae/a.bin"])
def test_every_weight_that_may_be_read_is_in_the_digest(tmp_path, name):
    before = checkpoint.digest(tmp_path)
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).touch()
    assert checkpoint.digest(tmp_path) != before
