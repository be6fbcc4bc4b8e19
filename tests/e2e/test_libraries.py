"""Scripts written for other pools, and libraries that take one, on real processes."""

import sys
import textwrap
from importlib.util import find_spec

import pytest

from support.apps import app, shown
from support.conditions import require

MULTIPROCESSING = """
import multiprocessing
import time
from multiprocessing import Pool

def setup(value):
    global offset
    offset = value

def add(a, b=0):
    return a + b + offset

if __name__ == "__main__":
    with Pool(processes=2, initializer=setup, initargs=(10,), maxtasksperchild=50) as pool:
        print("=", pool.map(add, range(5), 2), pool.starmap(func=add, iterable=[(1, 2)]))
        print("=", pool.apply(add, (1,), {"b": 2}), sorted(pool.imap_unordered(add, [1, 2])))
        print("=", pool.imap(add, [1]).next(timeout=60))
        failed = pool.map_async(add, ["text"], None, print, lambda e: print("=", type(e)))
        failed.wait()
        print("=", failed.ready(), failed.successful())
        try:
            pool.apply_async(time.sleep, (60,)).get(timeout=0.01)
        except multiprocessing.TimeoutError:
            print("= timed out")

    def collect(value):
        time.sleep(0.05)
        results.append(value)

    pool, results = Pool(2, setup, (1,)), []
    for n in range(6):
        pool.apply_async(add, args=(n,), callback=collect)
    pool.close()
    pool.join()
    print("=", sorted(results))
"""
EXECUTOR = """
import asyncio
from concurrent.futures import FIRST_EXCEPTION, as_completed, wait
from concurrent.futures import ProcessPoolExecutor

def invert(n):
    return 1 / n

async def in_loop(executor):
    return await asyncio.get_running_loop().run_in_executor(executor, invert, 4)

def new_executor():
    return ProcessPoolExecutor(max_workers=2)

if __name__ == "__main__":
    with new_executor() as executor:
        print("=", list(executor.map(invert, [1, 2, 4], chunksize=2)))
        futures = [executor.submit(abs, n) for n in (1, 2)]
        print("=", sorted(future.result() for future in as_completed(futures)))
        (failed,), _ = wait([executor.submit(invert, 0)], return_when=FIRST_EXCEPTION)
        print("=", repr(failed.exception()), asyncio.run(in_loop(executor)))
        unseen = [executor.submit(invert, n) for n in range(1, 30)]
    print("=", all(future.done() for future in unseen))
    last = [new_executor().submit(invert, 8)]
    last[0].add_done_callback(lambda future: print("= the exit waits for", future.result()))
"""
PORTS = {
    MULTIPROCESSING: {"from multiprocessing import Pool": "from charm_gpusched import Pool"},
    EXECUTOR: {
        "from concurrent.futures import ProcessPoolExecutor": "from charm_gpusched import Pool",
        "ProcessPoolExecutor(max_workers=2)": "Pool(max_workers=2).executor()",
    },
}
FILLING = """
import concurrent.futures
from charm_gpusched import Resources, context
from support.cases import meet

def together(place, name, count):
    meet(place, name, count)
    return context().gpu_ids

def fill(pool):
    for gpus, count in (1, 2), (0.5, 4):
        with pool.executor(resources=Resources(gpus=gpus)) as executor:
            futures = [executor.submit(together, f"at{gpus}", n, count) for n in range(20)]
            assert not concurrent.futures.wait(futures, 60).not_done
        assert {tuple(future.result()) for future in futures} == {(0,), (1,)}
"""


def run_script(machines, source):
    return machines.spawn(sys.executable, machines.write("app.py", source)).wait(60, check=True)


def run_in_form(machines, form, body, top):
    machines.driver.set(2)
    if form == "Charm4py":
        return machines.run(app(body, top), 3, timeout=120)
    imports = "from charm_gpusched import context, pool, register_joblib\n"
    return run_script(machines, imports + textwrap.dedent(top) + textwrap.dedent(body))


