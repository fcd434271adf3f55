"""Sharing a CPU's cores among the rows of a batch, and not within each operation.

A row's data then stays in one core's cache, and no core waits for another between operations.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from threading import Barrier
from typing import TypeVar

import torch

WORTHWHILE = 2e9  # multiplications in a row; below, the lanes queue for the interpreter
A = TypeVar("A")
B = TypeVar("B")


def shares(rows: int, multiplications: float) -> list[list[int]]:
    """Each lane's rows. There are as many lanes as leave no core idle."""
    lanes = math.gcd(rows, torch.get_num_threads()) if multiplications > WORTHWHILE else 1
    return [list(range(start, start + rows // lanes)) for start in range(0, rows, rows // lanes)]


@contextmanager
def narrowed(threads: int) -> Iterator[None]:
    cores = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(cores)


@cache
def _threads(lanes: int, cores: int) -> ThreadPoolExecutor:
    threads, together = ThreadPoolExecutor(lanes), Barrier(lanes)

    def narrow(_: int) -> None:
        torch.get_num_threads()  # a thread's first question would undo the setting
        torch.set_num_threads(cores // lanes)
        together.wait()

    list(threads.map(narrow, range(lanes)))
    torch.set_num_threads(cores)  # which is also what later threads start with
    return threads


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_threads.cache_clear)


def spread(work: Callable[[A], B], items: Sequence[A]) -> list[B]:
    """One lane for each of `items`."""
    gradients = torch.is_grad_enabled()

    def run(item: A) -> B:
        with torch.set_grad_enabled(gradients):
            return work(item)

    return list(_threads(len(items), torch.get_num_threads()).map(run, items))
