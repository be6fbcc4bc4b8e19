"""Finds the CPUs and memory that this process really has, under cgroups v1 and v2 and SLURM."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from ..base.model.readings import MemoryReading

_ZFS_STATISTICS = Path("/proc/spl/kstat/zfs/arcstats")


class Cgroups:
    """Reads the limits of this process's cgroups and their ancestors, where SLURM puts them."""

    def __init__(self, proc: Path = Path("/proc/self")) -> None:
        self._memory = self._limited = list(_folders(proc, "memory"))
        self._cpu = list(_folders(proc, "cpu"))

    def cpus(self) -> float | None:
        """Return the smallest CPU quota, or None if there is none."""
        quotas = []
        for folder in self._cpu:
            words = _text(folder / "cpu.max").split() or [
                _text(folder / "cpu.cfs_quota_us"),
                _text(folder / "cpu.cfs_period_us"),
            ]
            if all(word.isdigit() for word in words):
                quotas.append(int(words[0]) / int(words[1]))
        return min(quotas, default=None)

    def memory(self, seek_new_limits: bool = True) -> list[MemoryReading]:
        """Read the machine's memory, and that of every cgroup that allows less.

        Without `seek_new_limits`, only the cgroups that had a limit last time are read.
        """
        machine = psutil.virtual_memory()
        readings = {}
        for folder in self._memory if seek_new_limits else self._limited:
            limit = _text(folder / "memory.max") or _text(folder / "memory.limit_in_bytes")
            if limit.isdigit() and int(limit) < machine.total:
                readings[folder] = MemoryReading(int(limit) - _memory_in_use(folder), int(limit))
        self._limited = list(readings)
        available = min(machine.available + _zfs_cache(), machine.total)
        return [MemoryReading(available, machine.total), *readings.values()]


def cpu_limit(cgroups: Cgroups, environment: Mapping[str, str]) -> float:
    limits = cgroups.cpus(), _number(environment, "SLURM_CPUS_ON_NODE"), os.cpu_count() or 1
    return min(limit for limit in limits if limit)


def memory_limit(cgroups: Cgroups, environment: Mapping[str, str]) -> int:
    # SLURM counts in MiB, and 0 means the whole node. It sets one of the three. Another may be
    # left from the job that submitted this one, and must not refuse tasks that would fit.
    mebibytes = max(
        _number(environment, "SLURM_MEM_PER_NODE"),
        _number(environment, "SLURM_MEM_PER_CPU") * _number(environment, "SLURM_CPUS_ON_NODE"),
        _number(environment, "SLURM_MEM_PER_GPU") * _number(environment, "SLURM_GPUS_ON_NODE"),
    )
    limits = [reading.limit for reading in cgroups.memory()] + [mebibytes << 20]
    return min(limit for limit in limits if limit)


def _zfs_cache() -> int:
    """Return the bytes that ZFS's cache gives back on demand, which MemAvailable leaves out."""
    stat = dict(re.findall(r"^(size|c_min) +\d+ +(\d+)$", _text(_ZFS_STATISTICS), re.MULTILINE))
    return max(0, int(stat.get("size", 0)) - int(stat.get("c_min", 0)))


def _memory_in_use(folder: Path) -> int:
    """Return a cgroup's bytes, less the caches that the kernel takes back before it kills."""
    used = _text(folder / "memory.current") or _text(folder / "memory.usage_in_bytes") or "0"
    stat = dict(re.findall(r"(\w+) (\d+)", _text(folder / "memory.stat")))
    kinds = "inactive_file", "active_file", "slab_reclaimable"
    return int(used) - sum(int(stat.get(f"total_{kind}", stat.get(kind, 0))) for kind in kinds)


def _folders(proc: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its ancestors, in either version."""
    paths = {}
    for line in _text(proc / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _text(proc / "mountinfo").splitlines():
        mount, _, described = line.partition(" - ")
        kind, options = described.split()[0], described.split()[-1]
        if kind in paths and (kind == "cgroup2" or controller in options.split(",")):
            root, mount_point = map(Path, mount.split()[3:5])
            own = paths[kind]
            inside = own.relative_to(root) if own.is_relative_to(root) else Path()
            yield from (mount_point / level for level in (inside, *inside.parents))


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def _number(environment: Mapping[str, str], name: str) -> int:
    value = environment.get(name, "")
    return int(value) if value.isdigit() else 0
