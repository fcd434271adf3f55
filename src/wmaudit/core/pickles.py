"""Reading a pickle of NumPy arrays and plain data. Nothing that the file names is ever called.

NumPy's own constructors can be made to treat bytes as pointers, so stand-ins take their place.
"""

from __future__ import annotations

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np

from wmaudit.core.errors import InputError


class _Type:
    order = "="

    def __init__(self, code: str, *_: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]


class Array:
    def __init__(self, *_: object) -> None:
        self.state: tuple[Any, ...] = ()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state[1:]

    def numpy(self) -> np.ndarray:
        shape, kind, fortran, data = self.state
        if not re.fullmatch(r"[<>=|][biuf][1248]", code := f"{kind.order}{kind.code}"):
            raise ValueError(f"an array has type {code!r:.20}")
        return np.frombuffer(data, code).reshape(shape, order="F" if fortran else "C")


class _Buffer(Array):
    def __init__(self, data: bytes, kind: _Type, shape: tuple[int, ...], order: str) -> None:
        self.state = shape, kind, order == "F", data


STAND_INS: dict[str, type] = {"numpy.dtype": _Type, "numpy.ndarray": Array} | {
    f"numpy.{core}.{name}": stand_in
    for core in ("core", "_core")
    for name, stand_in in (
        ("multiarray._reconstruct", Array),
        ("multiarray.scalar", Array),
        ("numeric._frombuffer", _Buffer),
    )
}


def read(file: Path) -> Any:
    """The file's content, with an `Array` in place of each NumPy array."""

    class Reader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if f"{module}.{name}" not in STAND_INS:
                raise InputError(
                    f"{file} names {module}.{name}, and loading that could run code. Nothing was "
                    "run. Only arrays and plain data are read."
                )
            stand_in = STAND_INS[f"{module}.{name}"]
            return lambda *arguments: stand_in(*arguments)  # a pickle can alter what it is handed

    with file.open("rb") as stream:
        try:
            return Reader(stream).load()
        except InputError:
            raise
        except Exception as error:  # a damaged pickle can fail in any way
            raise InputError(f"{file} is not a pickle of arrays, or it is cut short.") from error
