"""What a runner finds when it starts, and spares: what they save, and that they are safe."""

import pytest

from support.apps import shown, start_in, started
from support.conditions import wait_until
from support.driver import GIB, FakeGpu

NOTE_IMPORT = """
import os
from pathlib import Path

GPU = os.environ.get("CUDA_VISIBLE_DEVICES")
IS_PE = "NETMAGIC" in os.environ
Path(f"import.{'pe' if IS_PE else GPU}.{os.uname().nodename}.{os.getpid()}").touch()
"""
LIBRARY = (
    NOTE_IMPORT
    + """
from charm_gpusched import context
from support import fake_cuda
from support.cases import until

# Not in globals, which a plain caller's values would replace.
os.at_import = GPU, fake_cuda.visible_uuids(), os.environ.get("MASTER_ADDR")

def note_initializer():
    Path(f"initializer.{os.getpid()}").touch()

def task(number):
    Path(f"started.{number}.{context().attempt}.host.{os.getpid()}").touch()
    until(Path("release").exists)
    fake_cuda.allocate(2**30)
    gpu = str(context().gpu_ids[0]), context().gpu_uuids
    return os.getpid(), os.at_import == (*gpu, os.environ.get("MASTER_ADDR"))
"""
)


def pids(machines, pattern):
    return {int(path.suffix[1:]) for path in machines.directory.glob(pattern)}


def pids_on_all_hosts(machines, pattern):
    """In order, and twice if two hosts have the same."""
    return sorted(int(path.suffix[1:]) for path in machines.directory.glob(pattern))


def run(machines, body, top=""):
    return shown(start_in("Charm4py", machines, body, top).wait(90, check=True))


@pytest.mark.parametrize(("form", "pes"), [("plain", 0), ("Charm4py", 3)])
def test_every_pe_runs_a_charm4py_script_and_none_a_plain_one(local, form, pes):
    local.driver.set(2)
    local.write("library.py", NOTE_IMPORT)
    program = start_in(form, local, "show(pool.map(abs, [-1]))", "import library")
    assert shown(program.wait(60, check=True)) == [[1]]
    assert len(pids(local, "import.pe.*")) == pes


@pytest.mark.parametrize(
    ("top", "gpus"),
    [
        ("", [FakeGpu(processes={1: GIB}), FakeGpu()]),
        ("configure(exclude_devices='0')", 2),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = '1'", 2),
        ('os.environ.update(json.loads(\'{"CUDA_VISIBLE_DEVICES": "1"}\'))', 2),
    ],
)
def test_no_runner_starts_on_a_gpu_that_is_not_the_pools(local, top, gpus):
    local.driver.set(gpus)
    local.write("library.py", NOTE_IMPORT)
    body = "show(pool.map(lambda _: context().gpu_ids, range(4)))"
    top += "\nconfigure(min_free_percent=99)\nimport library"
    assert run(local, body, top) == [[[1]] * 4]
    assert pids(local, "import.1.*") and not pids(local, "import.0.*")


def test_a_variable_that_the_top_level_sets_is_there_from_a_runners_start(local):
    top = """
        os.environ["AT_START"] = str(os.environ.get("LATE"))
        os.environ["LATE"] = "set"
        def f(_): return os.environ["AT_START"]
    """
    assert run(local, "show(pool.map(f, [0]))", top) == [["set"]]


def test_a_module_that_is_reloaded_before_the_first_call_is_new_in_runners(local):
    local.driver.set(1)
    local.write("library.py", NOTE_IMPORT + "def version(_): return 'old'")
    body = """
        Path("library.py").write_text("def version(_): return 'newer'")
        show(pool.map(importlib.reload(library).version, [0]))
    """
    assert run(local, body, "import importlib, library") == [["newer"]]


