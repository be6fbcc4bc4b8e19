"""The program that `doctor` runs. Its argument is a plan as JSON, and it prints each `Finding`."""

import contextlib
import functools
import importlib.util
import json
import math
import os
import resource
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pynvml
from charm4py import Chare, charm

from ...api.default import pool
from ...base.errors import TaskCrashedError
from ...base.model.finding import Finding
from ...base.text import counted
from ...scheduler.resources import PlacementGroup, Resources
from ..internals import port_guard
from . import probes

_TASK_SECONDS = 120
"""Time for a runner to start and import a framework, perhaps from a slow shared file system."""
_LEAST_DESCRIPTORS = 4096
_NO_GPU = functools.partial(Resources, gpus=0, cpus=0.01)

_FIX_FRAGMENTS = (
    "The likely cause is a firewall or a virtual network that drops fragments of UDP datagrams. "
    "Set datagram_size to at most the MTU less 28, as in CHARM_GPUSCHED_DATAGRAM_SIZE=1200. "
    "If that does not help, check that UDP passes between the hosts at all."
)
_FIX_JOB = "Look its message up in docs/launching.md. Hosts must reach each other by TCP and UDP."
_FIX_CUDA = "Put the driver's libcuda.so.1 on the library path, and check /dev/nvidia-uvm."
_FIX_BUILD = "Its build must suit the GPU and the driver's CUDA version, which nvidia-smi shows."
_FIX_MPI = "Only groups with mpi=True need this. MPICH (pip install mpich) and Open MPI work."


class HostWitness(Chare):  # type: ignore[misc]
    """Checks a host through plain Charm4py, which works before the pool has sent anything."""

    def echo(self, data: bytes) -> bytes:
        return data

    def check(self, host: str, folder: str) -> list[Finding]:
        found = [
            Finding("ok", f"Ports on {host}", "its PEs take datagrams only from the job's own")
        ]
        if not port_guard.is_up:
            detail = "whoever can reach them can run code as you, as trusted_network is set"
            found[0] = found[0]._replace(verdict="note", detail=detail)
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            version = pynvml.nvmlSystemGetDriverVersion()
            found.append(Finding("ok", f"Driver version on {host}", version))
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        detail = f"the limit is {soft:,}, and may be raised to {hard:,}"
        found.append(Finding("ok", f"Open files on {host}", detail))
        if hard < _LEAST_DESCRIPTORS:
            fix = (
                "That limits how many tasks run at once, and how many large values are shared. "
                f"Have `ulimit -Hn` raised to {_LEAST_DESCRIPTORS} or more."
            )
            found[-1] = found[-1]._replace(verdict="note", fix=fix)
        if not os.path.isdir(folder):
            fix = "Results are still saved, but context().directory needs a shared file system."
            found.append(
                Finding("note", "Checkpoint folder", f"{host} does not have {folder}", fix)
            )
        return found


