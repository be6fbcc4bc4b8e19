"""Tasks that spoil their process, and setups that fail, on one host with two GPUs."""

import json
import os
import resource
import shutil
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import psutil

from charm_gpusched import ConfigError, Resources, TaskTimeoutError, context, pool
from support import fake_cuda, fence
from support.cases import raises
from support.forms import charm4py_only, run_checks

ONE_RUNNER = {"resources": Resources(device=1), "retries": 0}


def state():
    limits = resource.getrlimit(resource.RLIMIT_AS), sys.getrecursionlimit()
    system = os.getcwd(), os.sched_getaffinity(0), os.fstat(1).st_ino
    os.umask(mask := os.umask(0))
    output = getattr(sys.stdout, "name", None)
    return os.getpid(), dict(os.environ), sys.path[:], output, mask, limits, system


def spoil(_):
    found = state()
    time.sleep(0.001)
    os.chdir("/")
    os.environ["SPOILT"] = "yes"
    del os.environ["LANG"]
    sys.path.clear()
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    os.dup2(sys.stdout.fileno(), 1)
    os.umask(0o777)
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    resource.setrlimit(resource.RLIMIT_AS, (2**45, resource.RLIM_INFINITY))
    sys.setrecursionlimit(5000)
    return found


def check_later_tasks_do_not_inherit_what_a_task_has_changed():
    first, *later = pool.map(spoil, range(3), **ONE_RUNNER) + pool.map(spoil, [0], **ONE_RUNNER)
    assert later == [first] * 3


@charm4py_only
def check_nor_do_tasks_in_the_worker_pe():
    first, *later = pool.map(spoil, range(3), isolate=False, **ONE_RUNNER)
    assert later == [first] * 2


def check_nor_an_alarm():
    assert [pool.apply(signal.alarm, [500], **ONE_RUNNER) for _ in range(2)] == [0, 0]


def check_nor_do_tasks_that_take_no_time():
    def descend(_):
        found = os.getcwd()
        os.chdir("..")
        return found

    assert set(pool.map(descend, range(3000))) == {os.getcwd()}


def check_nor_do_the_tasks_after_one_of_many_quick_ones():
    def deepen(number):
        found = sys.getrecursionlimit()
        if number == 500:
            sys.setrecursionlimit(found + 1)
        return found

    assert len(set(pool.map(deepen, range(1000), **ONE_RUNNER))) == 1


def check_output_is_never_taken_for_a_message():
    def write(data):
        os.write(1, b"<" + data + b"%d>\n" % context().index)
        return context().attempt

    assert pool.map(write, [b"\0\x1ea\x1e", b"\0\x1e9.9.9\x1e"], **ONE_RUNNER) == [0, 0]


def check_each_line_is_marked_with_the_quick_task_that_printed_it():
    pool.map(lambda n: n % 3 or print(f"quick {n}", end="\n" * (n % 2)), range(600))


def check_a_large_exception_keeps_its_type_and_attributes():
    document = "[" + "1," * 600_000
    with raises(json.JSONDecodeError) as caught:
        pool.apply(json.loads, [document])
    assert (caught.error.doc, caught.error.pos) == (document, len(document))


def check_a_change_that_cannot_be_undone_replaces_the_runner():
    def close_output(_):
        print("still open")
        sys.stdout.close()
        return os.getpid(), context().attempt

    pids, attempts = zip(*pool.map(close_output, range(3), chunksize=3, **ONE_RUNNER), strict=True)
    assert len(set(pids)) == 3 and attempts == (0, 0, 0)


def check_what_an_import_changes_stays():
    Path("sets_up.py").write_text("import os, sys; os.environ['KEPT'] = '1'; sys.path += ['/kept']")

    def task(_):
        leaked = "LEAKED" in os.environ, "/leaked" in sys.path
        os.environ["LEAKED"] = "1"
        sys.path.append("/leaked")
        import sets_up  # noqa: F401

        return os.getenv("KEPT"), "/kept" in sys.path, leaked

    assert pool.map(task, range(3), **ONE_RUNNER) == [("1", True, (False, False))] * 3


def choose_gpu_0(way):
    if way == "assign":
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    elif way == "putenv":
        os.putenv("CUDA_VISIBLE_DEVICES", "0")
    elif way == "import":
        import chooses_gpu_0  # noqa: F401
    with mock.patch.dict(os.environ, clear=way == "clear"):
        seen = os.popen("echo $CUDA_VISIBLE_DEVICES").read().strip()
    return seen, fake_cuda.visible_uuids() == context().gpu_uuids


def check_a_task_keeps_its_gpu_whatever_it_assigns():
    Path("chooses_gpu_0.py").write_text("import os; os.environ['CUDA_VISIBLE_DEVICES'] = '0'")
    ways = "assign", "import", "putenv", "clear", None
    assert pool.map(choose_gpu_0, ways, **ONE_RUNNER) == [("1", True)] * 5


@charm4py_only
def check_so_does_one_in_the_worker_pe():
    assert pool.map(choose_gpu_0, ["assign"], isolate=False, **ONE_RUNNER) == [("1", True)]


def check_a_task_that_stops_its_own_processes_times_out():
    def stop(whom):
        if whom == "parent":
            fence.send_signal(psutil.Process().parent(), signal.SIGSTOP)
        else:
            fence.signal_group(psutil.Process(), signal.SIGSTOP)
        time.sleep(600)

    for whom in "group", "parent":
        with raises(TaskTimeoutError, "in stop"):
            pool.map(stop, [whom], timeout=0.5)


def check_an_initializer_that_has_worked_is_tried_again():
    def load():
        with open("loads", "a") as file:
            file.write(".")
        if Path("loads").read_text() == "..":
            raise OSError("Stale file handle")

    options = {"initializer": load, "maxtasksperchild": 1, **ONE_RUNNER}
    assert pool.map(lambda _: context().attempt, range(2), **options) == [0, 0]
    assert Path("loads").read_text() == "..."


def check_a_call_from_a_deleted_directory_is_refused():
    home = os.getcwd()
    os.mkdir("doomed")
    os.chdir("doomed")
    shutil.rmtree(f"{home}/doomed")
    try:
        for options in {}, {"checkpoint": "saved"}:
            with raises(ConfigError, "working directory has been deleted"):
                pool.map(fake_cuda.visible_uuids, ["GPU"], **options)
    finally:
        os.chdir(home)


run_checks()
