"""Who is on a GPU, on systems that hide processes or are old."""

import errno
import fcntl
import json
import os
import subprocess
import sys
import uuid

import pytest

from charm_gpusched.hosts import gpu_locks
from support.conditions import require

# Runs as another user than its parent, under a /proc that hides other users' processes.
UNDER_HIDEPID = """
import ctypes, json, os, subprocess
from charm_gpusched.base.model.cluster import Gpu
from charm_gpusched.hosts import nvml, usage

os.setgroups([]), os.setgid(65534), os.setuid(65534)
ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, which setuid has cleared.
reaper = subprocess.Popen(["sh", "-c", "sleep 60 & echo $!; wait"], stdout=subprocess.PIPE)
runner, other_program = int(reaper.stdout.readline()), subprocess.Popen(["sleep", "60"]).pid
usage.is_locked = nvml.fault = nvml.utilization = nvml.free_memory = lambda _: None
nvml.graphics_processes = lambda _: None
nvml.processes = lambda _: {runner: 100, other_program: 20, 1: 3}
reading = usage.read_gpu(Gpu(0, "GPU-0"), {reaper.pid})
foreign = [(process.memory, process.same_user) for process in reading.foreign]
print(json.dumps([reading.own, foreign, usage.largest_child({os.getpid()}) > 0]))
"""


def test_under_hidepid_runners_are_known_as_the_runs_own_and_are_measured():
    unshare = "unshare", "--pid", "--fork", "--kill-child", "--mount"
    may_mount = subprocess.run([*unshare, "--mount-proc", "true"], capture_output=True)
    require(os.geteuid() == 0 and not may_mount.returncode, "only root can mount a /proc")
    script = 'mount -t proc -o hidepid=1 proc /proc && "$0" -c "$1"; exit $?'
    command = *unshare, "sh", "-c", script, sys.executable, UNDER_HIDEPID
    output = subprocess.check_output(command, timeout=60)
    assert json.loads(output) == [100, [[20, True], [3, False]], True]


@pytest.fixture
def gpu():
    name = f"GPU-{uuid.uuid4()}"
    yield name
    os.remove(f"/tmp/charm-gpusched-{os.getuid()}/{name}")


def test_locks_work_in_a_python_that_was_built_for_glibc_2_17(gpu, monkeypatch):
    for name in "F_OFD_SETLK", "F_OFD_GETLK":
        monkeypatch.delattr(fcntl, name, raising=False)
    assert not gpu_locks.is_locked(gpu)
    with open(gpu_locks.lock(gpu, alone=True)):
        assert gpu_locks.is_locked(gpu)
        with pytest.raises(gpu_locks.GpuTakenError):
            gpu_locks.lock(gpu, alone=True)


def test_a_kernel_without_such_locks_does_not_make_a_gpu_look_taken(gpu, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(fcntl, "fcntl", refuse)
    assert gpu_locks.lock(gpu, alone=True) is None and not gpu_locks.is_locked(gpu)
