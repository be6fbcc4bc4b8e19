"""Light PEs, runners that start beside them, and spares: what they save, and that it is safe."""

import sys

import pytest

from support.apps import shown, start_in, started
from support.conditions import wait_until
from support.driver import GIB, FakeGpu

NOTE_IMPORT = """
import os
from pathlib import Path

GPU = os.environ.get("CUDA_VISIBLE_DEVICES")
IS_PE = "NETMAGIC" in os.environ
Path(f"import.{'pe' if IS_PE else GPU}.{os.getpid()}").touch()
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


def run(machines, body, top=""):
    return shown(start_in("Charm4py", machines, body, top).wait(90, check=True))


def install(machines, name, source):
    """As a package of the user's site, whose code the launcher does not read."""
    site = f"site/lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
    (machines.directory / site).mkdir(parents=True, exist_ok=True)
    machines.write(f"{site}/{name}.py", source)
    return f"sys.path.append({str(machines.directory / site)!r}); import {name}\n"


def test_runners_import_beside_the_one_pe_that_does_and_each_has_its_gpu(two_hosts):
    two_hosts.driver.set(2)
    two_hosts.write("library.py", LIBRARY)
    top = """
        import library
        if library.IS_PE:
            until(lambda: len(list(Path().glob("import.[01].*"))) == 4)
        def task(number):
            meet("all", number, 4)
            return library.task(number)
    """
    (two_hosts.directory / "release").touch()
    (used,) = run(two_hosts, "show(pool.map(task, range(4)))", top)
    assert dict(used) == dict.fromkeys(pids(two_hosts, "import.[01].*"), True)
    assert len(pids(two_hosts, "import.pe.*")) == 2 and not two_hosts.processes()


@pytest.mark.parametrize(
    ("top", "gpus"),
    [
        ("", [FakeGpu(processes={1: GIB}), FakeGpu()]),
        ("configure(exclude_devices='0')", 2),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = '1'", 2),
    ],
)
def test_no_runner_starts_early_on_a_gpu_that_may_not_be_the_pools(local, top, gpus):
    local.driver.set(gpus)
    local.write("library.py", NOTE_IMPORT)
    body = "show(pool.map(lambda _: library.GPU, range(4)))"
    top += "\nconfigure(min_free_percent=99)\nimport library"
    assert run(local, body, top) == [["1"] * 4] and not pids(local, "import.0.*")


def test_a_variable_that_the_top_level_sets_is_there_from_a_runners_start(local):
    top = """
        os.environ["AT_START"] = str(os.environ.get("LATE"))
        os.environ["LATE"] = "set"
        def f(_): return os.environ["AT_START"]
    """
    assert run(local, "show(pool.map(f, [0]))", top) == [["set"]]


def test_an_early_runner_whose_top_level_takes_gpu_memory_does_not_wait_with_it(local):
    local.driver.set(1)
    local.write("library.py", NOTE_IMPORT)
    body = """
        until(lambda: list(Path().glob("import.0.*")))
        (early,) = Path().glob("import.0.*")
        until(lambda: not os.path.exists(f"/proc/{early.suffix[1:]}"))
        show(pool.map(lambda _: context().attempt, [0], retries=0))
    """
    top = "import library\nif not library.IS_PE: fake_cuda.allocate(2**30)"
    assert run(local, body, top) == [[0]]


def test_an_early_runner_that_prints_much_holds_up_nobody_who_waits_for_it(local):
    local.driver.set(1)
    top = """
        if "NETMAGIC" not in os.environ:
            print("progress" * 2**15)
            print("progress" * 2**15, file=sys.stderr)
            Path("downloaded").touch()
        until(Path("downloaded").exists, timeout=20)
    """
    assert run(local, "show(pool.map(abs, [-1]))", top) == [[1]]


def test_a_module_that_is_reloaded_before_the_first_call_is_new_in_runners(local):
    local.driver.set(1)
    local.write("library.py", NOTE_IMPORT + "def version(_): return 'old'")
    body = """
        print("in main")
        until(Path("release").exists)
        Path("library.py").write_text("def version(_): return 'newer'")
        show(pool.map(importlib.reload(library).version, [0]))
    """
    program = start_in("Charm4py", local, body, "import importlib, library")
    program.wait_for_output("in main")
    runners = [process for process in local.processes() if process.name().startswith("reaper")]
    wait_until(lambda: len(pids(local, "import.0.*")) == len(runners))
    (local.directory / "release").touch()
    assert shown(program.wait(60, check=True)) == [["newer"]]


def test_an_early_runner_of_the_wrong_shape_is_replaced(local):
    local.driver.set(1)
    body = """
        limit = lambda _: os.environ["CUPY_GPU_MEMORY_LIMIT"]
        show(pool.map(limit, [0], resources=Resources(gpus=0.5)))
    """
    assert run(local, body) == [["50%"]]


@pytest.mark.parametrize(
    ("source", "pes"),
    [
        ("from charm4py import charm\ndef size(): return charm.numPes()", 1),
        ("from charm4py import charm\ndef share(x): charm.thisProxy.updateGlobals(x)", 3),
        ("import charm4py\nclass Helper(charm4py.Chare): pass", 3),
        ("import signal\nsignal.signal(signal.SIGUSR1, print)", 3),
    ],
)
def test_every_pe_runs_the_script_if_an_installed_package_needs_that(local, source, pes):
    local.driver.set(2)
    local.write("library.py", NOTE_IMPORT)
    top = install(local, "package", source) + "import library"
    assert run(local, "show(pool.map(abs, [-1]))", top) == [[1]]
    assert len(pids(local, "import.pe.*")) == pes


@pytest.mark.parametrize(
    "call",
    [
        "from charm_gpusched import pool; return pool.map(f, [1], isolate=False)",
        "from charm4py import charm; return charm.pool.map(f, [1])",
    ],
)
def test_a_light_pe_runs_the_top_level_when_a_task_turns_up_in_it(local, call):
    local.driver.set(1)
    top = install(local, "package", f"def call(f): {call}") + (
        "import tempfile, threading\n"
        "LOCK, FOLDER = threading.Lock(), tempfile.TemporaryDirectory()\n"
        "def f(_):\n"
        "    with LOCK: return os.path.isdir(FOLDER.name), 'NETMAGIC' in os.environ\n"
    )
    assert run(local, "show(package.call(f))", top) == [[[True, True]]]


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
    wait_until(lambda: len(pids(two_hosts, "import.0.*")) == 4)
    (two_hosts.directory / "release").touch()
    ((first, second),) = shown(program.wait(60, check=True))
    assert sorted(first + second) == [[pid, True] for pid in sorted(pids(two_hosts, "import.0.*"))]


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
