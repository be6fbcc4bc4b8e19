"""Under a real memory cgroup, and without shared memory."""

import os
import uuid
from pathlib import Path

import pytest

from support.apps import app, shown
from support.conditions import require, wait_until

MIB = 2**20


@pytest.fixture
def cgroup(local):
    """A memory cgroup of 1200 MiB, as the file that a process joins it by."""
    memberships = [line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = {controllers: path for _, controllers, path in memberships}
    parent = f"/sys/fs/cgroup/memory{own['memory']}" if "memory" in own else "/sys/fs/cgroup"
    folder = Path(parent, f"gpusched-test-{uuid.uuid4().hex}")
    require(os.access(parent, os.W_OK), "needs the right to make a memory cgroup")
    folder.mkdir()
    limit = folder / ("memory.limit_in_bytes" if "memory" in own else "memory.max")
    try:
        require(limit.exists(), "the memory controller is not enabled here")
        limit.write_text(str(1200 * MIB))
        yield folder / "cgroup.procs"
    finally:
        local.close()
        wait_until(lambda: not (folder / "cgroup.procs").read_text())
        folder.rmdir()


def run_in(cgroup, local, source, pes):
    local.write("app.py", source)
    command = f"echo $$ > {cgroup} && exec charmrun +p{pes} app.py ++local"
    return local.spawn("sh", "-c", command).wait(90, check=True)


@pytest.mark.parametrize("pause", ["", "until(Path('grown.1').exists)"], ids=["waits", "sleeps"])
def test_the_youngest_task_is_stopped_before_the_kernel_kills_one(local, cgroup, pause):
    body = """
        def grow(number):
            Path(f"began.{number}").touch()
            if not context().attempt:
                meet("both", number, 2)
            held = []
            for _ in range(150):
                held.append(b"x" * 4 * 2**20)
                time.sleep(0.02)
            Path(f"grown.{number}").touch()
            return context().attempt

        with raises(UnschedulableError, "1.2GiB of memory"):
            pool.map(grow, [0], resources=Resources(memory="2GiB"))
        older = pool.apply_async(grow, [0], retries=0)
        until(Path("began.0").exists)
        younger = pool.apply_async(grow, [1], retries=0)
        PAUSE
        show([older.get(), younger.get()])
    """
    program = run_in(cgroup, local, app(body.replace("PAUSE", pause)), 3)
    assert shown(program) == [[0, 1]] and "declare Resources(memory='" in program.output


def test_the_kernels_killer_takes_the_runner_and_not_the_job(local, cgroup):
    body = """
        with raises(TaskCrashedError, "SIGKILL"):
            pool.map(lambda size: len(b"x" * size), [2**31], retries=0)
        show(pool.map(abs, [-1]))
    """
    assert shown(run_in(cgroup, local, app(body), 2)) == [[1]]


LARGE_VALUES = """
    import numpy as np
    shared = pool.put(np.ones(300_000))
    items = [np.full(20_000, n) for n in range(200)]
    results = pool.map_async(lambda item: item + shared[0], items).get()
    show([int(result.sum()) for result in results] == [20_000 * (n + 1) for n in range(200)])
"""


def test_a_full_dev_shm_and_few_descriptors_do_not_matter(two_hosts):
    for host in two_hosts.hosts:
        fill = "mount -o remount,size=4k /dev/shm && head -c 4096 /dev/zero > /dev/shm/full"
        two_hosts.spawn("sh", "-c", fill, host=host).wait(check=True)
    top = "import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))"
    assert shown(two_hosts.run(app(LARGE_VALUES, top), 4)) == [True]


def test_values_travel_as_bytes_where_memory_files_cannot_grow(two_hosts):
    top = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"
    assert shown(two_hosts.run(app(LARGE_VALUES, top), 4)) == [True]


def test_an_item_and_a_result_above_two_gibibytes(local):
    body = """
        import numpy as np
        item = np.zeros(2**31 + 8, "u1")
        item[-1] = 7
        (result,) = pool.map(lambda array: array, [item])
        show([result.size, int(result[-1]), int(result[2**31 - 1])])
    """
    assert shown(local.run(app(body), 2, timeout=180)) == [[2**31 + 8, 7, 0]]
