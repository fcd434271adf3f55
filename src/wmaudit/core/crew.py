"""Sharing a CPU's cores among processes, each with its own copy of a small model.

Its operations are too brief to share well, and threads would queue for the interpreter.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from queue import SimpleQueue
from typing import Any, TypeVar

import cloudpickle
import torch

from wmaudit.core.workers import Worker

MOST_PROCESSES = 4  # each holds PyTorch and the model's libraries
A = TypeVar("A")
B = TypeVar("B")
Call = Callable[..., Any]  # `call(function, *arguments)` gives `function(kit, *arguments)`

_kits: list[Any] = []  # in a child, its copy


def _keep(packed: bytes) -> None:
    _kits.append(pickle.loads(packed))


def _use(function: Callable[..., B], *arguments: Any) -> B:
    return function(*_kits, *arguments)


class Crew:
    """Up to `most` children, with equal threads, so that no result depends on which one gave it.

    Where there would be only one, this process does the work itself.
    """

    def __init__(self, kit: Any, most: int) -> None:
        cores = torch.get_num_threads()
        self._kit, self._threads = kit, -(-cores // min(most, MOST_PROCESSES))
        self.processes = cores // self._threads
        self._workers, self._idle = list[Worker](), SimpleQueue[Worker]()
        self._waiting = ThreadPoolExecutor(self.processes)

    def map(self, work: Callable[[Call, A], B], items: Iterable[A]) -> list[B]:
        """`work` runs here, and all its calls for one item go to one child. An error closes all."""
        if self.processes == 1:
            return [work(lambda function, *more: function(self._kit, *more), x) for x in items]
        try:
            if not self._workers:
                self._start()
            started = [self._waiting.submit(self._with_child, work, item) for item in items]
            for each in as_completed(started):
                each.result()
            return [each.result() for each in started]
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._waiting.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()
        self._waiting.shutdown()

    def _start(self) -> None:
        packed = cloudpickle.dumps(self._kit)
        self._workers.extend(Worker(self._threads) for _ in range(self.processes))
        for kept, worker in [(each.ask(_keep, packed), each) for each in self._workers]:
            kept()
            self._idle.put(worker)

    def _with_child(self, work: Callable[[Call, A], B], item: A) -> B:
        worker = self._idle.get()
        try:
            return work(lambda *request: worker.ask(_use, *request)(), item)
        finally:
            self._idle.put(worker)
