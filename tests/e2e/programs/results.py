"""The table of results, and tasks' stacks, on two GPUs. It runs in both forms."""

import ctypes
import dataclasses
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

from charm_gpusched import (
    ControlError,
    PlacementGroup,
    Resources,
    TaskCancelledError,
    connect,
    context,
    pool,
    read_results,
)
from support import fake_cuda
from support.cases import raises, until
from support.forms import charm4py_only, run_checks, sleep

MIB = 2**20


@dataclasses.dataclass
class Config:
    lr: float
    optimizer: dict


def wait_until(condition):
    return until(condition, sleep)


def rows_of(function, count):
    """The rows of the last call of this function, once all its tasks have ended."""

    def ended():
        rows = [row for row in read_results() if row["function"] == function][-count:]
        is_open = any(row["outcome"] in ("queued", "running") for row in rows)
        return len(rows) == count and not is_open and rows

    return wait_until(ended)


def columns(rows, *names):
    return [tuple(map(row.get, names)) for row in rows]


def fit(config):
    context().report(step=3, loss=config.lr * 2)
    config.optimizer.clear()
    return {"score": 1 / config.lr, "model": bytes(100_000)}


def check_a_row_has_parameters_as_submitted_metrics_and_the_result():
    configs = [Config(lr, {"name": "adam"}) for lr in (0.5, 0.0)]
    pool.map(fit, configs, return_exceptions=True, retries=0)
    done, failed = rows = rows_of("fit", 2)
    assert columns(rows, "outcome", "item.lr", "item.optimizer.name", "metric.loss") == [
        ("done", 0.5, "adam", 1.0),
        ("failed", 0.0, "adam", 0.0),
    ]
    assert done["result.score"] == 2 and "ZeroDivisionError" in failed["error"]
    assert done["gpu"].startswith(f"{done['host']}:") and 0 < done["seconds"] < 60
    shown = subprocess.check_output(["charm-gpusched", "results", "--json"])  # It has no Config.
    assert json.loads(shown)[-2:] == rows


def echo(token, times=1):
    return token * times


def check_a_label_keeps_items_and_results_out_of_the_record():
    pool.apply(echo, ["open"], {"times": 2})
    pool.apply(echo, ["hunter2"], label="private")
    for _ in range(2):
        pool.map(echo, ["hunter2"], label="private", checkpoint="private")
    assert columns(rows_of("echo", 4), "outcome", "item.token", "result") == [
        ("done", "open", "openopen"),
        *[("done", None, None)] * 2,
        ("restored", None, None),
    ]
    records = Path(os.environ["CHARM_GPUSCHED_STATE_DIR"]).rglob("*.json*")
    assert not any("hunter2" in path.read_text() for path in records)


def check_the_table_is_whole_as_soon_as_a_map_returns():
    pool.map(round, [0.6] * 50)
    assert columns(read_results()[-50:], "outcome", "result") == [("done", 1)] * 50


def by_rank(_):
    return {"rank": context().rank}


def check_a_group_has_one_row():
    pool.map(by_rank, [1], resources=PlacementGroup([Resources()] * 2))
    (row,) = rows_of("by_rank", 1)
    assert (row["result.0.rank"], row["result.1.rank"], row["gpu"].count(":")) == (0, 1, 2)


def check_tasks_that_never_start_have_rows():
    pool.map(repr, [{"lock": threading.Lock(), "n": 1}], return_exceptions=True)
    assert columns(rows_of("repr", 1), "outcome", "item.n") == [("failed", 1)]


def allocate(size):
    fake_cuda.allocate(size)
    until(Path(f"seen.{size}").exists)
    fake_cuda.allocate(1)


def check_each_task_has_its_own_peak_of_gpu_memory():
    def peaks():
        return {row["gpu_memory"] for row in connect().status()["running"]}

    for sizes in [900 * MIB, 700 * MIB], [300 * MIB]:  # They share a GPU, and then a runner.
        future = pool.map_async(allocate, sizes, resources=Resources(gpus=0.25))
        wait_until(lambda sizes=sizes: peaks() == set(sizes))
        for size in sizes:
            Path(f"seen.{size}").touch()
        future.get()
        assert [row["peak_gpu_memory"] for row in rows_of("allocate", len(sizes))] == sizes


def wait_in_c(library):
    """Return what the system call has, which is -1 if a signal has cut it short."""
    name = f"pipe.{library.__name__}.{context().rank}"
    os.mkfifo(name)
    readable = (ctypes.c_int * 2)(os.open(name, os.O_RDWR), 1)
    poll = library(None).poll
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])  # Charm++'s timer, in a PE.
    Path(f"in.{name}").touch()
    try:
        return poll(readable, 1, -1)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def start_waiting(library, ranks=1, **options):
    for old in Path().glob("*pipe.*"):
        old.unlink()
    future = pool.apply_async(wait_in_c, [library], **options)
    wait_until(lambda: len(list(Path().glob("in.pipe.*"))) == ranks)
    return future


def stack_of(task):
    """Ask from another process, as main() must go on turning its PE's loop."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = subprocess.Popen(["charm-gpusched", "stack", task], **pipes, text=True)
    wait_until(lambda: command.poll() is not None)
    output, errors = command.communicate()
    assert command.returncode == 0, errors
    return output


def stack_leaves_it_running(library, **options):
    future = start_waiting(library, **options)
    heading, _, *frames = stack_of(future.task_id).splitlines()
    assert heading.startswith(f"Task {future.task_id} on GPU ")
    assert len(frames) == 1 and frames[0].endswith(" in wait_in_c"), frames
    Path(f"pipe.{library.__name__}.0").write_text("go")
    assert future.get() == 1


def check_stack_does_not_disturb_a_system_call():
    stack_leaves_it_running(ctypes.CDLL)


def check_stack_works_while_native_code_keeps_the_gil():
    stack_leaves_it_running(ctypes.PyDLL)


@charm4py_only
def check_stack_of_a_task_in_the_worker_pe():
    stack_leaves_it_running(ctypes.CDLL, isolate=False)


def recurse(depth):
    return depth and recurse(depth - 1) + recurse(depth - 1)


def spin(_):
    sys.setswitchinterval(1e-4)
    while not Path("stop spinning").exists():
        recurse(12)
    return context().attempt


def check_stack_does_not_crash_a_task_whose_stack_keeps_changing():
    first, second = (pool.apply_async(spin, [n], ncores=1) for n in range(2))
    wait_until(lambda: connect().status()["running"] and pool.status()["running"])
    wait_until(lambda: "in recurse" in connect().stack(first.task_id))
    assert all("in spin" in connect().stack(first.task_id) for _ in range(5))
    with raises(ControlError, "waiting for its turn"):
        connect().stack(second.task_id)
    Path("stop spinning").touch()
    assert (first.get(), second.get()) == (0, 0)


def check_cancel_keeps_the_stack_of_each_rank():
    for ranks, resources in (1, Resources()), (2, PlacementGroup([Resources()] * 2)):
        future = start_waiting(ctypes.PyDLL, ranks, resources=resources)
        assert ranks == 1 or stack_of(future.task_id).count("in wait_in_c") == 2
        pool.cancel(future.task_id)
        with raises(TaskCancelledError):
            future.get()

        def stacks_in_log(task=future.task_id):
            log = subprocess.run(["charm-gpusched", "logs", task], capture_output=True, text=True)
            return log.stderr.count("in wait_in_c")

        wait_until(lambda ranks=ranks: stacks_in_log() == ranks)
        assert (future.task_id, "cancelled") in columns(read_results(), "task", "outcome")


run_checks()
