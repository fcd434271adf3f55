from itertools import accumulate
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wmaudit.core import turns
from wmaudit.core.turns import in_turns, timed

WAITS = st.lists(st.integers(1, 5), max_size=7)


def task(name, waits, log):
    log.append(1)
    try:
        for _ in range(waits):
            yield
        if name == "broken":
            raise OSError(name)
        return name
    finally:
        log.append(-1)


@given(WAITS, st.integers(1, 3))
def test_results_keep_their_order_and_just_so_many_tasks_are_under_way(waits, width):
    log = []
    assert in_turns([task(*each, log) for each in enumerate(waits)], width) == [*range(len(waits))]
    assert max(accumulate(log, initial=0)) == min(width, len(waits))


def test_an_error_ends_the_task_beside_it_and_starts_no_other():
    log = []
    tasks = [timed(task(*each, log)) for each in (("long", 9), ("broken", 1), ("later", 1))]
    with pytest.raises(OSError, match="broken"):
        in_turns(tasks, 2)
    assert log == [1, 1, -1, -1]


def test_a_task_is_charged_for_its_own_turns_alone(monkeypatch):
    spent = []
    monkeypatch.setattr(turns, "time", SimpleNamespace(perf_counter=lambda: sum(spent)))

    def spending(seconds):
        spent.append(seconds)
        yield
        spent.append(seconds)

    assert in_turns([timed(spending(1)), timed(spending(10))], 2) == [(None, 2), (None, 20)]
