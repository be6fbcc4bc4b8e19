"""A slow GPU driver delays no task, and one that is stuck costs only its worker."""

import contextlib
import ctypes
import os

import psutil
import pytest

from support.apps import held, shown, start_in, started
from support.conditions import require, wait_until
from support.driver import GIB, GPU_IS_LOST, FakeGpu

FOR_EVER = 3600
PTRACE_SEIZE = 0x4206


def test_no_task_waits_for_a_reading_and_nor_does_the_exit(local):
    local.driver.set(1)
    body = """
        pool.map(hold, "a")
        show(sum(pool.map(abs, range(1000))))
        show(len(pool.map(lambda n: n / 0, range(1000), return_exceptions=True)))
        show(pool.apply(lambda: context().attempt or os._exit(1)))
        with raises(TaskTimeoutError):
            pool.map(time.sleep, [600], timeout=0.2)
    """
    program = start_in("plain", local, body, "configure(host_timeout=600)")
    wait_until(lambda: started(local))
    local.driver.update(0, delay=FOR_EVER)
    wait_until(local.driver.has_delayed_a_query)
    local.write("release", "")
    assert shown(program.wait(check=True)) == [499500, 1000, 1]
    local.wait_until_no_process_is_left()


def test_slow_readings_still_count(local):
    local.driver.set([FakeGpu(delay=0.07, used=15 * GIB), FakeGpu()])
    body = """
        show([gpu for _, gpu in pool.map(where, range(4))])
        until(lambda: pool.status()["gpus"][1]["state"] == "quarantined")
    """
    program = start_in("charmrun", local, body)
    wait_until(lambda: shown(program), explain=lambda: program.output)
    local.driver.update(1, delay=0.07, error=GPU_IS_LOST)
    assert shown(program.wait(check=True)) == [["1"] * 4]


@pytest.mark.parametrize("form", ["plain", "Charm4py", "charmrun"])
def test_a_query_that_never_returns_costs_its_worker(local, form):
    local.driver.set(2)
    body = "show([pool.map(hold, range(2), retries=0), pool.size])"
    program = start_in(form, local, body, "configure(host_timeout=2)")
    wait_until(lambda: len(started(local)) == 2)
    local.driver.update(1, delay=FOR_EVER)
    program.wait_for_output("is lost: the GPU driver has not answered for 2 s")
    local.write("release", "")
    assert shown(program.wait(check=True)) == [[[0, 1], 1]] and len(started(local)) == 3
    local.wait_until_no_process_is_left()


def test_so_does_a_runner_that_never_goes(local):
    local.driver.set(2)
    body = """
        future = pool.map_async(hold, "a")
        until(Path("stuck").exists)
        pool.drain(pool.status()["running"][0]["gpus"][0])
        show([future.get(), pool.size])
    """
    program = start_in("plain", local, body, "configure(host_timeout=0.4)")
    wait_until(lambda: started(local))
    (runner,) = held(local)
    # Its parent cannot collect a traced process until the tracer has.
    require(ctypes.CDLL(None).ptrace(PTRACE_SEIZE, runner.pid, None, None) == 0, "needs ptrace")
    try:
        local.write("stuck", "")
        program.wait_for_output("is lost: its runner has outlived SIGKILL")
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            local.kill(runner)
        os.waitpid(runner.pid, 0)
    local.write("release", "")
    assert shown(program.wait(check=True)) == [[["a"], 1]]


def test_a_driver_that_is_stuck_from_the_start_is_named(local):
    local.driver.set([FakeGpu(delay=FOR_EVER)])
    top = "from charm_gpusched.hosts import nvml\nnvml._LISTING_SECONDS = 1"
    program = start_in("charmrun", local, "pool.map(abs, [0])", top).wait()
    assert program.returncode == 1 and "does not work: NVML has not answered" in program.output
    local.wait_until_no_process_is_left()
