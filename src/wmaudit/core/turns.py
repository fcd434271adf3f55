"""Tasks that give way to each other, on one thread, while they wait for other processes."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from typing import TypeVar

T = TypeVar("T")
Task = Generator[None, None, T]  # it yields where it would wait


def in_turns(tasks: Sequence[Task[T]], width: int = 1) -> list[T]:
    """Their results. `width` tasks are under way at a time, and an error ends them all."""
    queue, results = deque(enumerate(tasks)), dict[int, T]()
    with ExitStack() as stack:
        for task in tasks:
            stack.enter_context(closing(task))
        while queue:
            number, task = queue.popleft()
            try:
                next(task)
                queue.insert(width - 1, (number, task))
            except StopIteration as end:
                results[number] = end.value
    return [results[number] for number in range(len(tasks))]


def timed(task: Task[T]) -> Task[tuple[T, float]]:
    """With the seconds of its own turns, so that the times of tasks add up."""
    seconds = 0.0
    with closing(task):
        while True:
            started = time.perf_counter()
            try:
                next(task)
            except StopIteration as end:
                return end.value, seconds + time.perf_counter() - started
            seconds += time.perf_counter() - started
            yield
