"""DragAnything (arXiv 2403.07420): a trained ControlNet on entity features and Gaussian maps."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from wmaudit.video.backbones import Backbone, Context
from wmaudit.video.boxes import Boxes
from wmaudit.video.controls import steered
from wmaudit.video.controls.controlnet import ControlNet
from wmaudit.video.scenes import Scene


class Settings(steered.Settings):
    pointwise: bool = False  # how a small ControlNet was trained


class DragAnything(steered.Steered[Settings]):
    def __init__(self, backbone: Backbone, settings: Settings, controlnet: ControlNet) -> None:
        super().__init__(backbone, settings)
        self.controlnet = controlnet

    def networks(self) -> nn.ModuleList:
        return super().networks().append(self.controlnet)

    def steer(self, scene: Scene, context: Context, normal: Tensor, boxes: Boxes) -> dict[str, Any]:
        unet, maps = self.backbone.unet, self.controlnet.maps(self.backbone, scene, context, boxes)
        return {
            "predict": lambda inputs: self.run(self.controlnet, unet, inputs, maps),
            "guide": lambda _, latents, __: latents.expand(len(boxes.paths), -1, -1, -1, -1),
        }
