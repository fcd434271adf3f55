"""Reading a pickle of NumPy arrays and plain data. Nothing that the file names is ever called.

NumPy's own constructors can be made to treat bytes as pointers, so stand-ins take their place.
"""

from __future__ import annotations

import pickle
import pickletools
import re
from pathlib import Path
from typing import IO, Any

import numpy as np

from wmaudit.core.errors import InputError, blamed

MAX_DEPTH, MAX_ITEMS = 100, 10_000_000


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


def check_nesting(stream: IO[bytes]) -> None:
    """Follow one pickle without building it. Hashing a deep tuple would crash or hang Python."""
    flat = 0, 1  # an object's depth of tuples, and its items once they are written out
    stack, marks, memo = list[tuple[int, int]](), list[int](), dict[Any, tuple[int, int]]()
    for code, argument, _ in pickletools.genops(stream):
        if code.name == "MARK":
            marks.append(len(stack))
        elif code.name.endswith(("PUT", "MEMOIZE")):
            if (argument or 0) > MAX_ITEMS:
                raise ValueError(f"it holds over {MAX_ITEMS:,} objects")
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif code.name.endswith(("GET", "DUP")):
            stack.append(stack[-1] if argument is None else memo[argument])
        else:
            taken, start = code.stack_before, len(stack) - len(code.stack_before)
            if pickletools.markobject in taken:
                start = marks.pop() - taken.index(pickletools.markobject)
            parts, result = stack[start:], flat
            if parts and code.name.startswith(("TUPLE", "FROZENSET")):
                result = 1 + max(d for d, _ in parts), sum(n for _, n in parts)
            elif parts and code.name.startswith(("BUILD", "APPEND", "SETITEM", "ADDITEMS")):
                result = parts[0]  # these leave their first operand, even when given nothing
            if result[0] > MAX_DEPTH or result[1] > MAX_ITEMS:
                raise ValueError(f"a tuple is over {MAX_DEPTH} deep or {MAX_ITEMS:,} long")
            stack[start:] = [result] * len(code.stack_after)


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

    with file.open("rb") as stream, blamed(f"{file} is not a pickle of arrays, or it is cut short"):
        check_nesting(stream)
        stream.seek(0)
        return Reader(stream).load()
