"""Everything that binding needs to know about this process's host."""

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


def _slurm_job_left_behind() -> str | None:
    """The SLURM job of this PE's charmrun, if that is on this host and the PE has lost it."""
    netstart = os.environ.get("NETSTART", "").split()
    if "SLURM_JOB_ID" in os.environ or len(netstart) != 5:
        return None
    for pid in psutil.pids():
        if str(pid & 0x7FFF) == netstart[3]:  # charmrun passes on only these bits of its pid.
            try:
                process = psutil.Process(pid)
                if process.name() == "charmrun" and process.uids().real == os.getuid():
                    return process.environ().get("SLURM_JOB_ID")
            except psutil.Error:
                continue
    return None
