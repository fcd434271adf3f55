"""Environments in several processes. Most of a step is Python, which threads would take in turn."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

from wmaudit.core.workers import Worker
from wmaudit.planning import envs
from wmaudit.planning.envs import EnvSettings

if TYPE_CHECKING:
    from wmaudit.planning.envs.base import Env

MOST_PROCESSES = 16
Key = tuple[EnvSettings, int, int]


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
    """This process is one of the `processes`, unless they are `apart`. All start when needed."""

    def __init__(self, first: Env, processes: int, apart: bool = False) -> None:
        self.processes = min(processes, MOST_PROCESSES) if first.portable else 1
        self._local, self._workers = {(first.settings, 0, 0): first}, dict[int, Worker]()
        self._apart, self._lent = apart, set[int]()

    @contextmanager
    def lend(self, settings: EnvSettings, many: int) -> Iterator[list[Env | Remote]]:
        """Environments that no other borrower holds."""
        self._lent.add(group := next(n for n in count() if n not in self._lent))
        try:
            yield [self.get(settings, number, group) for number in range(many)]
        finally:
            self._lent.remove(group)

    def get(self, settings: EnvSettings, number: int, group: int = 0) -> Env | Remote:
        """Its process depends on `number` alone, since a process keeps Crafter's worlds."""
        key, place = (settings, number, group), number % self.processes
        if place or self._apart:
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
