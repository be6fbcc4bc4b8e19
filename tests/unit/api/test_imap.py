import itertools
import statistics
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from charm_gpusched import Resources
from charm_gpusched.api.calls import call, iterator
from charm_gpusched.scheduler import messages as m
from support.conditions import wait_until


def submitted(connection):
    return sum(len(sent.indices) for sent in connection.sent if isinstance(sent, m.TasksSubmitted))


def come_to_rest(connection):
    wait_until(lambda: not connection.is_busy and len(connection.ran) == submitted(connection))


@pytest.mark.parametrize("items", [range(300), list(range(300))])
def test_a_list_or_range_runs_while_nobody_reads(pool, connection, items):
    results = pool.imap(abs, items)
    wait_until(lambda: len(connection.ran) == 300)
    assert list(results) == list(items)


def test_a_generator_is_read_only_by_the_caller(pool, connection):
    readers = set()
    results = pool.imap(abs, (readers.add(threading.current_thread()) or n for n in range(300)))
    come_to_rest(connection)
    assert submitted(connection) < 30
    assert list(results) == list(range(300)) and readers == {threading.current_thread()}


@pytest.mark.parametrize(
    ("bound", "value"), [("MOST_RESULTS_HELD", 100), ("MOST_BYTES_HELD", 10**5)]
)
def test_it_runs_ahead_only_within_its_bounds(pool, connection, monkeypatch, bound, value):
    monkeypatch.setattr(iterator, bound, value)
    results = pool.imap(lambda _: bytes(1000), range(1000))
    wait_until(lambda: len(connection.ran) > 90)
    wait_until(lambda: not pool.status()["tasks"]["running"])
    assert len(connection.ran) <= 105
    assert sum(1 for _ in results) == 1000


def test_results_that_turn_large_behind_a_slow_task_stay_within_the_bound(
    pool, connection, monkeypatch
):
    monkeypatch.setattr(iterator, "MOST_BYTES_HELD", 10**6)
    connection.holds = lambda _, index: index == 3000
    results = pool.imap(lambda n: bytes(20_000 * (n > 3000)), range(4000), chunksize=200)
    assert not any(itertools.islice(results, 3000))
    wait_until(lambda: any("unread" in wait["reason"] for wait in pool.status()["waiting"]))
    wait_until(lambda: pool.status()["tasks"]["running"] == 1)
    assert submitted(connection) > 3500 and len(connection.ran) <= 3055
    connection.holds = lambda *_: False
    assert sum(map(len, results)) == 999 * 20_000


def test_dropping_it_cancels_the_rest(pool, connection):
    connection.holds = lambda _, index: index > 0
    results = pool.imap(abs, itertools.count())
    assert next(results) == 0
    del results
    wait_until(lambda: not pool.status()["jobs"])


def test_several_threads_may_read_it(pool):
    results = pool.imap_unordered(abs, iter(range(1000)))
    with ThreadPoolExecutor(4) as threads:
        parts = list(threads.map(list, [results] * 4))
    assert sorted(itertools.chain(*parts)) == list(range(1000))


def test_a_failure_carries_the_results_behind_it(pool, connection):
    results = pool.imap(lambda n: 1 / n, [0, 1, 2])
    come_to_rest(connection)
    with pytest.raises(ZeroDivisionError) as caught:
        next(results)
    assert caught.value.partial_results == {1: 1, 2: 0.5} and list(results) == [1, 0.5]


def test_an_error_met_in_packing_ahead_is_raised_in_its_place(pool):
    results = pool.imap(abs, range(100), resources=lambda n: Resources() if n < 60 else 1 / 0)
    assert list(itertools.islice(results, 60)) == list(range(60))
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_only_the_reader_touches_the_items(pool, connection):
    """It may change them between two results, or need its own thread for `resources`."""
    threads = set()

    class Item:
        def __reduce__(self):
            threads.add(threading.current_thread())
            return int, ()

    def resources(_):
        threads.add(threading.current_thread())
        return Resources()

    results = pool.imap(abs, [Item()] * 300, resources=resources)
    wait_until(lambda: len(connection.ran) == 300)
    assert list(results) == [0] * 300 and threads == {threading.current_thread()}


def test_items_that_share_a_modest_object_are_packed_within_the_bound(
    pool, connection, monkeypatch
):
    monkeypatch.setattr(call, "MOST_BYTES_PACKED", 10**6)
    connection.holds = lambda *_: True
    results = pool.imap(len, [bytes(50_000)] * 200)
    assert results._call.added <= 21
    connection.holds = lambda *_: False
    assert list(results) == [50_000] * 200


def test_a_finished_one_keeps_no_handle(pool, connection):
    results = pool.imap(len, [pool.put(bytes(100_000))])
    assert list(results) == [100_000]
    wait_until(lambda: not connection.kept)


def sent_of(connection, kind):
    return [sent for sent in connection.sent if isinstance(sent, kind)]


def test_results_flow_while_the_imap_that_feeds_it_is_held_up(pool, connection):
    connection.holds = lambda job, index: (job, index) == (1, 3)
    results = pool.imap(str, pool.imap(abs, pool.imap(int, iter(range(100)))))
    assert [results.next(30) for _ in range(3)] == ["0", "1", "2"]
    with pytest.raises(TimeoutError):
        results.next(0.05)
    connection.holds = lambda *_: False
    assert list(results) == [str(n) for n in range(3, 100)]


def test_a_failure_in_the_first_stage_is_raised_after_the_results_before_it(pool):
    results = pool.imap(str, pool.imap(lambda n: 1 // n, [1, 1, 0, 1]))
    assert list(itertools.islice(results, 2)) == ["1", "1"]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_dropping_the_last_stage_cancels_the_first(pool, connection):
    connection.holds = lambda _, index: index > 0
    results = pool.imap(abs, pool.imap(abs, itertools.count(), ncores=1))
    assert next(results) == 0
    del results
    wait_until(lambda: not pool.status()["jobs"])


@pytest.mark.parametrize(
    ("between", "tasks"),
    [
        (lambda results: results, 400),
        (lambda results: (n for n in results if n % 4 == 0), 100),
        (lambda results: (n for n in results for _ in range(3)), 1200),
    ],
)
def test_two_stages_load_on_half_of_the_gpus_each_and_their_sizes_are_guessed(
    new_pool, between, tasks, monkeypatch
):
    # Items are then read one by one, however quickly the first stage's results come.
    monkeypatch.setattr(call, "_SLICE_SECONDS", -1)
    pool = new_pool(gpus=4)
    connection = pool._client().connection
    first = pool.imap(abs, range(400), initializer=int)
    results = list(pool.imap(abs, between(first), initializer=float))
    assert results == list(between(range(400)))
    assert [job for job, _ in connection._loads.values()][:4] == [2, 2, 1, 1]
    guesses = [sent.tasks for sent in sent_of(connection, m.TasksExpected)]
    assert guesses[0] == 400 and statistics.median(guesses[-5:]) == pytest.approx(tasks, rel=0.5)
