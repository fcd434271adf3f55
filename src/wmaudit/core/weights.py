"""Reading tensors from files that may come from anywhere. No code in a file is ever run."""

from __future__ import annotations

import hashlib
import pickle
import re
import warnings
import zipfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn

from wmaudit.core import pickles
from wmaudit.core.errors import InputError, blamed
from wmaudit.core.files import unpacked_size

SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors")
OLD_FORMAT_PICKLES, MOST_GROWTH = 5, 100
ModuleT = TypeVar("ModuleT", bound=nn.Module)

# What training scripts save beside their weights: NumPy's data, paths, SheepRL's replay buffer.
PASSENGERS = [
    f"{module}.{name}"
    for module, names in {
        "argparse": "Namespace",
        "datetime": "date datetime timedelta timezone",
        "torch.torch_version": "TorchVersion",
        "types": "SimpleNamespace",
        "numpy.random._mt19937": "MT19937",
        "numpy": "dtype ndarray",
        "numpy._core.multiarray": "_reconstruct scalar",
        "numpy.core.multiarray": "_reconstruct scalar",
        "numpy.random._pcg64": "PCG64",
        "numpy.random._pickle": "__bit_generator_ctor __generator_ctor __randomstate_ctor",
        "numpy.random.bit_generator": "SeedSequence __pyx_unpickle_SeedSequence",
        "pathlib": "PosixPath WindowsPath",
        "sheeprl.data.buffers": "EnvIndependentReplayBuffer SequentialReplayBuffer",
        "sheeprl.utils.memmap": "MemmapArray",
    }.items()
    for name in names.split()
]


class Dropped:
    """Takes a passenger's place, so that nothing of that name is imported or called."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def file_digest(files: Iterable[Path]) -> str:
    total = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            total.update(hashlib.file_digest(stream, "sha256").digest())
    return total.hexdigest()


def _check_pickles(file: Path) -> None:
    with file.open("rb") as stream:
        if stream.peek(4)[:4] != b"PK\x03\x04":
            for _ in range(OLD_FORMAT_PICKLES):
                pickles.check_nesting(stream)
            return
        with zipfile.ZipFile(stream) as archive:
            if unpacked_size(archive) > MOST_GROWTH * file.stat().st_size:
                raise InputError(f"{file} unpacks to over {MOST_GROWTH} times its size.")
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise InputError(
                    f"{file} is TorchScript, which is code. Nothing was run. Give a state_dict()."
                )
            for name in (n for n in archive.namelist() if n.endswith("/data.pkl")):
                pickles.check_nesting(archive.open(name))


def read(file: Path) -> Any:
    """The content of a safetensors file, or of a torch file that holds tensors and plain data."""
    if not file.is_file():
        raise InputError(f"{file} is missing.")
    damaged = (
        f"{file} ({file.stat().st_size:,} bytes) is not a PyTorch or safetensors checkpoint, or it "
        "is cut short. Check the path, then copy or download it again. The reader said"
    )
    with blamed(damaged):
        if file.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(file)
        _check_pickles(file)
        stand_ins = torch.serialization.safe_globals([(Dropped, name) for name in PASSENGERS])
        try:
            with stand_ins, warnings.catch_warnings(action="ignore"):
                return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:  # its own advice is to turn the guard off
            if named := re.search(r"GLOBAL (\S+)", str(error)):
                raise InputError(
                    f"{file} names {named[1]}, and loading that could run code. Nothing was run. "
                    "Save the model's state_dict() alone."
                ) from None
            raise InputError(
                f"{file} is damaged, or holds more than tensors and plain data. Save the model's "
                "state_dict() with torch.save and its default pickle_protocol."
            ) from None


def _plain(tensor: Tensor) -> bool:
    """A broadcast tensor is a few bytes in its file, and may be any size once it is copied."""
    dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)
    narrow = tensor.is_floating_point() and tensor.itemsize == 1
    return dense and not narrow and tensor.nbytes <= max(tensor.untyped_storage().nbytes(), 10**6)


class Weights(dict[str, Tensor]):
    """Named tensors whose errors name the file and the weight."""

    def __init__(self, source: Path, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(tensors)
        self.source = source

    @classmethod
    def read(cls, file: Path) -> Weights:
        return cls.of(file, read(file))

    @classmethod
    def of(cls, file: Path, content: Any) -> Weights:
        """A state dict, bare or under a usual key, less the prefixes that wrappers add."""
        for key in ("model", "state_dict", "model_state_dict", "agent_state_dict", "agent"):
            if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
                content = content[key]
        items = content.items() if isinstance(content, Mapping) else ()
        tensors = {
            re.sub(r"^(module\.|_orig_mod\.|_forward_module\.)+|_orig_mod\.", "", str(name)): value
            for name, value in items
            if isinstance(value, Tensor)
        }
        if not tensors:
            raise InputError(f"{file} holds no named weights. Save the model's state_dict().")
        for name, tensor in tensors.items():
            if not _plain(tensor):
                raise InputError(
                    f"In {file}, {name!r} is sparse, quantised, empty or broadcast. Save plain "
                    "float weights."
                )
        if all(name.startswith("model.") for name in tensors):  # as Lightning has it
            tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
        return cls(file, tensors)

    def __missing__(self, name: str) -> Tensor:
        raise InputError(f"{self.source} lacks the weight {name!r}, which the audit needs.")

    def shape(self, name: str, axes: int) -> tuple[int, ...]:
        shape = tuple(self[name].shape)
        if len(shape) != axes or 0 in shape:
            raise InputError(f"In {self.source}, {name!r} has shape {shape}; expected {axes} axes.")
        return shape

    def finite(self, name: str) -> Tensor:
        if not self[name].isfinite().all():
            raise InputError(f"In {self.source}, {name!r} holds NaN or infinite values.")
        return self[name]

    def refuse_unknown(self, names: Collection[str]) -> None:
        if names:
            raise InputError(
                f"{self.source} holds {min(names)!r} and {len(names) - 1} more unknown weights. "
                "It is a variant that wmaudit cannot run, and no model is loaded in part."
            )

    def check(self, module: nn.Module) -> None:
        """Refuse names and shapes that are not exactly those of `module`."""
        expected = module.state_dict()
        for name, wanted in expected.items():
            if self[name].shape != wanted.shape:
                raise InputError(
                    f"In {self.source}, {name!r} has shape {tuple(self[name].shape)}, but the "
                    f"other weights imply {tuple(wanted.shape)}."
                )
        self.refuse_unknown(self.keys() - expected.keys())

    def fill(self, module: ModuleT) -> ModuleT:
        """Give `module`, built on the meta device, exactly these weights, frozen and in float32."""
        self.check(module)
        # Detached, since a file may hold Parameters, which the module would otherwise share.
        tensors = {name: self.finite(name).detach().float() for name in self}
        module.load_state_dict(tensors, assign=True)
        return module.requires_grad_(False).eval()