@pytest.mark.parametrize("form", ["plain", "Charm4py"])
def test_a_spare_imports_during_the_task_before_and_runs_no_initializer(local, form):
    local.driver.set(1)
    local.write("library.py", LIBRARY)
    options = "maxtasksperchild=1, initializer=library.note_initializer"
    body = f"show(pool.map(library.task, range(2), {options}))"
    program = start_in(form, local, body, "import library")
    wait_until(lambda: started(local) and len(pids(local, "import.0.*")) == 2)
    (first,) = started(local).values()
    (spare,) = pids(local, "import.0.*") - {first}
    assert pids(local, "initializer.*") == {first}
    (local.directory / "release").touch()
    assert shown(program.wait(60, check=True)) == [[[first, True], [spare, True]]]
    assert pids(local, "import.0.*") == pids(local, "initializer.*") == {first, spare}


@pytest.mark.parametrize("mpi", [False, True])
def test_a_spare_group_meets_before_it_imports_the_function(two_hosts, mpi):
    two_hosts.driver.set(1)
    two_hosts.write("library.py", LIBRARY)
    group = f"PlacementGroup([Resources()] * 2, mpi={mpi})"
    body = f"show(pool.map(library.task, range(2), resources={group}))"
    program = start_in("plain", two_hosts, body, "import library")
    wait_until(lambda: len(pids_on_all_hosts(two_hosts, "import.0.*")) == 4)
    (two_hosts.directory / "release").touch()
    ((first, second),) = shown(program.wait(60, check=True))
    assert sorted(first + second) == [
        [pid, True] for pid in pids_on_all_hosts(two_hosts, "import.0.*")
    ]


def test_a_spare_group_keeps_its_port_until_its_task_begins(local):
    local.driver.set(1)
    note_port = "if GPU: Path('port.' + os.environ['MASTER_PORT']).touch()"
    local.write("library.py", LIBRARY + note_port)
    body = """
        import socket
        def task(number):
            with socket.socket() as server:
                server.bind((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
            ports = until(lambda: len(found := list(Path().glob("port.*"))) == 2 and found)
            if number == 0:
                (other,) = {port.suffix[1:] for port in ports} - {os.environ["MASTER_PORT"]}
                with raises(OSError, "in use"), socket.socket() as server:
                    server.bind((os.environ["MASTER_ADDR"], int(other)))
            return library.os.at_import[0]
        show(pool.map(task, range(2), resources=PlacementGroup([Resources()])))
    """
    program = start_in("plain", local, body, "import library")
    assert shown(program.wait(60, check=True)) == [[["0"], ["0"]]]


def test_imports_that_take_gpu_memory_are_never_made_beside_a_task(local):
    local.driver.set(1)
    local.write("library.py", LIBRARY + "if GPU: fake_cuda.allocate(2**30)")
    body = """
        def task(_):
            return library.os.at_import[0], len(list(Path().glob("import.0.*")))
        show(pool.map(task, range(3), maxtasksperchild=1))
    """
    program = start_in("plain", local, body, "import library")
    assert shown(program.wait(60, check=True)) == [[["0", 1], ["0", 2], ["0", 3]]]


@pytest.mark.parametrize(
    "mishap", ["raise OSError('in use')", "fake_cuda.allocate(1)", "os.abort()"]
)
def test_a_spare_that_goes_wrong_leaves_and_costs_nothing(local, mishap):
    local.driver.set(1)
    is_early = "GPU and len(list(Path().glob('import.0.*'))) == 2"
    local.write("library.py", LIBRARY + f"if {is_early}: {mishap}")
    body = "show(len(pool.map(library.task, range(3), maxtasksperchild=1, retries=0)))"
    program = start_in("plain", local, body, "import library")
    wait_until(lambda: started(local) and len(pids(local, "import.0.*")) == 2)
    (spare,) = pids(local, "import.0.*") - set(started(local).values())
    wait_until(lambda: spare not in [process.pid for process in local.processes()])
    (local.directory / "release").touch()
    assert shown(program.wait(60, check=True)) == [3] and "again" not in program.output
    assert sorted(started(local)) == ["0.0.host", "1.0.host", "2.0.host"]
