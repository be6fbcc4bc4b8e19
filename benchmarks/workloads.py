"""The workloads. Each takes a warm pool from warm.py, checks its results and gives one figure."""

import operator
import statistics
import tempfile
import time
from functools import partial

import numpy as np
import psutil
import tasks

WORKERS = 4
MIB = 2**20
LONG = {"long_pauses", "task_growth", "apply_growth", "map_growth", "checkpoint_growth"}
"""The workloads that run only once."""


def timed(action):
    start = time.perf_counter()
    result = action()
    return result, time.perf_counter() - start


def no_op_rate(pool, **options):
    items = list(range(pool.no_op_tasks))
    results, seconds = timed(lambda: pool.map(tasks.nothing, items, **options))
    assert results == items
    return len(items) / seconds


def no_op_rate_at_best_chunksize(pool):
    return max(no_op_rate(pool, chunksize=size) for size in (10, 100, 1000, 7500))


def busy_share(pool, seconds, count):
    spent, wall = timed(lambda: pool.map(tasks.kernel, [seconds] * count))
    return 100 * sum(spent) / (WORKERS * wall)


def busy_1ms(pool):
    return busy_share(pool, 0.001, 8000)


def busy_10ms(pool):
    return busy_share(pool, 0.01, 1200)


def round_trip(pool):
    return 1000 * statistics.median(
        timed(lambda: pool.one(tasks.nothing, 0))[1] for _ in range(100)
    )


def shared_array(pool):
    array = np.ones(64 * MIB // 8)
    results, seconds = timed(lambda: pool.map(tasks.total, [pool.share(array)] * 8))
    assert results == [array.size] * 8
    return seconds


def _bytes_sent():
    return psutil.net_io_counters(pernic=True)["eth0"].bytes_sent


def _wait_for_quiet_link():
    """Ray goes on sending items for a while after their tasks have ended."""
    before = -MIB
    while (sent := _bytes_sent()) >= before + MIB:
        before = sent
        time.sleep(0.25)


def items_to_hosts(pool):
    """Megabytes a second. Each task reads all of its item."""
    pool.map(tasks.host_with, [np.ones(1)] * WORKERS)  # Some pools' workers import NumPy only now.
    _wait_for_quiet_link()
    arrays = [np.full(8 * MIB // 8, float(number)) for number in range(32)] * 3
    sums, seconds = timed(lambda: pool.map(tasks.total, arrays))
    assert sums == [array.sum() for array in arrays]
    return sum(array.nbytes for array in arrays) / 1e6 / seconds


def copies_sent(pool):
    _wait_for_quiet_link()
    array, before = np.ones(64 * MIB // 8), _bytes_sent()
    assert len(set(pool.map(tasks.host_with, [pool.share(array)] * WORKERS))) == WORKERS
    return (_bytes_sent() - before) / array.nbytes


def submit_rate(pool):
    executor, count = pool.executor(), 5000

    def submit_all():
        futures = [executor.submit(tasks.nothing, number) for number in range(count)]
        return [future.result() for future in futures]

    results, seconds = timed(submit_all)
    assert results == list(range(count))
    return count / seconds


def _is_pe(process):
    """Only they have a UDP socket and Charm++'s library."""
    has_charm = any("libcharm" in region.path for region in process.memory_maps())
    return has_charm and process.net_connections("udp")


def waiting_cpu(pool):
    """Percent of a core that the hungriest PE takes while every worker sleeps in a task."""
    pes = [process for process in tasks.processes_of_host() if _is_pe(process)]
    before = [sum(pe.cpu_times()[:2]) for pe in pes]
    _, seconds = timed(lambda: pool.map(tasks.kernel, [3] * WORKERS))
    used = [sum(pe.cpu_times()[:2]) - earlier for pe, earlier in zip(pes, before, strict=True)]
    return 100 * max(used) / seconds


def long_pauses(pool):
    """The caller computes in Python for 2 s after every eighth result."""
    spent, start = [], time.perf_counter()
    for seconds in pool.imap_unordered(tasks.kernel, [1] * 36):
        spent.append(seconds)
        last_result = time.perf_counter()
        while len(spent) % 8 == 1 and len(spent) < 32 and time.perf_counter() < last_result + 2:
            pass
    return 100 * sum(spent) / (WORKERS * (last_result - start))


def _cpu_of_open_calls(count, call):
    """Return the caller's CPU seconds, for calls that are all made before any is waited for."""
    start = time.process_time()
    futures = [call(number) for number in range(count)]
    assert all(future.get() in (number, [number]) for number, future in enumerate(futures))
    return time.process_time() - start


def _growth(call):
    return _cpu_of_open_calls(5000, call) / statistics.mean(
        _cpu_of_open_calls(500, call) for _ in range(3)
    )


def apply_growth(pool):
    return _growth(lambda n: pool.apply_async(partial(tasks.nothing, n)))


def map_growth(pool):
    return _growth(lambda n: pool.map_async(lambda _: n, [0]))


def checkpoint_growth(pool):
    def cost(count):
        with tempfile.TemporaryDirectory() as folder:
            call = partial(pool.map_async, tasks.nothing, checkpoint=folder)
            return _cpu_of_open_calls(count, lambda n: call([n]))

    return cost(5000) / statistics.mean(cost(500) for _ in range(3))


def task_growth(pool):
    def cost(count):
        results = pool.imap(tasks.nothing, iter(range(count)))
        in_order, seconds = timed(lambda: all(map(operator.eq, results, range(count))))
        assert in_order
        return seconds

    return cost(500_000) / statistics.mean(cost(50_000) for _ in range(3))
