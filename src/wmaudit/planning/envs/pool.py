"""Environments in several processes. Most of a step is Python, which threads would take in turn."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from wmaudit.core.workers import Worker
from wmaudit.planning import envs
from wmaudit.planning.envs import EnvSettings

if TYPE_CHECKING:
    from wmaudit.planning.envs.base import Env

MOST_PROCESSES = 16
Key = tuple[EnvSettings, int]


@cache
def _made(key: Key) -> Env:
    return envs.make(key[0])


def _call(key: Key, method: str, arguments: tuple[Any, ...], more: dict[str, Any]) -> Any:
    return getattr(_made(key), method)(*arguments, **more)


class Remote(NamedTuple):
    worker: Worker
    key: Key

    def later(self, method: str, *arguments: Any, **more: Any) -> Callable[[], Any]:
        return self.worker.ask(_call, self.key, method, arguments, more)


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
