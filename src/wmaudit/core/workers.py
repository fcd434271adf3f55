"""Child processes that call functions on request.

`multiprocessing` would run a user's script again in each of them, so they are plain children.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any

from wmaudit.core.errors import InputError

READY = b"answers follow\n"  # Python's start-up may print ahead of it
# glibc would hand freed tensors back to the system, and fault their pages in again at each step.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}

serving = False  # whether this process is such a child


class Worker:
    """It answers in the order of asking."""

    def __init__(self, threads: int = 1) -> None:
        own = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
        own["PYTHONPATH"] = os.pathsep.join(map(str, sys.path))
        self._child: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=KEEP_MEMORY | os.environ | own,
            start_new_session=True,  # so that Ctrl-C reaches the audit alone
        )
        self._asked, self._read, self._answers = 0, 0, dict[int, Any]()

    def ask(self, *request: Any) -> Callable[[], Any]:
        """`request` is a function and its arguments. Calling the result waits for the answer."""
        with suppress(OSError):  # the answer will tell
            pickle.dump(pickle.dumps(request), self._child.stdin)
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
                    f"A child process ended with status {self._child.wait()}. If memory ran out, "
                    "lower OMP_NUM_THREADS. The same command goes on from here."
                ) from None
            self._read += 1
        if isinstance(answer := self._answers.pop(number), Exception):
            raise answer
        return answer

    def close(self) -> None:
        with suppress(OSError), self._child:
            self._child.kill()


def serve() -> None:
    """A thread takes the requests in, so that asking never waits for an unread answer."""
    global serving
    serving = True
    asked, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    requests = SimpleQueue[bytes]()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # on Windows, a read of it would block imports
    os.dup2(2, 1)  # whatever the functions print
    answers.write(b"\n" + READY)

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(asked))
        finally:
            os._exit(0)  # the audit has gone

    Thread(target=listen, daemon=True).start()
    with suppress(OSError, KeyboardInterrupt):
        while True:
            request = requests.get()
            try:
                function, *arguments = pickle.loads(request)  # which imports, and so can fail
                answer = function(*arguments)
            except Exception as error:
                error.add_note(f"In a child process:\n{traceback.format_exc()}")
                answer = error
            pickle.dump(answer, answers)
            answers.flush()
    os._exit(0)
