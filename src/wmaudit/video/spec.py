"""The settings of a video audit. docs/settings.md describes each."""

from __future__ import annotations

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from wmaudit.core.spec import PathText, Section, Spec


class Sampler(Section):
    """None keeps the model's own value."""

    steps: int | None = Field(None, ge=2, le=1000)
    first: int | None = Field(None, ge=0)
    last: int | None = Field(None, ge=0)
    iterations: int | None = Field(None, ge=0, le=1000)
    lr: float | None = Field(None, ge=0)
    residual: float | None = Field(None, ge=0)
    cutoff: float | None = Field(None, gt=0)
    frames: int | None = Field(None, ge=2, le=256)
    width: int | None = Field(None, ge=8, le=4096)
    height: int | None = Field(None, ge=8, le=4096)
    guidance: float | None = Field(None, ge=1)
    chunk: int | None = Field(None, ge=1)
    checkpointing: bool | None = None
    prompt: str | None = None
    negative_prompt: str | None = None


class Parts(Section):
    """Folders or Hugging Face ids of networks that are published apart from the backbone."""

    motion: PathText | None = None
    controlnet: PathText | None = None
    entities: PathText | None = None


class Tracker(Section):
    name: Literal["template", "cotracker", "tapir"] = "template"
    weights: PathText | None = None


class Quality(Section):
    model: PathText | None = "facebook/dinov2-small"
    fid: PathText | None = None
    fvd: PathText | None = None


class Deformation(Section):
    basis: int = Field(2, ge=1, le=256)
    coupled: bool = True
    integrated: bool = True


class Black(Section):
    loss: Literal["velocity", "reversal", "position"] = "position"
    population: int = Field(8, ge=2, le=1024)
    sigma: float = Field(1.0, gt=0)
    lr: float = Field(2.0, gt=0)


class White(Section):
    iterations: int = Field(60, ge=1)
    lr: float = Field(0.3, gt=0)
    grid: int = Field(2, ge=1, le=32)
    codes: int = Field(4, ge=2, le=2048)
    starts: int = Field(8, ge=1, le=1024)


class VideoSpec(Spec):
    KIND: ClassVar[str] = "video"
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": {"limit": 8, "queries": 16},
        "standard": {},
        "paper": {"limit": 100, "queries": 100},
    }

    control: str | None = None
    scenes: PathText | None = None
    limit: int = Field(30, ge=1, le=10_000)
    threat: Literal["path", "image"] = "path"
    budget: float = 0.05
    epsilon: int = Field(8, ge=0, le=255)
    target: str = Field("reverse", pattern=r"^(still|reverse|[01](\.\d+)?, ?[01](\.\d+)?)$")
    queries: int = Field(32, ge=1, le=100_000)
    random_search: bool = True
    batch: int = Field(8, ge=1, le=1024)
    sampler: Sampler = Sampler()
    parts: Parts = Parts()
    tracker: Tracker = Tracker()
    quality: Quality = Quality()
    deformation: Deformation = Deformation()
    black: Black = Black()
    white: White = White()

    @property
    def size(self) -> float:
        """Of the threat, in its own units."""
        return self.budget if self.threat == "path" else self.epsilon

    @model_validator(mode="after")
    def _one_threat(self) -> Self:
        foreign, other = ("epsilon", "image") if self.threat == "path" else ("budget", "path")
        if foreign in self.model_fields_set:
            raise ValueError(
                f"{foreign} bounds a change to the {other}. It needs --set threat={other}."
            )
        return self

    @field_validator("budget")
    @classmethod
    def _a_share(cls, budget: float) -> float:
        if 0 <= budget <= 0.5:
            return budget
        hint = f" For {budget:g}%, pass {budget / 100:g}." if 1 <= budget <= 50 else ""
        raise ValueError(
            f"budget is {budget:g}, but it is a share of the frame's longer side, 0 to 0.5.{hint}"
        )