@pytest.mark.parametrize("source", PORTS, ids=["multiprocessing", "ProcessPoolExecutor"])
def test_a_script_ports_by_its_import_and_at_most_one_more_line(local, source):
    def printed(source):
        return [line for line in run_script(local, source).output.splitlines() if line[:1] == "="]

    local.driver.set(2)
    expected = printed(source)
    for old, new in PORTS[source].items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    assert printed(source) == expected and len(expected) >= 5
    local.wait_until_no_process_is_left()


def test_the_pool_behind_an_executor_ends_with_it_or_finishes_its_work(local):
    local.driver.set(1)
    source = """
        from charm_gpusched import Pool
        from support import fence
        from support.cases import until

        def others():
            return len(fence.marked()) - 1

        with Pool().executor() as executor:
            assert executor.submit(abs, -1).result() == 1 and others()
        until(lambda: not others())

        pool = Pool()
        futures = list(map(pool.executor().submit, [abs] * 50, range(50)))
        pool.close()
        pool.join()
        assert [future.result() for future in futures] == list(range(50))
    """
    run_script(local, source)


def test_dropped_pools_leave_neither_memory_nor_threads(local):
    local.driver.set(1)
    source = """
        import gc, threading, psutil
        from charm_gpusched import Pool
        from support.cases import until

        DATA = bytes(range(256)) * (100 << 12)

        def size():
            return len(DATA)

        def mebibytes():
            return psutil.Process().memory_info().rss >> 20

        gc.disable()
        before, futures = mebibytes(), []
        for _ in range(3):
            with Pool().executor() as executor:
                futures.append(executor.submit(size))
        assert [future.result() for future in futures] == [100 << 20] * 3
        until(lambda: threading.active_count() == 1 and mebibytes() < before + 90, timeout=30)
    """
    run_script(local, source)


@pytest.mark.parametrize("form", ["plain", "Charm4py"])
def test_an_executor_fills_every_gpu_and_every_share(local, form):
    run_in_form(local, form, "fill(pool)", FILLING)


def test_callbacks_asyncio_and_a_refusal_in_a_charm4py_program(local):
    top = """
        import asyncio, threading

        async def in_loop(executor):
            return await asyncio.get_running_loop().run_in_executor(executor, abs, -3)

        @coro
        def nested():
            with raises(ConfigError, "inside a task"):
                pool.executor().submit(abs, 1)
    """
    body = """
        seen, called = [], threading.Event()
        pool.starmap_async(pow, [(2, 3)], callback=seen.append).get()
        pool.apply_async(abs, [-1], callback=lambda _: called.set())
        called.wait()
        pool.apply_async(abs, [-2], callback=seen.append)
        charm.waitQD()
        show([seen, asyncio.run(in_loop(pool.executor())), pool.apply(nested), repr(pool)])
    """
    description = f"<charm_gpusched pool: 2 GPUs on {local.hosts[0]}>"
    assert shown(run_in_form(local, "Charm4py", body, top)) == [[[[8], 2], 3, None, description]]


@pytest.mark.parametrize("form", ["plain", "Charm4py"])
def test_grid_search_runs_one_fit_on_each_gpu(local, form):
    require(find_spec("sklearn"), "this test needs scikit-learn")
    top = """
        import os
        from pathlib import Path
        from joblib import parallel_config
        from sklearn.linear_model import Ridge
        from sklearn.model_selection import GridSearchCV
        from support.cases import meet

        class Model(Ridge):
            def fit(self, x, y):
                (gpu,) = context().gpu_ids
                Path(f"busy.{gpu}").touch(exist_ok=False)
                meet("fits", gpu, 2)
                os.remove(f"busy.{gpu}")
                return super().fit(x, y)
    """
    body = """
        register_joblib()
        grid = {"alpha": [100, 0.001, 10]}
        search = GridSearchCV(Model(), grid, error_score="raise", refit=False)
        with parallel_config(backend="charm_gpusched"):
            search.fit([[n] for n in range(20)], list(range(20)))
        print(search.best_params_, pool.status()["tasks"]["done"])
    """
    assert "{'alpha': 0.001} 15" in run_in_form(local, form, body, top).output