class _Examination:
    """Runs the checks in steps. A step that hangs ends the job, as a message cannot be recalled."""

    def __init__(self, plan: Mapping[str, Any]) -> None:
        self._plan = plan
        self._gpus: dict[str, str] = plan["gpus"]
        self._hosts: dict[str, int] = plan["hosts"]
        self._deadline = math.inf
        self._finding_if_hung = Finding("ok", "", "")
        self._abort_if_hung()

    def run(self) -> None:
        for host, pe in self._hosts.items():
            self._check_host(host, pe)
        with self._step(Finding("FAIL", "Test job", "", _FIX_JOB)):
            workers = counted(len(pool.map(abs, range(pool.size), timeout=_TASK_SECONDS)), "worker")
            _report(Finding("ok", "Test job", f"{workers} on {counted(len(self._hosts), 'host')}"))
        self._on_each_gpu("", probes.check_cuda, "its worker cannot use CUDA: ", _FIX_CUDA)
        for framework in filter(_is_installed, probes.FRAMEWORKS):
            self._check_framework(framework)
        if self._plan["mpi"] and _is_installed("mpi4py"):
            self._check_mpi()

    def _check_host(self, host: str, pe: int) -> None:
        subject, lost = f"Network to {host}", "a large value did not get there and back: "
        failure = Finding("FAIL", subject, lost, _FIX_FRAGMENTS)
        with self._step(failure, self._plan["transfer_seconds"]):
            witness, data = Chare(HostWitness, onPE=pe), os.urandom(4 << 20)
            if witness.echo(data, ret=True).get() == data:
                _report(Finding("ok", subject, "4MiB went there from PE 0, and back"))
            else:
                _report(
                    Finding("FAIL", subject, "4MiB came back changed", "Do not use this network.")
                )
            for finding in witness.check(host, self._plan["folder"], ret=True).get():
                _report(finding)

    def _check_framework(self, framework: str) -> None:
        name = probes.FRAMEWORKS[framework]
        fix = f"Check that `import {framework}` works on every host, or reinstall it."
        with self._step(Finding("FAIL" if self._gpus else "note", name, "", fix)):
            version, has_cuda = _submit(probes.describe_build, [framework], _NO_GPU()).get()
            if has_cuda:
                _report(Finding("ok", name, f"{version}, built for CUDA"))
                probe = functools.partial(probes.check_allocation, framework)
                self._on_each_gpu(f"{name} on ", probe, "", _FIX_BUILD)
            elif self._gpus:
                fix = "Tasks that use it will leave their GPUs idle."
                _report(Finding("note", name, f"{version} is a CPU-only build", fix))
            else:
                _report(Finding("ok", name, f"{version} is a CPU-only build"))

    def _check_mpi(self) -> None:
        places = [*self._hosts] * (2 if len(self._hosts) == 1 else 1)
        group = PlacementGroup([_NO_GPU(device=host) for host in places], mpi=True)
        with self._step(Finding("note", "MPI group", "it could not be joined: ", _FIX_MPI)):
            ranks = counted(_submit(probes.count_ranks, [], group).get()[0], "rank")
            hosts = counted(len(self._hosts), "host")
            _report(Finding("ok", "MPI group", f"{ranks} on {hosts} joined"))

    def _on_each_gpu(
        self, title: str, probe: Callable[[str, str], Finding], if_failed: str, fix: str
    ) -> None:
        """Run a probe on all GPUs at once, giving it its finding's subject and the GPU's UUID."""
        futures = {}
        for gpu, uuid in self._gpus.items():
            subject = f"{title}GPU {gpu}"
            futures[subject] = _submit(probe, [subject, uuid], Resources(device=gpu))
        for subject, future in futures.items():
            with self._step(Finding("FAIL", subject, if_failed, fix)):
                _report(future.get())

    @contextlib.contextmanager
    def _step(self, failure: Finding, seconds: float = 2 * _TASK_SECONDS) -> Iterator[None]:
        """If the block raises or takes too long, report `failure` with the cause added."""
        self._deadline = time.monotonic() + seconds
        self._finding_if_hung = _with_cause(failure, f"no answer in {seconds:g} s")
        try:
            yield
        except Exception as error:
            lines = [f"{type(error).__name__}: {error}"]
            if isinstance(error, TaskCrashedError) and error.__cause__:
                lines += str(error.__cause__).splitlines()[2:12]  # Its last words, or its stack.
            _report(_with_cause(failure, "\n".join(lines)))

    def _abort_if_hung(self) -> None:
        if time.monotonic() > self._deadline:
            _report(self._finding_if_hung)
            charm.abort("A step hung.")  # charm.exit() would wait for every PE.
        charm.scheduleCallableAfter(self._abort_if_hung, 1)


def _submit(function: Callable[..., object], arguments: list[str], resources: Any) -> Any:
    # The user's settings are for the user's tasks.
    once: dict[str, Any] = {"retries": 0, "timeout": _TASK_SECONDS, "maxtasksperchild": 1}
    return pool.apply_async(function, arguments, resources=resources, **once)


def _with_cause(finding: Finding, cause: str) -> Finding:
    return finding._replace(detail=finding.detail + cause)


def _report(finding: Finding) -> None:
    print("\nfinding", json.dumps(finding), flush=True)


def _is_installed(package: str) -> bool:
    spec = importlib.util.find_spec(package)
    return bool(spec and spec.origin)  # Any folder of that name has a spec, but no origin.


def main(args: list[str]) -> None:
    _Examination(json.loads(args[-1])).run()
    charm.exit()


if __name__ == "__main__":
    charm.start(main)
