"""Finds the CPUs that this process may run on, and their sockets and cores."""

import contextlib
import ctypes
import os
import re
from collections.abc import Iterable
from pathlib import Path

import psutil

from ..base.model.cluster import CpuPlace
from ..base.processes.environment import OPENMP_BINDING
from ..base.processes.mappings import mapped_ranges

_OPENMP_LIBRARY = re.compile(r"/lib[gi]?omp[^/]*\.so[.\d]*$")


def allowed_cores() -> frozenset[int]:
    """Return the CPUs that this process had when it started.

    Under OMP_PROC_BIND, importing a library that uses OpenMP ties the process to one CPU. The
    OpenMP runtime still knows the others, as its "places".
    """
    cpus = os.sched_getaffinity(0)
    if not any(name in os.environ for name in OPENMP_BINDING):
        return frozenset(cpus)
    loaded_files = {each.name for each in mapped_ranges()}
    for path in filter(_OPENMP_LIBRARY.search, loaded_files):
        with contextlib.suppress(OSError, AttributeError):
            openmp = ctypes.CDLL(path, mode=os.RTLD_NOLOAD)
            for place in range(openmp.omp_get_num_places()):
                members = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
                openmp.omp_get_place_proc_ids(place, members)
                cpus.update(members)
    return frozenset(cpus)


def undo_openmp_binding() -> None:
    """Give this process, and so the runners that it starts, all of its CPUs back."""
    if not any(name in os.environ for name in OPENMP_BINDING):
        return
    cpus = allowed_cores()
    for thread in psutil.Process().threads():
        with contextlib.suppress(OSError):  # It may have ended.
            os.sched_setaffinity(thread.id, cpus)


def cpu_places(
    cpus: Iterable[int], root: Path = Path("/sys/devices/system/cpu")
) -> dict[int, CpuPlace]:
    """Return the socket and core of each of these CPUs for which the kernel tells them."""
    places = {}
    for cpu in cpus:
        folder = root / f"cpu{cpu}" / "topology"
        with contextlib.suppress(OSError, ValueError):
            socket = int((folder / "physical_package_id").read_text())
            siblings = (folder / "thread_siblings_list").read_text()
            places[cpu] = CpuPlace(socket, int(re.split("[,-]", siblings)[0]))
    return places
