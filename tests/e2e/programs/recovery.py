"""Crashes, hangs and out-of-memory errors, on one host with two GPUs."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from charm_gpusched import TaskCancelledError, TaskCrashedError, TaskTimeoutError, context, pool
from support import fence
from support.cases import raises, until
from support.forms import run_checks, sleep


def segfault(_):
    ctypes.string_at(0)


def hang_with_family(name):
    """Deaf to SIGTERM and holding the GIL, with a grandchild that has left the session."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    daemon = subprocess.check_output("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True)
    child = subprocess.Popen(["sleep", "600"])
    assert psutil.pid_exists(child.pid) and psutil.pid_exists(int(daemon))
    Path(name + ".new").write_text(f"{os.getpid()} {child.pid} {int(daemon)}")
    os.rename(name + ".new", name)
    ctypes.PyDLL(None).sleep(600)


def survivors(name):
    return [pid for pid in map(int, Path(name).read_text().split()) if psutil.pid_exists(pid)]


def check_a_crash_names_the_signal_and_the_python_stack():
    with raises(TaskCrashedError, "SIGSEGV", "in segfault", "3 attempts", "item 0"):
        pool.map(segfault, [0])
    with raises(TaskCrashedError, "exited with code 5"):
        pool.map(os._exit, [5], retries=0)
    with raises(TaskCrashedError, "SIGKILL", "out of memory"):
        pool.map(lambda _: signal.raise_signal(signal.SIGKILL), [0], retries=0)


def check_a_retry_gets_another_gpu_and_a_new_initializer():
    def flaky(_):
        with open("gpus", "a") as log:
            print(*context().gpu_ids, context().state, file=log)
        return context().attempt or segfault(0)

    assert pool.map(flaky, [0], initializer=os.getpid) == [1]
    first, second = map(str.split, Path("gpus").read_text().splitlines())
    assert first[0] != second[0] and first[1] != second[1]


def check_a_crash_halfway_through_a_reply():
    def torn(_):
        if not context().attempt:
            real_write = os.write

            def write_half(descriptor, data):
                real_write(descriptor, data[: len(data) // 2])
                os._exit(1)

            os.write = write_half
        return "whole" * 1000

    assert pool.map(torn, [0]) == ["whole" * 1000]


def check_in_a_batch_only_the_running_task_is_blamed():
    def task(number):
        return os._exit(1) if number == 4000 else context().attempt

    results = pool.map(task, range(6000), retries=0, return_exceptions=True)
    assert type(results.pop(4000)) is TaskCrashedError and set(results) == {0}


def check_in_a_batch_only_the_hanging_task_times_out():
    results = pool.map(
        lambda n: time.sleep(600) if n == 4000 else n,
        range(6000),
        timeout=1,
        return_exceptions=True,
    )
    assert type(results[4000]) is TaskTimeoutError
    assert results[:4000] + results[4001:] == [n for n in range(6000) if n != 4000]


def check_a_slow_task_strands_nothing_behind_it():
    def task(number):
        if number == 3000:
            until(Path("the rest is done").exists)
        return number

    results = pool.imap_unordered(task, range(4000))
    assert 3000 not in {next(results) for _ in range(3999)}
    Path("the rest is done").touch()
    assert list(results) == [3000]


def check_a_timeout_kills_the_whole_tree():
    with raises(TaskTimeoutError, "timeout=1", "in hang_with_family"):
        pool.map(hang_with_family, ["timed"], timeout=1)
    assert not survivors("timed")


def check_the_gpu_takes_the_next_task_only_after_a_cancelled_one_has_gone():
    from charm_gpusched import Resources

    on_one_gpu = {"resources": Resources(device=0)}
    hanging = pool.apply_async(hang_with_family, ["cancelled"], **on_one_gpu)
    following = pool.apply_async(survivors, ["cancelled"], **on_one_gpu)
    until(Path("cancelled").exists, sleep)
    assert hanging.cancel() and following.get() == []
    with raises(TaskCancelledError):
        hanging.get()


def check_workers_enforce_timeouts_while_main_computes():
    future = pool.apply_async(hang_with_family, ["unwatched"], timeout=1)
    until(lambda: Path("unwatched").exists() and not survivors("unwatched"), time.sleep)
    with raises(TaskTimeoutError):
        future.get()


def check_the_initializer_does_not_count_against_the_timeout():
    assert pool.map(abs, [-1], timeout=0.5, initializer=time.sleep, initargs=[1]) == [1]


def check_retry_on():
    def flaky(_):
        if context().attempt < 2:
            raise ConnectionResetError
        return context().attempt

    assert pool.map(flaky, [0], retry_on=OSError) == [2]
    with raises(ConnectionResetError):
        pool.map(flaky, [0])
    retried = pool.map(
        lambda _: context().attempt or time.sleep(600), [0], timeout=0.5, retry_on=TaskTimeoutError
    )
    assert retried == [1]


def check_out_of_memory_is_retried_in_a_fresh_runner():
    def hungry(_):
        sys.tasks_seen = getattr(sys, "tasks_seen", 0) + 1
        if not context().attempt:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return sys.tasks_seen

    assert pool.map(hungry, range(3)) == [1, 1, 1]


def check_a_broken_context_replaces_the_runner_without_a_retry():
    def task(number):
        if not number:
            sys.is_broken = True
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return hasattr(sys, "is_broken")

    results = pool.map(task, range(9), retries=0, ncores=1, return_exceptions=True)
    assert type(results[0]) is RuntimeError and results[1:] == [False] * 8


def check_an_idle_runner_that_is_killed_costs_nothing():
    victims = list(map(psutil.Process, set(pool.map(lambda _: os.getpid(), range(4)))))
    for victim in victims:
        fence.kill(victim)
    until(lambda: not any(victim.is_running() for victim in victims), sleep)
    assert pool.map(lambda _: context().attempt, range(4), retries=0) == [0] * 4


run_checks()
