"""DragAnything (arXiv 2403.07420): a trained ControlNet on entity features and Gaussian maps."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor

from wmaudit.video.backbone import Backbone
from wmaudit.video.boxes import Boxes
from wmaudit.video.controls.controlnet import ControlNet, entities
from wmaudit.video.controls.steered import Settings, Steered


class DragAnything(Steered[Settings]):
    def __init__(self, backbone: Backbone, settings: Settings, controlnet: ControlNet) -> None:
        super().__init__(backbone, settings)
        self.controlnet = controlnet

    def steer(self, image: Tensor, boxes: Boxes) -> dict[str, Any]:
        embedded = self.controlnet.embed(boxes, entities(self.backbone, image, boxes))
        return {"predict": partial(self.controlnet, self.backbone.unet, embedded=embedded)}
