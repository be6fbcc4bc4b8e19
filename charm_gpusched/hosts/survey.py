"""Everything that binding needs to know about this process's host."""

import contextlib
import os
import socket

import psutil

from ..base.model.cluster import Survey
from . import cores, limits, nvml
from .binding.visible_devices import GRANTED
from .cuda import cuda_is_initialised
from .slurm_environment import own_environment


def survey(pe: int = 0, with_links: bool = False) -> Survey:
    gpus, driver_fault = nvml.list_gpus(with_links)
    cgroups = limits.Cgroups()
    environment = own_environment()
    cores.undo_openmp_binding()
    cpus = frozenset(os.sched_getaffinity(0))
    return Survey(
        pe,
        socket.gethostname(),
        gpus,
        driver_fault,
        {k: v for k, v in environment.items() if k.startswith(("CUDA_", "SLURM", GRANTED))},
        cpus,
        limits.cpu_limit(cgroups, environment),
        limits.memory_limit(cgroups, environment),
        cuda_is_initialised(),
        _slurm_job_left_behind(),
        cores.cpu_places(cpus),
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
