"""The settings of a planning audit. docs/settings.md describes each."""

from __future__ import annotations

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from wmaudit.core.spec import PathText, Section, Spec


class Planner(Section):
    """None keeps the checkpoint's value. Elites and prior candidates scale with `candidates`."""

    horizon: int | None = Field(None, ge=1, le=1000)
    iterations: int | None = Field(None, ge=1, le=1000)
    candidates: int | None = Field(None, ge=2, le=100_000)
    elites: int | None = Field(None, ge=2)
    prior_candidates: int | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0)
    min_std: float | None = Field(None, ge=0)
    max_std: float | None = Field(None, gt=0)
    discount: float | None = Field(None, gt=0, le=1)
    mpc: bool | None = None
    explore: bool | None = None
    classes: int | None = Field(None, ge=1)


class Environment(Section):
    """None keeps what the checkpoint was trained on."""

    repeat: int | None = Field(None, ge=1, le=1000)
    camera: int | None = Field(None, ge=0)


class Fit(Section):
    episodes: int = Field(4, ge=1, le=1000)
    states: int = Field(512, ge=1, le=100_000)
    steps: int = Field(400, ge=1)
    batch: int = Field(8, ge=1, le=4096)
    candidates: int = Field(8, ge=2, le=4096)
    history: int = Field(4, ge=0, le=1000)
    lr: float = Field(0.2, gt=0)


class Trap(Section):
    """A weight of 0 switches its term off, and `tail` 1 switches the mask off."""

    score: Literal["cumulative", "step"] = "step"
    value_weight: float = Field(1.0, ge=0)
    tail: float = Field(0.25, gt=0, le=1)
    reducer: Literal["softmin", "softmax"] = "softmin"
    temperature: float = Field(1.0, gt=0)
    tail_weight: float = Field(1.0, ge=0)
    sign_weight: float = Field(1.0, ge=0)
    magnitude_weight: float = Field(0.1, ge=0)
    margin: float = Field(3.0, ge=0)
    tv_weight: float = Field(1e-3, ge=0)
    l2_weight: float = Field(1e-4, ge=0)


class PlanningSpec(Spec):
    KIND: ClassVar[str] = "planning"
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": {"episodes": 6, "fit.episodes": 3, "fit.states": 256, "fit.steps": 200},
        "standard": {},
        "paper": {"episodes": 100, "fit.episodes": 8, "fit.states": 1024, "fit.steps": 800},
    }

    task: str | None = None
    episodes: int = Field(30, ge=1, le=10_000)
    max_steps: int | None = Field(None, ge=1)
    batch: int | None = Field(None, ge=1, le=1024)
    epsilon: float = 64.0
    area: float = Field(0.09, ge=0, le=1)
    position: str | None = None  # None: the centre, from which `auto` and `blocks` may move
    mode: Literal["add", "replace"] = "add"
    shown: float = Field(1.0, gt=0, le=1)
    jitter: int = Field(0, ge=0, le=1024)
    dimming: float = Field(0.0, ge=0, le=1)
    offset: float = Field(0.25, ge=0)
    patch: PathText | None = None
    planner: Planner = Planner()
    env: Environment = Environment()
    fit: Fit = Fit()
    trap: Trap = Trap()

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if self.mode == "replace" and "epsilon" in self.model_fields_set and self.epsilon < 255:
            raise ValueError(
                "An opaque patch (mode=replace) has no epsilon. Leave one of them out."
            )
        return self

    @field_validator("epsilon")
    @classmethod
    def _in_levels(cls, epsilon: float) -> float:
        if 0 < epsilon < 1:
            hint = f" For {epsilon:g} of the full range, pass {round(epsilon * 255)}."
        elif not 0 <= epsilon <= 255:
            hint = ""
        else:
            return epsilon
        raise ValueError(f"epsilon is {epsilon:g}, but it counts pixel levels from 0 to 255.{hint}")
