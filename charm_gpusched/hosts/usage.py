"""Finds out who is using a GPU, and how much memory runners hold.

psutil's `parents` and `children` are avoided: under `hidepid=1` they raise as soon as they meet
another user's process.
"""

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Collection

import psutil

from ..base.model.cluster import Gpu
from ..base.model.readings import ForeignProcess, GpuReading
from ..base.processes.mappings import mapped_ranges
from . import nvml
from .gpu_locks import is_locked

_FIRST_PID_NAMESPACE = "pid:[4026531836]"  # The kernel's fixed number for it.
_UVM = "/dev/nvidia-uvm"
_DRIVERS_OWN = 64 << 20
"""Bytes that may be listed under no process on any GPU, and are not worth a search."""


def read_gpu(gpu: Gpu, pe_pids: Collection[int], caller_pid: int | None = None) -> GpuReading:
    """Read a GPU's state. A process is the run's own if it is one of its PEs, or below one."""
    if fault := nvml.fault(gpu.uuid):
        return GpuReading(fault=fault)
    utilization = nvml.utilization(gpu.uuid)
    # Read the free memory before and after listing processes. Otherwise what a runner allocates
    # or frees in between would look like another user's.
    free_before = nvml.free_memory(gpu.uuid)
    computing, rendering = nvml.processes(gpu.uuid), nvml.graphics_processes(gpu.uuid)
    free_after = nvml.free_memory(gpu.uuid)
    free = None if free_before is None else max(free_before, free_after or 0)
    listed = (rendering or {}) | (computing or {})
    unlisted = 0
    if free is not None and None not in (computing or {}).values():
        unlisted = max(0, gpu.memory - free - sum(filter(None, listed.values())))
    by_runner: Counter[int] = Counter()
    caller, desktop, foreign, are_sizes_known = 0, [], [], []
    for pid, memory in listed.items():
        is_callers, reaper = _is_callers(pid, caller_pid), _branch_of(pid, pe_pids)
        if is_callers or reaper is not None:
            managed = min(unlisted, _managed_memory(pid)) if unlisted > _DRIVERS_OWN else 0
            unlisted -= managed
            are_sizes_known.append(memory is not None)
            if is_callers or reaper is None:
                caller += (memory or 0) + managed
            else:
                by_runner[reaper] += (memory or 0) + managed
        elif pid in (computing or ()):
            foreign.append(_describe_foreign(pid, memory))
        else:
            desktop.append(memory or 0)
    if are_sizes_known:
        attributed = all(are_sizes_known)
    else:
        # In a container NVML lists the host's pids, or none at all: these could be our runners.
        attributed = computing is not None and not _in_container() and all(p.user for p in foreign)
    # WSL lists no graphical programs, so what is left counts as the desktop's, if there is one.
    has_desktop = desktop or (unlisted and nvml.drives_display(gpu.uuid))
    return GpuReading(
        free,
        by_runner.total(),
        tuple(foreign),
        attributed,
        is_locked(gpu.uuid),
        utilization,
        graphics=sum(desktop) + unlisted if has_desktop else 0,
        by_runner=by_runner,
        caller=caller,
    )


def _is_callers(pid: int, caller_pid: int | None) -> bool:
    """Return True for the caller and its children, but for its pools, which start new sessions."""
    with contextlib.suppress(OSError):
        if caller_pid and os.getsid(pid) == os.getsid(caller_pid):
            return _branch_of(pid, [caller_pid]) is not None
    return False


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


def _managed_memory(pid: int) -> int:
    """Return the most that a process can hold through cudaMallocManaged.

    NVML lists that under no process, but each such block is a mapping of one device file.
    """
    with contextlib.suppress(OSError):
        return sum(each.end - each.start for each in mapped_ranges(pid) if _UVM in each.name)
    return 0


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
