"""Ordinary extremes, in both forms. None costs more than its scope."""

import re
import sys

import pytest

from support.apps import app, script, shown
from support.cases import FORMS, in_both_forms

both_forms = pytest.mark.parametrize("form", FORMS)


def start(machines, form, body, top="", workers=2, before=":", after="", env=None):
    """`before` is a shell command, such as `ulimit`. `after` may redirect the output."""
    machines.driver.set(workers)
    machines.write("app.py", script(body, top) if form == "plain" else app(body, top))
    charmrun = f"charmrun +p{workers + 1} app.py ++local"
    command = f"{sys.executable} -u app.py" if form == "plain" else charmrun
    return machines.spawn("sh", "-c", f"{before} && exec {command} {after}", env=env)


def run(*args, **options):
    return start(*args, **options).wait(120, check=True)


@pytest.fixture(scope="module")
def checks(local_checks):
    return local_checks("extremes.py")


@pytest.mark.parametrize(("form", "name"), in_both_forms("extremes.py"))
def test_check(checks, form, name):
    checks[form].verify(name)


@both_forms
@pytest.mark.parametrize(
    "words",
    [
        "changes CUDA_VISIBLE_DEVICES. That is ignored",
        "changed sys.stdout or sys.stderr (a stream has been closed) for good",
        "where the initializer failed: OSError: Stale file handle",
    ],
)
def test_what_the_pool_has_put_right_is_said_once(checks, form, words):
    assert checks[form].output.count(words) == 1


@both_forms
def test_lines_are_marked_with_their_own_tasks_whatever_they_hold(checks, form):
    output = checks[form].output.replace("\0", "\\0")  # Charm++ cannot print that byte.
    odd = re.findall(r"^\[\d+\.(\d+) \S+\] <(.*)(\d)>$", output, re.MULTILINE)
    assert odd == [("0", "\\0\x1ea\x1e", "0"), ("1", "\\0\x1e9.9.9\x1e", "1")]
    quick = re.findall(r"^\[\d+\.(\d+) \S+\] quick (\d+)$", output, re.MULTILINE)
    assert sorted(quick) == sorted((str(n), str(n)) for n in range(0, 600, 3))


@both_forms
def test_a_task_that_prints_waits_while_nobody_reads_and_the_pool_goes_on(local, form):
    body = """
        def flood():
            with open("mebibytes", "ab", buffering=0) as count:
                while True:
                    sys.stdout.write(("x" * 1023 + "\\n") * 1024)
                    count.write(b".")

        flooding = pool.apply_async(flood, timeout=4, retries=0)
        until(Path("mebibytes").exists)
        pool.map(lambda n: meet("both", n, 2), range(2))  # This needs the GPU of the flood too.
        Path("read").touch()
        with raises(TaskTimeoutError):
            flooding.get()
        show("done")
    """
    reader = "| (until [ -e read ]; do sleep 0.1; done; tail -n 20)"
    assert shown(run(local, form, body, after=reader)) == ["done"]
    assert (local.directory / "mebibytes").stat().st_size < 16


IS_MAPPED = """
    import numpy as np, select

    def is_mapped(array):
        address = array.ctypes.data
        spans = [line.split()[0] for line in open("/proc/self/maps") if "memfd:charm" in line]
        return any(int(a, 16) <= address < int(b, 16) for a, b in (s.split("-") for s in spans))
"""


@both_forms
def test_more_shared_arrays_than_the_soft_limit_of_descriptors(local, form):
    body = """
        handles = [pool.put(np.full(2**15, n)) for n in range(1200)]
        found = pool.map(lambda array: (int(array[0]), is_mapped(array)), handles[::20])
        show(found == [(n, True) for n in range(0, 1200, 20)])
        show(select.select([], [os.open(os.devnull, os.O_WRONLY)], [])[1] != [])
    """
    assert shown(run(local, form, body, IS_MAPPED, before="ulimit -Sn 1024")) == [True, True]


@both_forms
def test_tiny_shared_values_leave_a_descriptor_for_a_large_one(local, form):
    body = """
        tiny, large = [pool.put(n) for n in range(600)], pool.put(np.ones(2**20))

        def inode(number):
            meet("both", number, 2)
            maps = Path("/proc/self/maps").read_text().splitlines()
            return is_mapped(large), [line.split()[4] for line in maps if "memfd:charm" in line]

        first, second = pool.map(inode, range(2))
        show([first[0], first == second, pool.map(abs, tiny[-2:])])
    """
    program = run(local, form, body, IS_MAPPED, before="ulimit -n 1024")
    assert shown(program) == [[True, True, [598, 599]]]


@both_forms
def test_tasks_beyond_the_descriptors_of_a_worker_wait(local, form):
    body = """
        def task(number):
            until(Path("release").exists)
            return context().attempt, bytes(100_000)

        results = pool.map(task, range(12), resources=Resources(gpus=0, cpus=0.01), retries=0)
        show(results == [(0, bytes(100_000))] * 12)
    """
    program = start(local, form, body, workers=1, before="ulimit -n 100")
    program.wait_for_output("has no room for more runners")
    local.write("release", "")
    assert shown(program.wait(check=True)) == [True] and "ulimit -n 100" in program.output


@both_forms
def test_a_runner_that_starts_after_the_first_directory_was_deleted(local, form):
    body = """
        first = os.getcwd()
        pool.map(abs, [0])
        os.chdir("..")
        shutil.rmtree(first)
        try:
            show(pool.map(lambda _: os.getcwd(), [0], initializer=os.getcwd) == [os.getcwd()])
        except ConfigError as error:
            show(f"{first}: No such file or directory. If that was deleted" in str(error))
        os.mkdir(first)
        os.chdir(first)
        show(pool.map(lambda _: os.getcwd(), [0], initializer=os.getcwd) == [first])
    """
    assert shown(run(local, form, body, "import shutil")) == [True, True]


def test_a_pool_that_starts_in_a_deleted_directory(local):
    body = """
        os.mkdir("doomed")
        os.chdir("doomed")
        os.rmdir("../doomed")
        with raises(ConfigError, "working directory has been deleted") as caught:
            Pool().map(abs, [0])
        show("Traceback" in str(caught.error))
    """
    assert shown(run(local, "plain", body)) == [False]


def test_a_deleted_checkpoint_is_named_in_the_plain_form(local):
    body = """
        def task(number):
            if number == 2:
                shutil.rmtree(shutil.move("saved", "gone"), True)  # In one step, as it is in use.
            return number

        show(pool.map(task, range(5), checkpoint="saved", ncores=1))
    """
    program = run(local, "plain", body, "import shutil")
    assert shown(program) == [list(range(5))]
    assert program.output.count("was deleted or moved while in use") == 1
