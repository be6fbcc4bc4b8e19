"""The pool's calls, on one host with two GPUs. Its start is unguarded on purpose."""

import dataclasses
import functools
import itertools
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import time
from pathlib import Path

import beside_script
import numpy as np

import charm_gpusched as gpusched
from charm_gpusched import ConfigError, SerializationError, as_completed, context, pool
from support.cases import meet, raises, until
from support.forms import IS_PLAIN, charm4py_only, run_checks, sleep

os.environ["SET_AT_TOP_LEVEL"] = "yes"
np.set_printoptions(precision=3)
model = None
assigned_later = "from the top level"


@dataclasses.dataclass
class Point:
    x: int


class TwoArguments(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


if not IS_PLAIN:
    from charm4py import Chare, Group, charm, coro

    class Counter(Chare):
        def double(self, value):
            return 2 * value

        @coro
        def use_the_pool(self):
            return pool.map(echo, [charm.myPe()])

    @coro
    def fibonacci(n):
        return n if n < 2 else sum(pool.map(fibonacci, [n - 1, n - 2]))


def echo(item):
    return item


def pid(_):
    return os.getpid()


def fail_on_odd(number):
    if number % 2:
        raise ValueError(f"odd: {number}")
    return number


def wait_for(path):
    until(Path(path).exists)
    return path


def load_model(name):
    global model
    model = name
    return os.getpid(), name


if __name__ == "__main__":

    def under_the_guard(number):
        return number + 1


def check_empty_input():
    assert pool.map(echo, []) == pool.starmap(echo, []) == pool.map_async(echo, []).get() == []
    assert list(pool.imap(echo, [])) == list(as_completed([])) == []


def check_a_tuple_is_one_argument_and_none_is_a_value():
    items = [(1, 2), (), None, "", [None]]
    assert pool.map(echo, items) == pool.map(echo, items, chunksize=2) == items


def check_starmap_and_apply_async():
    assert pool.starmap(pow, [(2, 3), iter([3, 2])]) == [8, 9]
    future = pool.apply_async(int, ("ff",), {"base": 16})
    assert future.get() == 255 and future.ready() and not future.cancel()
    assert future.host and future.gpu_ids in ([0], [1])


def check_a_generator():
    assert pool.map(abs, (-n for n in range(5000))) == list(range(5000))
    assert list(pool.imap(abs, (-n for n in range(5000)))) == list(range(5000))
    assert sorted(pool.imap_unordered(abs, (-n for n in range(5000)))) == list(range(5000))


def check_an_endless_generator_is_read_a_bounded_way_ahead():
    source = itertools.count()
    read = []
    results = pool.imap(echo, (read.append(0) or n for n in source))
    for expected, result in zip(range(50_000), results, strict=False):
        assert result == expected and len(read) - expected < 20_000
    del results
    until(lambda: not pool.status()["jobs"], sleep)


def check_a_failing_generator_raises_after_its_results():
    def items():
        yield 1
        raise KeyError("source")

    results = pool.imap(echo, items())
    assert next(results) == 1
    with raises(KeyError, "source"):
        next(results)


def check_kinds_of_function():
    offset = 10

    def closure(number):
        return closure(number - 1) if number > 1 else number + offset

    class Local:
        def __call__(self, number):
            return self, number

    assert pool.map(lambda n: n * 2, [1]) == [2]
    assert pool.map(closure, [3]) == [11]
    assert pool.map(functools.partial(pow, 2), [5]) == [32]
    assert pool.map(Point, [1]) == pool.map(echo, [Point(1)]) == [Point(1)]
    assert type(pool.map(Local(), [1])[0][0]) is Local
    assert pool.map(under_the_guard, [1]) == [2]
    assert pool.map(beside_script.triple, [2]) == [6]


def check_arrays_come_back_bit_for_bit():
    grid = np.arange(24.0).reshape(4, 6)
    arrays = [
        np.asfortranarray(grid),
        grid.astype(">f8"),
        grid.astype(">i4")[::2, ::3],
        np.array(["a", "bcd", "é"]),
        np.array([b"x", b"yz"]),
        np.array(["2024-02-29", "NaT"], "datetime64[ns]"),
        np.array([(1, 2.5, "s")], [("a", ">i2"), ("b", "<f4"), ("c", "U3")]),
        np.empty((0, 3), ">f4"),
        np.array(np.nan),
        np.asfortranarray(np.random.default_rng(0).random((700, 500))),
    ]
    for sent, back in zip(arrays, pool.map(echo, arrays), strict=True):
        assert (sent.dtype, sent.shape, sent.tobytes()) == (back.dtype, back.shape, back.tobytes())
        assert back.flags.writeable and (back.flags.f_contiguous or not sent.flags.f_contiguous)


def check_a_task_may_change_its_item():
    def scale(array):
        array *= 2
        return array.sum()

    large = np.ones(100_000)
    assert pool.map(scale, [np.ones(2), large]) == [4, 200_000] and large[0] == 1


def check_map_async_copies_its_items():
    items = [[0], np.zeros(100_000)]
    future = pool.map_async(sum, items)
    items[0][0] = items[1][0] = 1
    assert future.get() == [0, 0]


def check_an_exception_returned_is_a_value():
    (value,) = pool.map(lambda _: TwoArguments(1, "kept"), [0])
    assert type(value) is TwoArguments and str(value) == "1: kept"
    assert type(pool.apply_async(ValueError).get()) is ValueError


def check_an_exception_with_two_arguments():
    def fail(_):
        raise TwoArguments(7, "no")

    with raises(TwoArguments, "7: no", "item 0", "GPU ", "raise TwoArguments(7") as caught:
        pool.map(fail, [0])
    assert caught.error.code == 7


def check_the_other_tasks_finish_and_their_results_are_kept():
    with raises(ValueError, "odd: 1") as caught:
        pool.map(fail_on_odd, range(6))
    assert caught.error.partial_results == {0: 0, 2: 2, 4: 4}
    kept = pool.map(fail_on_odd, range(3), return_exceptions=True)
    assert [type(result) for result in kept] == [int, ValueError, int]


def check_imap_can_be_read_past_a_failure():
    results = pool.imap(fail_on_odd, range(3))
    assert next(results) == 0
    with raises(ValueError, "odd: 1"):
        next(results)
    assert list(results) == [2]
    with raises(RuntimeError, "StopIteration"):
        list(pool.imap(lambda _: next(iter([])), [0]))


def check_max_failures():
    results = pool.map(
        fail_on_odd, range(99), ncores=1, chunksize=1, max_failures=2, return_exceptions=True
    )
    assert [type(result) for result in results[:4]] == [int, ValueError, int, ValueError]
    assert len(results) == 99 and {type(r) for r in results[4:]} == {gpusched.TaskCancelledError}
    with raises(ValueError):
        list(pool.imap(fail_on_odd, itertools.count(), max_failures=1))


def check_what_cannot_be_pickled_is_that_tasks_error():
    lock = threading.Lock()
    results = pool.map(echo, [1, lock, Unloadable(), 2], return_exceptions=True)
    assert results[::3] == [1, 2] and {type(r) for r in results[1:3]} == {SerializationError}
    assert "item 1 (lock)" in str(results[1]) and "item 2" in str(results[2])
    for make in threading.Lock, Unloadable:
        with raises(SerializationError, "result of item 1") as caught:
            pool.map(lambda n, make=make: n and make(), [0, 1])
        assert caught.error.partial_results == {0: 0}
    with raises(SerializationError, "function", "lock"):
        pool.map(lambda _: lock, [0])


def check_an_exception_that_holds_a_lock_keeps_its_type():
    def fail(_):
        error = KeyError("held")
        error.lock = threading.Lock()
        raise error

    with raises(KeyError, "held"):
        pool.map(fail, [0])


def check_sys_exit_in_a_task():
    with raises(gpusched.TaskCrashedError, "sys.exit(3)"):
        pool.map(sys.exit, [3])


def check_a_task_with_children_of_its_own():
    def spawn(method):
        with multiprocessing.get_context(method).Pool(1) as children:
            return children.map(echo, [method]), subprocess.check_output(["echo", "hi"])

    methods = ["spawn", "fork", "forkserver"]
    assert pool.map(spawn, methods) == [([method], b"hi\n") for method in methods]


def check_a_task_that_prints_ten_megabytes():
    def chatter(_):
        for _ in range(10_000):
            print("x" * 999)
        os.system("echo from a child >&2")
        print("no newline", end="")

    pool.map(chatter, [0])
    pool.map(lambda n: print("says", n), range(300))


@charm4py_only
def check_top_level_settings_hold_in_tasks():
    def settings(_):
        return os.environ["SET_AT_TOP_LEVEL"], np.get_printoptions()["precision"], sys.argv[1:2]

    assert pool.map(settings, [0]) == [("yes", 3, ["--flag"])]


def check_the_initializer_runs_once_in_each_runner():
    def seen(_):
        return os.getpid(), model, context().state

    options = {"initializer": load_model, "initargs": ("resnet",)}
    first, second = pool.map(seen, range(9), **options), pool.map(seen, range(9), **options)
    assert all(state == (process, "resnet") == (process, name) for process, name, state in first)
    assert len(set(first + second)) == 2
    assert pool.map(seen, [0])[0][1:] == (None, None)


def check_a_failing_initializer_ends_the_call_at_once():
    with raises(ZeroDivisionError, "initializer failed", "1 / 0", os.uname().nodename):
        pool.map(echo, range(100_000), initializer=lambda: 1 / 0, return_exceptions=True)


def check_maxtasksperchild():
    assert len(set(pool.map(pid, range(4), maxtasksperchild=1))) == 4


def check_context():
    def describe(_):
        here = context()
        return here.task_id, here.index, here.attempt, here.directory

    (_, (task_id, *rest)) = pool.map(describe, "ab")
    assert task_id.endswith(".1") and rest == [1, 0, None]
    with raises(gpusched.GpuSchedError, "for tasks"):
        context()


@charm4py_only
def check_a_task_knows_its_pe():
    assert pool.map(lambda _: context().pe == charm.myPe() != 0, [0]) == [True]


@charm4py_only
def check_update_globals_reaches_runners_as_mains_own_do():
    global assigned_later
    assigned_later = "from main"
    assert pool.map(lambda _: assigned_later, [0]) == ["from main"]
    charm.thisProxy.updateGlobals({"assigned_later": "updated"}, awaitable=True).get()
    for options in {}, {"maxtasksperchild": 1}, {"isolate": False}:
        assert pool.map(lambda _: assigned_later, [0, 1], **options) == ["updated"] * 2


def check_misspellings():
    with raises(ConfigError, "'retrys'", "'retries'"):
        pool.map(echo, [1], retrys=1)
    with raises(ConfigError, "'perhost'", "'per_host'"):
        pool.map(echo, [1], scheduler="perhost")
    with raises(ConfigError, "resources=Resources(gpus"):
        pool.map(echo, [1], gpus=1)
    with raises(ConfigError, "comes first"):
        pool.map([1], echo)


@charm4py_only
def check_mistakes_that_only_a_charm4py_program_can_make():
    with raises(ConfigError, "'perhost'", "'per_host'"):
        charm.pool.map(echo, [1], scheduler="perhost")
    with raises(ConfigError, "cannot be killed"):
        pool.map(echo, [1], isolate=False, timeout=1)
    with raises(ConfigError, "too late"):
        gpusched.configure(retries=1)


def check_futures():
    slow = pool.apply_async(wait_for, ["go"])
    with raises(TimeoutError):
        slow.get(timeout=0.01)
    completed = as_completed([slow, pool.apply_async(echo, [1])])
    assert next(completed).get() == 1 and not slow.ready()
    completed.add(pool.apply_async(lambda: Path("go").touch()))
    assert {future.get() for future in completed} == {None, "go"}


def check_polling_ready_makes_progress():
    until(pool.apply_async(echo, [1]).ready, time.sleep)


def check_cancelling_a_map_keeps_what_was_done():
    future = pool.map_async(wait_for, [".", "never", "never", "never"])
    until(lambda: pool.status()["jobs"][-1]["done"], sleep)
    assert future.cancel()
    with raises(gpusched.TaskCancelledError) as caught:
        future.get()
    assert caught.error.partial_results == {0: "."}


def check_concurrent_jobs_run_side_by_side():
    futures = [pool.map_async(lambda name: meet("both", name, 2), [name]) for name in "ab"]
    assert [future.get() for future in futures] == [[None], [None]]


@charm4py_only
def check_nested_maps():
    assert pool.map(fibonacci, [13, 1]) == [233, 1]


@charm4py_only
def check_a_coroutine_can_wait_for_isolated_tasks_on_its_own_gpu():
    @coro
    def parent(_):
        before = context().task_id
        children = pool.map(pid, range(3))
        return os.getpid() not in children and context().task_id == before

    assert pool.map(parent, range(4)) == [True] * 4


@charm4py_only
def check_isolate_false_runs_in_the_bound_pe():
    def where(_):
        sleep(0.001)
        return charm.myPe(), os.environ["CUDA_VISIBLE_DEVICES"], charm.numHosts(), model

    places = pool.map(where, range(6), isolate=False, initializer=load_model, initargs=["m"])
    assert set(places) == {(1, "0", 1, "m"), (2, "1", 1, "m")}


@charm4py_only
def check_a_runner_is_told_to_use_coro():
    for call in lambda _: pool.map(abs, [1]), lambda _: charm.pool.map(abs, [1]), charm.exit:
        with raises(ConfigError, "@coro"):
            pool.map(call if call is not charm.exit else lambda _: charm.exit(), [0])


@charm4py_only
def check_the_plugins_five_calls():
    stock, per_host = charm.pool, {"scheduler": "per_host"}
    assert stock.map(echo, [(1, 2)], **per_host) == [(1, 2)]
    assert stock.map(echo, range(9), 2, 1, retries=0, **per_host) == list(range(9))
    assert stock.map_async(echo, [1], **per_host).get() == [1]
    assert stock.submit([(abs, -1), (echo, (2,)), (fibonacci, 3)], **per_host) == [1, (2,), 2]
    futures = stock.submit_async([(abs, -1), (str, 2)], multi_future=True, **per_host)
    assert [future.get() for future in futures] == [1, "2"]
    assert stock.Task(pow, [2, 3], ret=True, **per_host).get() == 8


@charm4py_only
def check_futures_work_with_wait_and_iwait():
    ours = charm.pool.map_async(echo, [1, 2], multi_future=True, scheduler="per_host")
    theirs = Group(Counter)[1].double(4, ret=True)
    assert sorted(future.get() for future in charm.iwait([*ours, theirs])) == [1, 2, 8]
    more = [pool.apply_async(echo, [n]) for n in range(3)]
    charm.wait(more)
    assert all(future.ready() for future in more)


@charm4py_only
def check_the_pool_can_be_used_inside_iwait():
    counters = Group(Counter)
    theirs = [counters[pe].double(pe, ret=True) for pe in range(3)]
    assert sorted(pool.map(echo, [ready.get()]) for ready in charm.iwait(theirs)) == [[0], [2], [4]]


@charm4py_only
def check_a_coroutine_lends_its_gpu_in_a_mixed_wait():
    @coro
    def parent(name):
        meet("parents", name, 2)
        child, other = pool.apply_async(echo, [name]), charm.Future()
        other.send()
        charm.wait([child, other])
        return child.get()

    assert pool.map(parent, "ab") == ["a", "b"]


@charm4py_only
def check_nested_initializers_run_again_after_another():
    @coro
    def parent(_):
        options = {"isolate": False, "initializer": load_model}
        return [set(pool.map(lambda _: model, range(4), initargs=[n], **options)) for n in "aba"]

    assert pool.map(parent, [0]) == [[{"a"}, {"b"}, {"a"}]]


def check_an_abort_while_the_source_waits():
    def slow_source():
        yield 1
        yield from pool.imap(echo, [2])
        until(lambda: not pool.status()["jobs"], sleep)
        yield from range(99)

    with raises(gpusched.TaskCancelledError):
        list(pool.imap(fail_on_odd, slow_source(), return_exceptions=True, max_failures=1))


@charm4py_only
def check_a_global_that_runners_cannot_load_costs_only_itself():
    charm.thisProxy.updateGlobals({"remote": charm.thisProxy}, awaitable=True).get()
    assert pool.map(lambda _: globals()["echo"](1), range(2)) == [1, 1]


def check_data_freed_in_mid_map_is_an_error():
    handles = [pool.put([7])]
    borrowed = pickle.loads(pickle.dumps(handles[0]))  # As a message to a chare would copy it.
    future = pool.map_async(
        lambda path: borrowed[0] if wait_for(path) else 0,
        [".", "freed", "."],
        ncores=1,
        chunksize=1,
        return_exceptions=True,
    )
    until(lambda: pool.status()["jobs"][-1]["done"], sleep)
    handles.clear()
    sleep(0)
    pool.map(echo, [0])
    Path("freed").touch()
    first, _, last = future.get()
    assert first == 7 and type(last) is SerializationError


@charm4py_only
def check_quiescence_waits_for_tasks_that_nobody_awaits():
    def slowly(name):
        time.sleep(0.3)
        Path(name).touch()

    charm.pool.Task(slowly, ["quiet"], scheduler="per_host")
    charm.pool.Task(fail_on_odd, [99], scheduler="per_host")
    charm.waitQD()
    assert Path("quiet").exists()
    charm.pool.Task(slowly, ["quiet again"], scheduler="per_host")
    charm.startQD(detected := charm.Future())
    detected.get()
    assert Path("quiet again").exists()


@charm4py_only
def check_the_stock_pool_and_users_chares_still_work():
    assert charm.pool.map(abs, [-1, -2]) == [1, 2]
    assert Group(Counter).use_the_pool(ret=True).get() == [[0], [1], [2]]


run_checks()
