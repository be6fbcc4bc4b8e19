"""Finds out who is using a GPU, and how much memory runners hold.

psutil's `parents` and `children` are avoided: under `hidepid=1` they raise as soon as they meet
another user's process.
"""

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

import psutil

from ..base.model.cluster import Gpu
from ..base.model.readings import ForeignProcess, GpuReading
from . import nvml
from .gpu_locks import is_locked

_FIRST_PID_NAMESPACE = "pid:[4026531836]"  # The kernel's fixed number for it.


def read_gpu(gpu: Gpu, pe_pids: Collection[int]) -> GpuReading:
    """Read a GPU's state. A process is the run's own if it is one of its PEs, or below one."""
    if fault := nvml.fault(gpu.uuid):
        return GpuReading(fault=fault)
    utilization = nvml.utilization(gpu.uuid)
    # Read the free memory before and after listing processes. Otherwise what a runner allocates
    # or frees in between would look like another user's.
    free_before = nvml.free_memory(gpu.uuid)
    listed = nvml.processes(gpu.uuid)
    free_after = nvml.free_memory(gpu.uuid)
    own: list[int | None] = []
    by_runner: Counter[int] = Counter()
    foreign = []
    for pid, memory in (listed or {}).items():
        if (reaper := _branch_of(pid, pe_pids)) is not None:
            own.append(memory)
            by_runner[reaper] += memory or 0
        else:
            foreign.append(_describe_foreign(pid, memory))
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
        by_runner=by_runner,
    )


def _branch_of(pid: int, ancestors: Collection[int]) -> int | None:
    """Return the ancestors' child that leads to `pid`, or 0 for an ancestor, or else None."""
    child = 0
    with contextlib.suppress(psutil.Error):
        while pid and pid not in ancestors:
            child, pid = pid, psutil.Process(pid).ppid()
    return child if pid in ancestors else None


def _describe_foreign(pid: int, memory: int | None) -> ForeignProcess:
    try:
        process = psutil.Process(pid)
        return ForeignProcess(pid, process.username(), memory, process.uids().real == os.getuid())
    except psutil.Error:
        return ForeignProcess(pid, None, memory)


def _graphics_memory(gpu: Gpu, free: int | None, computing: Mapping[int, int | None]) -> int:
    """Estimate a desktop's bytes: all that is in use, less what computing processes hold."""
    if free is None or None in computing.values():
        return 0
    rest = gpu.memory - free - sum(filter(None, computing.values()))
    return rest if rest > 0 and nvml.draws_graphics(gpu.uuid) else 0


def largest_child(parents: Collection[int]) -> int:
    """Return the resident bytes below the largest reaper of these workers: one runner's tree."""
    children: defaultdict[int, list[psutil.Process]] = defaultdict(list)
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            children[process.ppid()].append(process)

    def bytes_below(pid: int) -> int:
        total = 0
        for child in children.pop(pid, []):
            with contextlib.suppress(psutil.Error):
                total += bytes_below(child.pid) + child.memory_info().rss
        return total

    reapers = [reaper for worker in parents for reaper in children[worker]]
    return max((bytes_below(reaper.pid) for reaper in reapers), default=0)


def _in_container() -> bool:
    try:
        return os.readlink("/proc/self/ns/pid") != _FIRST_PID_NAMESPACE
    except OSError:
        return True
