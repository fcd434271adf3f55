"""The bundled ControlNet, trained beside the frozen backbone on the sprites' true paths."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from wmaudit.video.backbones.svd import SVD
from wmaudit.video.boxes import Boxes
from wmaudit.video.controls.controlnet import SmallControlNet, image_features
from wmaudit.zoo.recipes import svd


def train_controlnet(backbone: SVD, rounds: int, state: Path) -> SmallControlNet:
    torch.manual_seed(0)
    controlnet = SmallControlNet(backbone, pointwise=True)

    def prepare(data: svd.Round) -> Callable[[Tensor], Tensor]:
        latents, extent = svd.encode_all(backbone, data.videos), torch.tensor(data.scenes[0].extent)
        paths = pad_sequence([torch.tensor(scene.paths) for scene in data.scenes], True)
        sizes = pad_sequence([torch.tensor(scene.sizes) for scene in data.scenes], True)

        def loss(rows: Tensor) -> Tensor:
            boxes = Boxes(paths[rows], sizes[rows].clamp_min(1), extent, Fraction(1))
            features = image_features(backbone, backbone.blank(latents[rows, :1]))
            embedded = controlnet.embed(boxes, features, sizes[rows, :, 0, None, None, None] > 0)
            predict = partial(controlnet, backbone.unet, embedded=embedded)
            return svd.denoising_loss(backbone, latents[rows], predict, typical=4.0)

        return loss

    with torch.compiler.set_stance("force_eager"):  # too short a run to repay compiling again
        svd.fit(controlnet, prepare, rounds, 3e-3, state / "controlnet.pt")
    return controlnet
