"""What `doctor` finds about the network, the folders, the frameworks and MPI."""

import re
import socket
from dataclasses import fields
from importlib.util import find_spec

import pytest

from charm_gpusched.base.settings.fields import Settings
from support.conditions import require
from support.driver import FakeGpu
from support.environments import borrowing_venv, with_open_mpi

HOST = socket.gethostname()
FRAMEWORKS = "torch", "jax", "cupy"

# No framework's CUDA build runs on the fake driver, so these few lines stand in for CuPy.
CUPY = """
    import os, types
    import numpy
    from support import fake_cuda

    __version__ = "13.0"

    def ones(size):
        if fault := os.environ.get("FAULT"):
            exec(fault)
        fake_cuda.allocate(8 * size)
        return types.SimpleNamespace(sum=numpy.ones(size).sum, device=types.SimpleNamespace(id=0))
"""


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A Python without frameworks and MPI, on which `doctor` is quick."""
    return borrowing_venv(tmp_path_factory.mktemp("bare"), without=(*FRAMEWORKS, "mpi4py"))


def doctor(machines, python, *args, code=0, env=None, before=()):
    command = *before, python, "-m", "charm_gpusched", "doctor", *args
    program = machines.spawn(*command, env=env).wait(180)
    assert program.returncode == code, program.output
    return program.output


def test_two_hosts_pass_a_large_value_and_join_an_open_mpi_group(two_hosts, tmp_path):
    two_hosts.driver.set(1)
    python = with_open_mpi(tmp_path / "venv", without=FRAMEWORKS)
    report = doctor(two_hosts, python, "--nodelist", "nodes")
    for host in "hosta", "hostb":
        assert f"ok    Network to {host}: 4MiB went there from PE 0, and back" in report
        assert f"ok    Ports on {host}: its PEs take datagrams only from the job's own" in report
    assert "ok    MPI: Open MPI 5." in report
    assert "ok    MPI group: 2 ranks on 2 hosts joined" in report


def test_dropped_fragments_are_named_with_the_setting_that_cures_them(two_hosts, bare):
    two_hosts.driver.set(1)
    two_hosts.network.drop_fragments()
    env = {"CHARM_GPUSCHED_HOST_TIMEOUT": 15, "CHARM_GPUSCHED_DATAGRAM_SIZE": 9000}
    report = doctor(two_hosts, bare, "--nodelist", "nodes", code=1, env=env)
    assert "ok    Network to hosta" in report and "1 check failed" in report
    assert re.search(r"FAIL  Network to hostb: .*no answer.*\n.*fragments.*datagram_size", report)
    two_hosts.wait_until_no_process_is_left()

    env = {"CHARM_GPUSCHED_DATAGRAM_SIZE": 1200, "CHARM_GPUSCHED_TRUSTED_NETWORK": "yes"}
    cured = doctor(two_hosts, bare, "--nodelist", "nodes", env=env)
    assert "ok    Network to hostb" in cured
    assert "note  Ports on hostb: whoever can reach them can run code as you" in cured


def test_cpu_only_builds_are_called_so_and_mpich_joins(local):
    require(find_spec("torch") and find_spec("jax"), "this test needs torch and jax")
    local.driver.set(1)
    report = local.cli("doctor", timeout=180).output
    assert re.search(r"note  PyTorch: \S+ is a CPU-only build", report), report
    assert re.search(r"note  JAX: \S+ is a CPU-only build", report)
    assert "ok    MPI group: 2 ranks on 1 host joined" in report


def test_each_worker_with_room_allocates_through_a_framework(local, bare):
    local.driver.set([FakeGpu(), FakeGpu(), FakeGpu(used=15 * 2**30)])
    uuids = [gpu.uuid for gpu in local.driver.gpus()]
    local.write("site/cupy.py", CUPY)
    env = {"PYTHONPATH": f"{local.directory}/site:{local.environment['PYTHONPATH']}"}

    env["FAULT"] = "__import__('ctypes').CDLL(None).setenv(b'CUDA_VISIBLE_DEVICES', b'0', 1)"
    report = doctor(local, bare, code=1, env=env)
    assert f"ok    CuPy on GPU {HOST}:0: it computes on {uuids[0]}" in report
    wrong = f"it should compute on {uuids[1]}, but does on {uuids[0][4:]}"
    assert f"FAIL  CuPy on GPU {HOST}:1: {wrong}" in report
    assert f"note  CuPy on GPU {HOST}:2: not tried" in report

    env["FAULT"] = "raise RuntimeError('no kernel image\\x1b[2J at https://me:hunter2@host/x')"
    report = doctor(local, bare, code=1, env=env)
    assert f"FAIL  CuPy on GPU {HOST}:0: RuntimeError: no kernel image" in report
    assert "\x1b" not in report and "hunter2" not in report


def test_a_library_that_cannot_join_is_reported_and_fails_nothing(local, tmp_path):
    local.driver.set(1)
    python = with_open_mpi(tmp_path / "venv", without=FRAMEWORKS)
    report = doctor(local, python, env={"OMPI_MCA_pml": "missing"})
    assert "note  MPI group: it could not be joined" in report


def test_the_report_has_versions_settings_and_limits_and_leaves_nothing(local, bare):
    local.driver.set(1)
    env = {"CHARM_GPUSCHED_COMMAND_PREFIX": "env HF_TOKEN=hunter2"}
    report = doctor(local, bare, "--checkpoint", "a/b", env=env, before=("prlimit", "-n1024:1024"))
    assert re.search(r"Versions: Linux-.*charm_gpusched \d.*numpy \d", report)
    assert all(f"  {setting.name} = " in report for setting in fields(Settings))
    assert "note  MPI: mpi4py is not installed" in report and "MPI group" not in report
    assert f"note  Open files on {HOST}: the limit is 1,024" in report
    assert f"ok    Checkpoint folder: {local.directory}/a/b" in report
    assert f"ok    State folder: {local.state_dir}" in report
    assert "command_prefix = env HF_TOKEN=***" in report
    assert "hunter2" not in report and not list(local.directory.iterdir())


def test_folders_that_a_run_would_refuse_fail(local, bare):
    local.driver.set(1)
    shared = local.directory / "shared"
    shared.mkdir()
    shared.chmod(0o2770)
    env = {"CHARM_GPUSCHED_STATE_DIR": local.write("file", "") / "state"}
    report = doctor(local, bare, "--checkpoint", shared, code=1, env=env)
    assert re.search(r"FAIL  Checkpoint folder: .*other users can write.*trusted_folders", report)
    assert re.search(r"FAIL  State folder: .*Not a directory.*\n.*state_dir", report)

    env = {"CHARM_GPUSCHED_TRUSTED_FOLDERS": shared}
    assert f"ok    Checkpoint folder: {shared}" in doctor(
        local, bare, "--checkpoint", shared, env=env
    )
