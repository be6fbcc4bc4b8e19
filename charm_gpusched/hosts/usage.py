"""Who is using a GPU, and how much memory runners hold."""

import os
from collections.abc import Collection, Mapping

import psutil

from ..base.model.cluster import Gpu
from ..base.model.readings import ForeignProcess, GpuReading
from . import nvml
from .gpu_locks import is_locked

_FIRST_PID_NAMESPACE = "pid:[4026531836]"  # The kernel's fixed number for it.


def read_gpu(gpu: Gpu, pe_pids: Collection[int]) -> GpuReading:
    """The state of a GPU. A process is the run's own if it is or descends from one of its PEs."""
    if fault := nvml.fault(gpu.uuid):
        return GpuReading(fault=fault)
    utilization = nvml.utilization(gpu.uuid)
    # On both sides of the list, or what a runner allocates or frees in between looks foreign.
    free_before = nvml.free_memory(gpu.uuid)
    listed = nvml.processes(gpu.uuid)
    free_after = nvml.free_memory(gpu.uuid)
    own: list[int | None] = []
    foreign = []
    for pid, memory in (listed or {}).items():
        try:
            process = psutil.Process(pid)
            if any(relative.pid in pe_pids for relative in (process, *process.parents())):
                own.append(memory)
            else:
                same_user = process.uids().real == os.getuid()
                foreign.append(ForeignProcess(pid, process.username(), memory, same_user))
        except psutil.Error:
            foreign.append(ForeignProcess(pid, None, memory))
    if own:
        attributed = None not in own
    else:
        # In a container NVML lists the host's pids, or none at all: these could be our runners.
        attributed = listed is not None and not _in_container() and all(p.user for p in foreign)
    free = None if free_before is None else max(free_before, free_after or 0)
    return GpuReading(
        free,
        sum(memory or 0 for memory in own),
        tuple(foreign),
        attributed,
        is_locked(gpu.uuid),
        utilization,
        graphics=_graphics_memory(gpu, free, listed or {}),
    )


def _graphics_memory(gpu: Gpu, free: int | None, computing: Mapping[int, int | None]) -> int:
    """What is in use on a card that draws, less what the processes that compute hold."""
    if free is None or None in computing.values():
        return 0
    rest = gpu.memory - free - sum(filter(None, computing.values()))
    return rest if rest > 0 and nvml.draws_graphics(gpu.uuid) else 0


def largest_child(parents: Collection[int]) -> int:
    """The resident bytes of the largest child of these processes, with its descendants."""
    sizes = [0]
    for pid in parents:
        try:
            for child in psutil.Process(pid).children():
                sizes.append(sum(p.memory_info().rss for p in child.children(recursive=True)))
        except psutil.Error:
            continue
    return max(sizes)


def _in_container() -> bool:
    try:
        return os.readlink("/proc/self/ns/pid") != _FIRST_PID_NAMESPACE
    except OSError:
        return True
