"""Collects all that binding needs to know about this process's host."""

import contextlib
import os
import socket

import psutil

from ..base.model.cluster import Survey
from ..base.program.launch_info import launch_info
from . import cores, limits, nvml
from .cuda import cuda_is_initialised
from .slurm_environment import own_environment


def survey(pe: int = 0, with_links: bool = False) -> Survey:
    """Describe the host as this process sees it. Also undoes OpenMP's binding to one CPU."""
    gpus, driver_fault = nvml.list_gpus(with_links)
    cgroups = limits.Cgroups()
    environment = own_environment()
    cores.undo_openmp_binding()
    cpus = frozenset(os.sched_getaffinity(0))
    return Survey(
        pe=pe,
        host=socket.gethostname(),
        gpus=gpus,
        driver_fault=driver_fault,
        environment={k: v for k, v in environment.items() if k.startswith(("CUDA_", "SLURM"))},
        cores=cpus,
        cpus=limits.cpu_limit(cgroups, environment),
        memory=limits.memory_limit(cgroups, environment),
        cuda_initialised=cuda_is_initialised(),
        slurm_job_left_behind=_slurm_job_left_behind(),
        cpu_places=cores.cpu_places(cpus),
        granted_gpus=launch_info().granted_gpus,
    )


def find_charmrun() -> psutil.Process | None:
    """Return this PE's charmrun, or None unless exactly one process of this host can be it."""
    netstart = os.environ.get("NETSTART", "").split()
    if len(netstart) != 5:
        return None
    _pe, _address, _port, pid_bits, _ = netstart
    found = []
    for pid in psutil.pids():
        if str(pid & 0x7FFF) == pid_bits:  # charmrun passes on only these bits of its pid.
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                is_ours = process.name() == "charmrun" and process.uids().real == os.getuid()
                # psutil lists only the sockets of this network namespace, so of this host.
                if is_ours and any(tcp.pid == pid for tcp in psutil.net_connections("tcp4")):
                    found.append(process)
    return found[0] if len(found) == 1 else None


def _slurm_job_left_behind() -> str | None:
    """Return the id of the SLURM job that charmrun is in, if ssh has started this PE outside it."""
    if "SLURM_JOB_ID" not in os.environ and (charmrun := find_charmrun()):
        with contextlib.suppress(psutil.Error):
            return charmrun.environ().get("SLURM_JOB_ID")
    return None
