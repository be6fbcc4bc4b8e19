"""The setting `debug`, as a unit test of a task function uses it."""

import bdb
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from charm_gpusched import (
    ConfigError,
    GpuSchedError,
    PlacementGroup,
    Pool,
    Resources,
    context,
    requires,
)

calls = []
current = []


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(
        "charm_gpusched.runs.trials.context.current", None
    )  # Other tests leave one.
    calls.clear()
    with Pool(debug=True) as pool:
        current[:] = [pool]
        yield pool


def note(item):
    calls.append(item)
    if isinstance(item, type):
        raise item
    return threading.get_ident()


@requires(gpus=8, memory="100TB")
def train(rate):
    return rate, context().state, context().index


def test_a_task_function_runs_whatever_it_asks_for(pool):
    assert pool.map(train, [0.1, 0.2], initializer=str, initargs=[7]) == [
        (0.1, "7", 0),
        (0.2, "7", 1),
    ]
    with pytest.raises(GpuSchedError, match="neither"):
        context()
    with pytest.raises(ConfigError, match="one at a time"):
        pool.apply(abs, [1], resources=PlacementGroup([Resources()] * 2))


def test_every_call_runs_its_tasks_in_order_on_the_calling_thread(pool):
    threads = [*pool.map(note, [0, 1], chunksize=5), pool.apply(note, [2])]
    threads += pool.imap(note, [3, 4])
    futures = pool.apply_async(note, [5]), pool.map_async(note, [6])
    with pool.executor() as executor:
        threads += executor.map(note, range(7, 12))
    assert calls == list(range(12)) and all(future.ready() for future in futures)
    assert set(threads) == {threading.get_ident(), futures[0].get()} and len(set(threads)) == 1


def test_failures_retries_and_shared_data_are_as_without_it(pool):
    with pytest.raises(OSError) as caught:
        pool.map(note, [0, OSError], retry_on=OSError, retries=1)
    assert calls == [0, OSError, OSError] and list(caught.value.partial_results) == [0]
    array = np.ones(100_000)
    assert [a.sum() for a in pool.map(np.negative, [pool.put(array), array])] == [-100_000] * 2


@pytest.mark.parametrize("stop", [KeyboardInterrupt, bdb.BdbQuit])
def test_ctrl_c_and_quit_end_the_call_and_not_the_pool(pool, stop):
    for call in (
        lambda: pool.map(note, [0, stop, "never"]),
        lambda: pool.map_async(note, [0, stop, "never"]),
        lambda: pool.apply_async(note, [stop]),
        lambda: pool.map(note, ["never"], initializer=note, initargs=[stop]),
    ):
        with pytest.raises(stop):
            call()
        pool.apply(note, ["after"])
    assert "never" not in calls and calls.count("after") == 4


def count_leaves(depth):
    before = context().task_id
    leaves = sum(current[0].map(count_leaves, [depth - 1] * 3)) if depth else 1
    assert context().task_id == before
    return leaves


def test_a_task_may_wait_for_tasks(pool):
    assert pool.map(count_leaves, [3, 2]) == [27, 9]


def alone(item):
    calls.append(item)
    threading.Event().wait(0.001)
    return calls.pop() == item and not calls


def test_threads_take_turns(pool):
    with ThreadPoolExecutor(4) as threads:
        batches = threads.map(lambda n: pool.map(alone, range(n, 40, 4)), range(4))
        assert list(batches) == [[True] * 10] * 4


def test_join_runs_what_is_left(pool):
    results = pool.imap(note, range(30))
    pool.close()
    pool.join()
    assert calls == list(range(30)) and len(list(results)) == 30


def test_a_task_reports_and_is_answered(pool, capfd):
    def task(limit):
        return [context().report(step=step) for step in range(3)]

    assert pool.map(task, [1]) == [[None] * 3]
    assert pool.map(task, [1], on_report=lambda r: r.step >= r.item) == [[False, True, True]]
    with pytest.raises(ZeroDivisionError):
        pool.map(task, [0], on_report=lambda r: 1 / r.item)
    assert "charm-gpusched logs" not in capfd.readouterr().err  # There is no record.
