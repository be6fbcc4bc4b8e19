"""How frameworks treat a GPU, acted out on the fake driver. It runs on two GPUs."""

import multiprocessing
import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")

from charm_gpusched import Resources, context, pool
from support import fake_cuda
from support.cases import until
from support.forms import run_checks, sleep

GIB = 2**30
FIRST, SECOND = Resources(device=0), Resources(device=1)


def wait_for_reading(gpu, used):
    until(lambda: pool.status()["gpus"][gpu]["memory_used"] == used, sleep)


def platforms(_):
    return os.environ["JAX_PLATFORMS"], os.environ.get("JAX_PLATFORM_NAME")


def check_what_keeps_the_caller_off_the_gpus_reaches_only_tasks_without_one():
    assert pool.map(platforms, [0]) == [("", None)]
    os.environ["JAX_PLATFORM_NAME"] = "cpu"
    assert pool.map(platforms, [0]) == [("", None)]
    assert pool.map(platforms, [0], resources=Resources(gpus=0)) == [("cpu", "cpu")]


def gpu_of_child(entry):
    os.environ["CUDA_VISIBLE_DEVICES"] = entry
    return fake_cuda.visible_uuids()


def split_between_children(_):
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as children:
        seen = children.map(gpu_of_child, os.environ["CUDA_VISIBLE_DEVICES"].split(","), 1)
    return seen == [[uuid] for uuid in context().gpu_uuids]


def check_forked_children_divide_a_tasks_gpus():
    assert pool.map(split_between_children, [0], resources=Resources(gpus=2)) == [True]


def fail_after_an_assert(text):
    if text and not context().attempt:
        fake_cuda.break_context()
        raise RuntimeError(text)
    return context().attempt


def check_a_dead_context_is_replaced_whatever_the_exception_says():
    for text in "CUBLAS_STATUS_NOT_INITIALIZED", "the forward pass failed":
        assert pool.map(fail_after_an_assert, [text], retries=1) == [1]


def hold(kind):
    fake_cuda.allocate(12 * GIB + len(kind), kind=kind)
    return os.getpid()


def check_a_runners_managed_or_graphics_memory_is_the_runs_own():
    for kind in "managed", "graphics":
        runner = pool.map(hold, [kind], resources=SECOND)
        wait_for_reading(1, 12 * GIB + len(kind))
        assert pool.status()["gpus"][1]["state"] == "idle"
        assert pool.map(hold, [kind], resources=SECOND) == runner


def run_out_of_memory(_):
    if context().gpu_ids == [0]:
        raise RuntimeError("CUDA out of memory")
    return context().gpu_ids


def check_the_callers_memory_is_the_runs_own():
    fake_cuda.allocate(12 * GIB, pool.status()["gpus"][0]["uuid"])
    wait_for_reading(0, 12 * GIB)
    assert pool.map(abs, [-1], resources=FIRST) == [1]
    assert pool.map(run_out_of_memory, range(3), retries=0) == [[1]] * 3
    (error,) = pool.map(run_out_of_memory, [0], resources=FIRST, retries=0, return_exceptions=True)
    assert "calls the pool holds 12GiB of the 16GiB on GPU" in str(error.__cause__)


run_checks()
