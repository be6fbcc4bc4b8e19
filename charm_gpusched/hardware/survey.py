"""Everything that binding needs to know about this process's host."""

import contextlib
import os
import socket

import psutil

from ..core.cluster import Survey
from . import limits, nvml
from .cuda import cuda_is_initialised


def survey(pe: int = 0) -> Survey:
    gpus, driver_fault = nvml.list_gpus()
    cgroups = limits.Cgroups()
    return Survey(
        pe,
        socket.gethostname(),
        gpus,
        driver_fault,
        {name: value for name, value in os.environ.items() if name.startswith(("CUDA_", "SLURM"))},
        frozenset(os.sched_getaffinity(0)),
        limits.cpu_limit(cgroups, os.environ),
        limits.memory_limit(cgroups, os.environ),
        cuda_is_initialised(),
        _slurm_job_left_behind(),
    )


def find_charmrun() -> psutil.Process | None:
    """This PE's charmrun, if it runs on this host."""
    netstart = os.environ.get("NETSTART", "").split()
    if len(netstart) != 5:
        return None
    for pid in psutil.pids():
        if str(pid & 0x7FFF) == netstart[3]:  # charmrun passes on only these bits of its pid.
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                ours = process.name() == "charmrun" and process.uids().real == os.getuid()
                if ours and os.path.samefile(f"/proc/{pid}/ns/net", "/proc/self/ns/net"):
                    return process
    return None


def _slurm_job_left_behind() -> str | None:
    if "SLURM_JOB_ID" not in os.environ and (charmrun := find_charmrun()):
        with contextlib.suppress(psutil.Error):
            return charmrun.environ().get("SLURM_JOB_ID")
    return None
