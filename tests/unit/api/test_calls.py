"""The pool's calls over a connection in memory."""

import math
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from charm_gpusched import (
    ConfigError,
    Resources,
    SerializationError,
    TaskCancelledError,
    UnschedulableError,
    as_completed,
)
from charm_gpusched.api.calls.options import Keywords, Options
from charm_gpusched.caller_state.random_streams import read_states
from charm_gpusched.checkpoint.store import Checkpoint
from charm_gpusched.scheduler import messages as m
from support.conditions import wait_until


class Traced:
    """Arrives as the name of the thread that unpickled it."""

    def __reduce__(self):
        return thread_name, ()


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def thread_name():
    return threading.current_thread().name


def hold_all(connection):
    connection.holds = lambda *_: True


def release_all(connection):
    connection.holds = lambda *_: False


def jobs_opened(connection):
    return sum(isinstance(message, m.JobOpened) for message in connection.sent)


def test_it_loads_neither_charm4py_nor_greenlet():
    check = "import sys, charm_gpusched.api.pool; print({'charm4py', 'greenlet'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"


def test_the_typed_keywords_are_the_options():
    positional = {"chunksize", "ncores"}
    assert {*Keywords.__annotations__} == {f.name for f in fields(Options)} ^ {
        "scheduler",
        *positional,
    }


def test_each_kind_of_call(pool, connection):
    assert pool.map(abs, range(-50, 0)) == list(range(50, 0, -1)) and pool.map(abs, []) == []
    assert pool.starmap(pow, [(2, 3)]) == pool.map_async(abs, [8]).get() == [8]
    assert pool.apply_async(int, ["ff"], {"base": 16}).get() == 255
    assert pool.size == len(pool.status()["gpus"]) == 2
    wait_until(lambda: not connection.is_busy)


class Batches:
    """Refills one array, as a loader that saves allocations does."""

    def __init__(self, size):
        self.buffer = np.zeros(size)

    def __iter__(self):
        for self.buffer[0] in range(5):
            yield self.buffer

    def first(self, batch):
        return batch[0]


@pytest.mark.parametrize("size", [1, 100_000])
@pytest.mark.parametrize("is_bound", [False, True])
@pytest.mark.parametrize(
    "each_of",
    [
        lambda pool, *call: pool.map(*call),
        lambda pool, *call: pool.map_async(*call).get(),
        lambda pool, *call: pool.imap(*call),
        lambda pool, *call: pool.executor().map(*call),
        lambda pool, function, items: pool.starmap(function, zip(items)),
    ],
    ids=["map", "map_async", "imap", "executor", "starmap"],
)
def test_each_item_is_taken_as_it_is_drawn(pool, each_of, is_bound, size):
    batches = Batches(size)
    function = batches.first if is_bound else np.sum
    assert list(each_of(pool, function, batches)) == [0, 1, 2, 3, 4]


