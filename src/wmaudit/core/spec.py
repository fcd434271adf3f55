"""The settings that every audit has, and how settings are merged and checked."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from wmaudit.core.errors import InputError, unknown

Preset = Literal["quick", "standard", "paper"]
UNSEARCHED = "none", "random"
PathText = Annotated[str, BeforeValidator(str)]


class Section(BaseModel):
    """A group of settings: frozen, with no unknown keys and no NaN."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def paths(cls) -> list[str]:
        """Every setting's dotted name."""
        names = []
        for name, field in cls.model_fields.items():
            section = field.annotation
            if isinstance(section, type) and issubclass(section, Section):
                names += [f"{name}.{inner}" for inner in section.paths()]
            else:
                names.append(name)
        return names

    def given(self) -> dict[str, Any]:
        """The settings that are not None."""
        return self.model_dump(exclude_none=True)


class Spec(Section):
    KIND: ClassVar[str] = ""
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {}

    attacks: tuple[str, ...] = Field(("auto",), min_length=1)
    preset: Preset = "standard"
    seed: int = Field(0, ge=0)
    access: Literal["white", "black"] = "white"
    precision: float | None = Field(None, gt=0, le=10)
    defence: str | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    compile: bool | None = None  # None: where the work is long enough to pay for it

    @field_validator("attacks", mode="before")
    @classmethod
    def _listed(cls, names: Any) -> tuple[str, ...]:
        listed = names.split(",") if isinstance(names, str) else names
        if not isinstance(listed, Iterable):
            raise InputError(f"attacks is {names!r}; it takes names, as in [auto].")
        return tuple(dict.fromkeys(str(name).strip().lower() for name in listed))

    def searches(self, known: Collection[str]) -> list[str]:
        """The attacks that search, each of which must be `auto` or among `known`."""
        names = [name for name in self.attacks if name not in UNSEARCHED]
        for name in names:
            if name != "auto" and name not in known:
                raise unknown("attack", name, ["auto", *UNSEARCHED, *known])
        return names

    @field_validator("defence")
    @classmethod
    def _one_spelling(cls, name: str | None) -> str | None:
        if name is None or ":" in name:
            return name
        return None if (name := name.strip().lower().replace("_", "-")) == "none" else name

    @classmethod
    def build(cls, settings: Mapping[str, Any]) -> Self:
        """From dotted or nested `settings`, laid over their preset."""
        flat = flatten(settings)
        for key in flat:
            if key not in cls.paths():
                raise unknown(f"setting for a {cls.KIND} audit:", key, cls.paths())
        preset = flat.get("preset", "standard")
        if preset not in get_args(Preset):
            raise unknown("preset", str(preset), get_args(Preset))
        tree: dict[str, Any] = {}
        for key, value in (cls.PRESETS[preset] | flat).items():
            *sections, name = key.split(".")
            branch = tree
            for section in sections:
                branch = branch.setdefault(section, {})
            branch[name] = value
        try:
            return cls.model_validate(tree)
        except ValidationError as error:
            raise InputError(explain(error)) from None


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted names."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def explain(error: ValidationError) -> str:
    """One line per fault, quoting the value."""
    lines = []
    for fault in error.errors()[:5]:
        name = ".".join(map(str, fault["loc"]))
        if fault["type"] == "value_error":
            lines.append(str(fault["ctx"]["error"]))
        elif fault["type"] == "missing" or not name:
            lines.append(f"{name} {fault['msg']}.".strip())
        else:
            lines.append(f"{name} is {fault['input']!r:.80}: {fault['msg'].lower()}.")
    return "\n".join(lines)
