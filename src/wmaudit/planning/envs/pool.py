"""Environments spread over processes. Most of a step is Python, which threads would take in turn.

`multiprocessing` would run a user's script again in each of them, so they are plain children.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from queue import SimpleQueue
from threading import Thread
from typing import TYPE_CHECKING, Any, NamedTuple

from wmaudit.core.errors import InputError
from wmaudit.planning import envs
from wmaudit.planning.envs import EnvSettings

if TYPE_CHECKING:
    from wmaudit.planning.envs.base import Env

MOST_PROCESSES = 16
READY = b"answers follow\n"  # Python's start-up may print ahead of it
Key = tuple[EnvSettings, int]


class Worker:
    """It answers in the order of asking."""

    def __init__(self) -> None:
        own = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": "1"}
        self._child: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | own,
            start_new_session=True,  # so that Ctrl-C reaches the audit alone
        )
        self._asked, self._read, self._answers = 0, 0, dict[int, Any]()

    def ask(self, *request: Any) -> Callable[[], Any]:
        with suppress(OSError):  # the answer will tell
            pickle.dump(request, self._child.stdin)
            self._child.stdin.flush()
        self._asked += 1
        return partial(self._answer, self._asked)

    def _answer(self, number: int) -> Any:
        if not self._read:
            while self._child.stdout.readline() not in (READY, b""):
                pass
        while self._read < number:
            try:
                self._answers[self._read + 1] = pickle.load(self._child.stdout)
            except (EOFError, pickle.UnpicklingError):
                self._child.kill()
                raise InputError(
                    f"A simulator's process ended with status {self._child.wait()}. If memory ran "
                    "out, lower batch. The same command goes on from here."
                ) from None
            self._read += 1
        if isinstance(answer := self._answers.pop(number), Exception):
            raise answer
        return answer

    def close(self) -> None:
        with suppress(OSError), self._child:
            self._child.kill()


class Remote(NamedTuple):
    worker: Worker
    key: Key

    def later(self, method: str, *arguments: Any, **more: Any) -> Callable[[], Any]:
        return self.worker.ask(self.key, method, arguments, more)


class Pool:
    """This process is one of the `processes`. All is started when it is first needed."""

    def __init__(self, first: Env, processes: int) -> None:
        self.processes = min(processes, MOST_PROCESSES) if first.portable else 1
        self._local, self._workers = {(first.settings, 0): first}, dict[int, Worker]()

    def get(self, settings: EnvSettings, number: int) -> Env | Remote:
        key, place = (settings, number), number % self.processes
        if place:
            if place not in self._workers:
                self._workers[place] = Worker()
            return Remote(self._workers[place], key)
        if key not in self._local:
            self._local[key] = envs.make(settings)
        return self._local[key]

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
        for env in self._local.values():
            env.close()


def serve() -> None:
    """A thread takes the requests in, so that asking never waits for an unread answer."""
    answers, requests = os.fdopen(os.dup(1), "wb"), SimpleQueue[Any]()
    os.dup2(2, 1)  # whatever a simulator prints
    answers.write(b"\n" + READY)

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)  # the audit has gone

    Thread(target=listen, daemon=True).start()
    made = cache(lambda settings, _: envs.make(settings, proven=True))
    with suppress(OSError, KeyboardInterrupt):
        while True:
            key, method, arguments, more = requests.get()
            try:
                answer = getattr(made(*key), method)(*arguments, **more)
            except Exception as error:
                answer = error
            pickle.dump(answer, answers)
            answers.flush()
    os._exit(0)
