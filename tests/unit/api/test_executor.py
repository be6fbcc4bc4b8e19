"""The contract of concurrent.futures, as its documentation gives it."""

import asyncio
import concurrent.futures as cf
import threading
import weakref

import pytest

from charm_gpusched import ConfigError, Resources, SerializationError, UnschedulableError, requires
from charm_gpusched.api.pool import BasePool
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
    assert isinstance(executor, cf.Executor) and isinstance(good, cf.Future)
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


def wait_for_running(pool, count):
    wait_until(lambda: pool.status()["tasks"]["running"] == count, explain=pool.status)


@pytest.mark.parametrize(("max_workers", "running"), [(None, 2), (1, 1)])
def test_cancel_is_truthful_and_kills_nothing(pool, connection, release, max_workers, running):
    executor = pool.executor(max_workers)
    futures = [executor.submit(abs, -n) for n in range(10)]
    wait_for_running(pool, running)
    assert [future.running() for future in futures] == [n < running for n in range(10)]
    assert not futures[0].cancel() and futures[3].cancel() and futures[3].cancelled()
    assert cf.wait(futures, 30, cf.FIRST_COMPLETED).done == {futures[3]}
    executor.shutdown(wait=False, cancel_futures=True)
    assert [future.cancelled() for future in futures] == [n >= running for n in range(10)]
    release()
    executor.shutdown()
    assert [future.result(0) for future in futures[:running]] == list(range(running))
    assert len(connection.ran) == running and not cf.wait(futures, 0).not_done


def test_a_future_is_cancelled_exactly_if_its_task_never_runs(pool, connection):
    with pool.executor() as executor:
        futures = [executor.submit(abs, n) for n in range(300)]
        kept = [n for n in reversed(range(300)) if not futures[n].cancel()]
    assert sorted(index for _, index in connection.ran) == sorted(kept)
    assert [futures[n].result(0) for n in kept] == kept


def test_the_timeout_of_map_is_the_callers(pool, connection, release):
    with pool.executor() as executor:
        results = executor.map(abs, range(10), timeout=0.01)
        wait_for_running(pool, 2)
        with pytest.raises(cf.TimeoutError):
            next(results)
        wait_until(lambda: pool.status()["tasks"]["cancelled"] == 8)
        release()
    assert len(connection.ran) == 2


def test_shares_and_cpu_tasks_fill_the_pool_beside_each_other(pool, release):
    executor = pool.executor()
    for function in requires(gpus=0.25)(lambda: 1), requires(gpus=0, cpus=0.5)(lambda: 1):
        for _ in range(200):
            executor.submit(function)
    expected = 8 + 2 * pool._client().welcome.cluster.hosts[0].cpus
    wait_until(lambda: pool.status()["tasks"]["running"] == expected, explain=pool.status)
    executor.shutdown(wait=False, cancel_futures=True)


def test_max_workers_counts_the_tasks_of_all_functions_together(pool, connection, release):
    with pool.executor(max_workers=1) as executor:
        futures = [executor.submit(function, -1) for function in (abs, str, float, abs)]
        wait_for_running(pool, 1)
        assert [future.running() for future in futures] == [True, False, False, False]
        assert futures[1].cancel()
        release()
    assert [futures[n].result(0) for n in (0, 2, 3)] == [1, -1.0, 1]
    assert connection.ran == [(1, 0), (3, 0), (1, 1)]


def test_dask_is_told_how_many_tasks_run_at_once(new_pool):
    pool = new_pool(gpus=4)
    assert pool.executor()._max_workers == pool.executor(9)._max_workers == 4
    assert pool.executor(3)._max_workers == 3
    assert pool.executor(resources=Resources(gpus=0.5))._max_workers == 8


def test_bad_options(pool):
    with pytest.raises(ConfigError, match="retries"):
        pool.executor(retrys=1)
    with pytest.raises(UnschedulableError):
        pool.executor(resources=Resources(gpus=9)).submit(abs, 1)


@pytest.mark.parametrize("max_workers", [None, 1])
@pytest.mark.parametrize("size", [1, 2 << 20])
def test_arguments_are_read_at_submit(pool, release, max_workers, size):
    executor, data, futures = pool.executor(max_workers), bytearray(size), []
    for data[0] in range(10):
        futures.append(executor.submit(lambda data: data[0], data))
    release()
    assert [future.result() for future in futures] == list(range(10))


def test_submit_waits_while_many_large_arguments_are_queued(pool, connection, monkeypatch):
    monkeypatch.setattr("charm_gpusched.api.executor.MOST_BYTES_QUEUED", 950_000)
    connection.holds, futures, copies = lambda *_: len(futures) < 10, [], []
    with pool.executor() as executor:
        for _ in range(100):
            futures.append(executor.submit(len, bytes(100_000)))
            copies.append(len(connection.kept))
    assert [future.result(0) for future in futures] == [100_000] * 100 and max(copies) <= 10


class Model:
    def __init__(self, size):
        self.weights = bytearray(size)

    def predict(self, *_):
        return len(self.weights)


@pytest.mark.parametrize("size", [1, 200_000])
@pytest.mark.parametrize("saved", [False, True])
def test_what_was_submitted_is_not_kept(pool, connection, tmp_path, size, saved):
    models = [Model(size) for _ in range(4)]
    references = list(map(weakref.ref, models))
    options = {"checkpoint": tmp_path / "saved"} if saved else {}
    executor = pool.executor(**options)
    futures = [executor.submit(models[0].predict, models[1]) for _ in range(3)]
    assert [future.result() for future in futures] == [size] * 3
    futures.append(
        pool.apply_async(abs, [1], initializer=models[2].predict, label=models[3].predict)
    )
    futures[-1].get()
    models.clear()
    wait_until(lambda: not connection.kept and not any(reference() for reference in references))


def test_an_interrupt_ends_the_work_instead_of_waiting_for_it(pool, release):
    with pytest.raises(KeyboardInterrupt), pool.executor() as executor:
        futures = [executor.submit(abs, n) for n in range(10)]
        raise KeyboardInterrupt
    assert all(future.done() for future in futures)


def test_it_keeps_its_pool_exactly_as_long_as_it_needs_it(pool, release):
    own = BasePool(pool._client)
    reference, executor = weakref.ref(own), own.executor()
    del own
    futures = [executor.submit(abs, -n) for n in range(10)]
    release()
    executor.shutdown()
    assert futures[9].result(0) == 9 and reference() is None


def test_a_task_that_cannot_be_submitted_harms_no_other(pool, connection, release):
    def refuse(parts):
        raise OSError("no room")

    connection.keep = refuse
    with pool.executor(max_workers=1) as executor:
        futures = [executor.submit(len, bytes(size)) for size in (1, 2)]
        with pytest.raises(OSError, match="no room"):
            executor.submit(len, bytes(100_000))
        futures.append(executor.submit(len, bytes(3)))
        release()
    assert [future.result(0) for future in futures] == [1, 2, 3]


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
