"""The contract of concurrent.futures, as its documentation gives it."""

import asyncio
import concurrent.futures as cf
import contextlib
import functools
import itertools
import sys
import threading
import weakref

import pytest

from charm_gpusched import ConfigError, Resources, SerializationError, UnschedulableError, requires
from charm_gpusched.api.pool import BasePool
from charm_gpusched.scheduler.messages import TasksSubmitted
from support.conditions import wait_until


@pytest.fixture
def release(connection):
    """Tasks do not end until this is called."""
    released = threading.Event()
    connection.holds = lambda *_: not released.is_set()
    yield released.set
    released.set()


def test_results_exceptions_and_callbacks(pool):
    seen = []
    with pool.executor() as executor:
        good, bad = executor.submit(dict, fn=1, self=2), executor.submit(divmod, 1, 0)
        good.add_done_callback(seen.append)
        unpicklable = executor.submit(threading.Lock().acquire), executor.submit(id, executor)
    assert isinstance(executor, cf.Executor) and type(good) is cf.Future
    assert good.result(0) == {"fn": 1, "self": 2} and seen == [good]
    assert isinstance(bad.exception(0), ZeroDivisionError)
    assert [type(future.exception(0)) for future in unpicklable] == [SerializationError] * 2
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)
    assert pool.map(abs, [-1]) == [1]


def test_map_wait_as_completed_and_asyncio(pool):
    async def main():
        run = asyncio.get_running_loop().run_in_executor
        return await asyncio.gather(*(run(executor, abs, -n) for n in range(20)))

    with pool.executor() as executor:
        assert list(executor.map(pow, range(500), [2] * 600, chunksize=7)) == [
            n * n for n in range(500)
        ]
        assert asyncio.run(main()) == list(range(20))
        futures = [executor.submit(abs, -n) for n in range(20)]
        assert sorted(future.result() for future in cf.as_completed(futures)) == list(range(20))
        assert cf.wait(futures) == (set(futures), set())
        with pytest.raises(ValueError, match="chunksize"):
            executor.map(abs, [], chunksize=0)


def test_cancel_is_truthful_and_kills_nothing(pool, connection, release):
    executor = pool.executor()
    futures = [executor.submit(abs, -n) for n in range(10)]
    assert [future.running() for future in futures] == [True] * 3 + [False] * 7
    assert not futures[0].cancel() and futures[3].cancel()
    assert cf.wait(futures, 0).done == {futures[3]}
    executor.shutdown(wait=False, cancel_futures=True)
    assert cf.wait(futures, 0).done == set(futures[3:])
    release()
    executor.shutdown()
    assert [future.result(0) for future in futures[:3]] == [0, 1, 2]
    assert len(connection.ran) == 3


def test_the_timeout_of_map_is_the_callers(pool, connection, release):
    with pool.executor() as executor:
        with pytest.raises(cf.TimeoutError):
            next(executor.map(abs, range(10), timeout=0.01))
        release()
    assert len(connection.ran) == 3


def test_shares_and_cpu_tasks_fill_the_pool_beside_each_other(pool, release):
    executor = pool.executor()
    for function in requires(gpus=0.25)(lambda: 1), requires(gpus=0, cpus=0.5)(lambda: 1):
        for _ in range(200):
            executor.submit(function)
    expected = 8 + 2 * pool._client().welcome.cluster.hosts[0].cpus
    wait_until(lambda: pool.status()["tasks"]["running"] == expected, explain=pool.status)
    executor.shutdown(wait=False, cancel_futures=True)


def test_max_workers_and_bad_options(pool, release):
    executor = pool.executor(max_workers=1)
    assert [executor.submit(abs, n).running() for n in range(2)] == [True, False]
    with pytest.raises(ConfigError, match="retries"):
        pool.executor(retrys=1)
    with pytest.raises(UnschedulableError):
        pool.executor(resources=Resources(gpus=9)).submit(abs, 1)


def test_arguments_are_copied_at_submit(pool, release):
    executor, config, futures = pool.executor(), {}, []
    for config["rate"] in range(10):
        futures.append(executor.submit(dict, config))
    release()
    assert [future.result()["rate"] for future in futures] == list(range(10))


def test_an_interrupt_ends_the_work_instead_of_waiting_for_it(pool, release):
    with pytest.raises(KeyboardInterrupt), pool.executor() as executor:
        futures = [executor.submit(abs, n) for n in range(10)]
        raise KeyboardInterrupt
    assert all(future.done() for future in futures)


def test_a_pool_that_closes_gets_what_was_held_back(pool, release):
    executor = pool.executor(max_workers=1)
    futures = [executor.submit(abs, n) for n in range(10)]
    pool._empty_executors()
    assert all(future.running() for future in futures)


def test_it_keeps_its_pool_exactly_as_long_as_it_needs_it(pool, release):
    own = BasePool(pool._client)
    reference, executor = weakref.ref(own), own.executor()
    del own
    futures = [executor.submit(abs, -n) for n in range(10)]
    release()
    executor.shutdown()
    assert futures[9].result(0) == 9 and reference() is None


def test_held_tasks_go_together_and_one_that_cannot_fails_alone(pool, connection, release):
    def refuse(parts):
        raise OSError("no room")

    connection.keep = refuse
    executor = pool.executor()
    items = [bytes(100_000 if number in (5, 9) else number) for number in range(10)]
    futures = [executor.submit(len, item) for item in items]
    assert futures[4].cancel()
    pool._empty_executors()
    release()
    executor.shutdown()
    assert [str(futures[number].exception(0)) for number in (5, 9)] == ["no room"] * 2
    assert [futures[number].result(0) for number in (3, 6, 7, 8)] == [3, 6, 7, 8]
    sent = [message.indices for message in connection.sent if isinstance(message, TasksSubmitted)]
    assert list(map(len, sent)) == [1, 1, 1, 1, 3]


def test_many_threads_submit_at_once(pool):
    def submit_all(function):
        futures = [executor.submit(function, -number) for number in range(200)]
        return [future.result() for future in futures]

    functions = [abs, abs, str, float]
    with pool.executor() as executor, cf.ThreadPoolExecutor(4) as threads:
        results = list(threads.map(submit_all, functions))
    assert results == [[function(-number) for number in range(200)] for function in functions]


def test_exceptions_are_results_under_return_exceptions(pool):
    with pool.executor(return_exceptions=True) as executor:
        assert isinstance(executor.submit(divmod, 1, 0).result(), ZeroDivisionError)


def interrupt_at(step, action):
    """Python handles signals as a function begins and after a native call. False if too late."""
    steps = itertools.count()

    def interrupt(frame, event, _):
        if event in ("call", "c_return") and next(steps) == step:
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        with contextlib.suppress(cf.TimeoutError):
            action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("method", ["result", "exception", "done"])
def test_ctrl_c_at_each_step_of_a_futures_method_only_ends_that(pool, release, method):
    executor, futures = pool.executor(), []
    for step in itertools.count():
        futures.append(future := executor.submit(abs, -step))
        arguments = () if method == "done" else (0.001,)
        if not interrupt_at(step, functools.partial(getattr(future, method), *arguments)):
            break
    release()
    assert step > 0
    assert [future.result(30) for future in futures] == list(range(step + 1))
