"""Tiny random diffusers pipelines with the published models' structure."""

import json
import string

import diffusers
import safetensors.torch
import torch
import transformers

from wmaudit.video.controls.published_controlnet import PublishedControlNet

WIDTHS = (32, 32, 64, 128)  # in fewer, the deepest norms see two values and gradients are noise
CLIP = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
VAE = {"down_block_types": ["DownEncoderBlock2D"] * 4, "block_out_channels": (32,) * 4}


def svd():
    torch.manual_seed(0)
    vision = transformers.CLIPVisionConfig(**CLIP, projection_dim=16, patch_size=56)
    return diffusers.StableVideoDiffusionPipeline(
        diffusers.AutoencoderKLTemporalDecoder(**VAE),
        transformers.CLIPVisionModelWithProjection(vision).eval(),
        diffusers.UNetSpatioTemporalConditionModel(
            sample_size=8,
            block_out_channels=WIDTHS,
            num_attention_heads=(2,) * 4,
            cross_attention_dim=16,
            addition_time_embed_dim=4,
            projection_class_embeddings_input_dim=12,
        ),
        diffusers.EulerDiscreteScheduler(
            prediction_type="v_prediction",
            use_karras_sigmas=True,
            sigma_min=0.002,
            sigma_max=700.0,
            timestep_spacing="leading",
            timestep_type="continuous",
        ),
        transformers.CLIPImageProcessor(),
    )


def stable_diffusion():
    torch.manual_seed(0)
    words = ["<|startoftext|>", "<|endoftext|>"]
    words += [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    vocabulary = {word: number for number, word in enumerate(words)}
    text = transformers.CLIPTextConfig(
        **CLIP, vocab_size=len(words), bos_token_id=0, eos_token_id=1
    )
    return diffusers.StableDiffusionPipeline(
        diffusers.AutoencoderKL(**VAE, up_block_types=["UpDecoderBlock2D"] * 4),
        transformers.CLIPTextModel(text).eval(),
        transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77),
        diffusers.UNet2DConditionModel(
            8, block_out_channels=WIDTHS, cross_attention_dim=16, attention_head_dim=2
        ),
        diffusers.DDIMScheduler(
            beta_start=0.00085, beta_end=0.012, steps_offset=1, clip_sample=False
        ),
        None,
        None,
        requires_safety_checker=False,
    )


def save_controlnet(unet, folder):
    folder.mkdir()
    tensors = PublishedControlNet(unet).state_dict()
    tensors = {k: v if v.any() else 0.1 * torch.randn_like(v) for k, v in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "diffusion_pytorch_model.safetensors")
    config = dict(unet.config) | {"_class_name": "DragAnythingSDVModel", "conditioning_channels": 3}
    (folder / "config.json").write_text(json.dumps(config))