def test_a_generator_that_fails_has_started_nothing(pool, connection):
    with pytest.raises(ZeroDivisionError):
        pool.map(len, (bytes(100_000 // n) for n in (1, 0)))
    assert not connection.sent and not connection.kept


def test_a_generator_of_large_items_is_read_as_workers_get_to_them(pool, connection, monkeypatch):
    for module in "call", "submitting":
        monkeypatch.setattr(f"charm_gpusched.api.calls.{module}.MOST_BYTES_PACKED", 300_000)
    held = []
    items = (held.append(len(connection.kept)) or bytes(100_000 + n) for n in range(40))
    assert pool.map(len, items) == list(range(100_000, 100_040)) and max(held) < 10


def test_two_pools_share_nothing(new_pool):
    first, second = new_pool(gpus=1), new_pool(gpus=3)
    first.drain(0)
    waiting, done = first.apply_async(abs, [-1]), second.apply_async(abs, [-2])
    assert done.get() == 2 and done.task_id == waiting.task_id and not waiting.ready()
    first.resume(0)
    assert waiting.get() == 1


def test_many_threads_each_get_their_own_results(pool):
    def work(base):
        futures = [pool.apply_async(partial(int.__add__, base), [n]) for n in range(100)]
        mapped = pool.map(abs, range(base, base + 100))
        return [f.get() for f in futures], mapped, list(pool.imap(abs, range(base, base + 100)))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as threads:
            for base, results in zip(
                count := range(0, 6000, 1000), threads.map(work, count), strict=True
            ):
                assert results == (list(range(base, base + 100)),) * 3
    finally:
        sys.setswitchinterval(interval)


def test_several_threads_may_wait_for_one_future(pool, connection):
    hold_all(connection)
    future = pool.map_async(abs, range(30))
    with ThreadPoolExecutor(4) as threads:
        waits = [threads.submit(future.get) for _ in range(4)]
        release_all(connection)
        assert [wait.result() for wait in waits] == [list(range(30))] * 4


@pytest.mark.parametrize("saved", [False, True])
def test_results_are_unpickled_by_the_thread_that_asks(pool, tmp_path, saved):
    options = {"checkpoint": tmp_path / "saved"} if saved else {}
    futures = (
        pool.map_async(lambda _: Traced(), [0], **options),
        pool.apply_async(Traced, **options),
    )
    wait_until(lambda: all(future.ready() for future in futures))
    assert [future.get() for future in futures] == [["MainThread"], "MainThread"]


def test_a_refused_call_has_started_nothing(pool, connection, monkeypatch):
    with pytest.raises(UnschedulableError):
        pool.map(abs, [1, 9], resources=lambda n: Resources(gpus=n))
    with pytest.raises(SerializationError):
        pool.apply_async(partial(abs, threading.Lock()))

    def refuse():
        raise ConfigError("This code may not wait.")

    monkeypatch.setattr(connection, "waiter", refuse)
    for call in partial(pool.map, abs, [1]), partial(pool.drain, 0):
        with pytest.raises(ConfigError):
            call()
    assert not connection.sent


def test_tasks_of_one_function_join_one_job(pool, connection):
    hold_all(connection)
    futures = [pool.apply_async(pow, [n, 2]) for n in range(50)]
    release_all(connection)
    assert [future.get() for future in futures] == [n * n for n in range(50)]
    assert jobs_opened(connection) == 1


@pytest.fixture
def timers(connection, monkeypatch):
    """Every submission counts as part of a burst, whose timers go into this list."""
    clock = SimpleNamespace(monotonic=lambda: math.inf)
    monkeypatch.setattr("charm_gpusched.api.calls.submitting.time", clock)
    connection.call_later = lambda _, callback: due.append(callback)
    return (due := [])


def sizes_submitted(connection):
    return [len(each.indices) for each in connection.sent if isinstance(each, m.TasksSubmitted)]


def test_a_burst_goes_in_one_message_once_the_workers_have_enough(pool, connection, timers):
    futures = [pool.apply_async(abs, [-n]) for n in range(50)]
    assert futures.pop(20).cancel() and len(timers) == 1
    assert [future.get() for future in futures[:4]] == [0, 1, 2, 3]
    assert connection.is_busy
    timers.pop()()
    assert [future.get() for future in futures] == [n for n in range(50) if n != 20]
    assert sizes_submitted(connection) == [1, 1, 1, 1, 45]
    wait_until(lambda: not connection.is_busy)


def test_the_status_has_all_of_a_burst(pool, connection, timers):
    hold_all(connection)
    for number in range(50):
        pool.apply_async(abs, [number])
    tasks = pool.status()["tasks"]
    assert timers and tasks["queued"] + tasks["running"] == 50


def test_the_callers_numpy_generator_decides_a_calls_seeds():
    def digest_after(seed, draws=0):
        np.random.seed(seed)
        np.random.random(draws)
        return read_states()["numpy.random"]

    stock = np.random.get_bit_generator()
    for generator in np.random.MT19937(), np.random.PCG64():
        np.random.set_bit_generator(generator)
        assert digest_after(1) == digest_after(1)
        assert len({digest_after(seed, draws) for seed in (1, 2) for draws in range(3)}) == 6
    np.random.set_bit_generator(stock)


def test_partials_that_hold_shared_values_let_go_of_them(pool, connection):
    hold_all(connection)
    futures = [pool.apply_async(partial(sum, pool.put([n, 1]))) for n in range(20)]
    release_all(connection)
    assert [future.get() for future in futures] == list(range(1, 21))
    wait_until(lambda: not connection.kept)


@pytest.mark.parametrize("position", [0, 1])
def test_a_function_that_cannot_be_loaded_fails_only_its_own_call(pool, connection, position):
    hold_all(connection)
    bound = ["a", "b"]
    bound.insert(position, Unloadable())
    futures = [pool.apply_async(partial(str, value)) for value in bound]
    release_all(connection)
    with pytest.raises(ValueError, match="not a number"):
        futures.pop(position).get()
    assert [future.get() for future in futures] == ["a", "b"]


def test_cancelling_is_no_failure(pool, connection):
    hold_all(connection)
    futures = [pool.apply_async(abs, [n]) for n in range(20)]
    assert all(future.cancel() for future in futures[:0:-1])
    release_all(connection)
    assert futures[0].get() == 0 and not futures[0].cancel()
    with pytest.raises(TaskCancelledError):
        futures[1].get()
    assert [pool.status()["tasks"][kind] for kind in ("failed", "cancelled")] == [0, 19]


def test_an_abort_does_not_overtake_a_result_that_is_being_fetched(pool, connection):
    connection.held_fetches, connection.holds = [], lambda _, index: index > 0
    future = pool.map_async(np.ones, [100_000] * 3)
    wait_until(lambda: connection.held_fetches)
    future._send_cancel()
    pool.status()
    assert not future.ready()
    connection.held_fetches.pop()()
    with pytest.raises(TaskCancelledError) as caught:
        future.get()
    assert caught.value.partial_results[0].sum() == 100_000 and not connection.kept


def test_large_and_shared_values_are_freed(pool, connection):
    table, large = pool.put(np.arange(100_000)), np.ones(100_000)
    assert pool.map(lambda pair: pair[0][7] + pair[1].sum(), [(table, large)]) == [100_007]
    assert pool.apply_async(partial(np.negative, large)).get().sum() == -100_000
    del table
    wait_until(lambda: not connection.kept)


class CtrlC:
    """Stands in for a plain pool's `uninterrupted`, with a Ctrl-C that comes during `keep`."""

    def __init__(self, connection):
        self._depth, self._is_pending, self._keep = 0, False, connection.keep
        connection.uninterrupted, connection.keep = self, self.keep

    def keep(self, parts):
        with self:
            self._is_pending = True
            return self._keep(parts)

    def __enter__(self):
        self._depth += 1

    def __exit__(self, *_):
        self._depth -= 1
        if self._is_pending and not self._depth:
            self._is_pending = False
            raise KeyboardInterrupt


@pytest.mark.parametrize(
    "send",
    [
        lambda pool, value: pool.put(value),
        lambda pool, value: pool.map(len, [b"", value]),
        lambda pool, value: pool.map_async(len, [value]),
        lambda pool, value: pool.map(partial(max, value), [b""]),
        lambda pool, value: list(pool.imap(len, iter([b""] * 99 + [value]))),
        lambda pool, value: pool.apply_async(len, [value]),
        lambda pool, value: pool.apply(abs, [1], initializer=len, initargs=[value]),
    ],
    ids=["put", "map", "map_async", "function", "imap", "apply_async", "initargs"],
)
def test_a_value_is_freed_after_ctrl_c_while_it_was_sent(pool, connection, send):
    CtrlC(connection)
    with pytest.raises(KeyboardInterrupt) as caught:  # It keeps the traceback, as a notebook does.
        send(pool, bytes(100_000))
    wait_until(lambda: not connection.kept, timeout=10, explain=lambda: caught)


def test_a_timeout_lets_the_work_go_on(pool, connection):
    hold_all(connection)
    future = pool.apply_async(abs, [-1])
    with pytest.raises(TimeoutError):
        future.get(0)
    with pytest.raises(TimeoutError):
        next(as_completed([future], timeout=0.01))
    release_all(connection)
    assert next(as_completed([future])).get(timeout=1e12) == 1


@pytest.mark.parametrize("call", ["map_async", "imap"])
def test_a_stuck_disk_delays_results_but_no_task(pool, connection, tmp_path, monkeypatch, call):
    disk, save = threading.Event(), Checkpoint.save
    monkeypatch.setattr(Checkpoint, "save", lambda *args: disk.wait() and save(*args))
    try:
        results = getattr(pool, call)(abs, range(200), checkpoint=tmp_path / "saved")
        wait_until(lambda: len(connection.ran) == 200)
        assert pool.map(abs, [-1]) == [1]
        assert call == "imap" or not results.ready()  # What the caller has seen is saved.
    finally:
        disk.set()
    assert list(results if call == "imap" else results.get()) == list(range(200))
    assert pool.map(abs, range(200), checkpoint=tmp_path / "saved") == list(range(200))
    assert len(connection.ran) == 201


def test_single_tasks_of_any_priority_share_a_job_and_the_highest_goes_first(new_pool):
    pool = new_pool(gpus=1)
    connection = pool._client().connection
    connection.holds = lambda job, index: True
    futures = [pool.apply_async(abs, [0], priority=priority) for priority in (0, -1, 0, 5, 2, 5)]
    assert pool.status()["tasks"]["queued"] == 5
    connection.holds = lambda job, index: False
    assert [future.get() for future in futures] == [0] * 6
    assert [index for _, index in connection.ran] == [0, 3, 5, 4, 2, 1]


@pytest.mark.parametrize("priority", ["high", 1.5, True, None, 10**30])
def test_a_priority_is_a_whole_number(pool, priority):
    with pytest.raises(ConfigError, match="give a whole number, such as 1 or -1"):
        pool.map(abs, [1], priority=priority)
