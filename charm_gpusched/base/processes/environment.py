"""Works out the environment variables and interpreter options with which a runner starts."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # Every process imports this file, and many start no runner.
    from ..model.attempts import RunnerSpec

# With these, Lightning, JAX or mpi4py would take a lone task for one rank of many.
_LAUNCHER = re.compile(
    r"SLURM_(PROCID|LOCALID|NODEID|GTIDS|NTASKS.*|NPROCS|TASKS_PER_NODE|TASK_PID|STEPID|STEP_.*"
    r"|SRUN_COMM_.*|LAUNCH_NODE_IPADDR|CPU_BIND.*|DISTRIBUTION|MPI_TYPE|PMI.*|OVERCOMMIT|HOSTFILE)"
    r"|(PMI|PMIX|HYDRA|HYDI|MPIRUN|MV2_COMM_WORLD|OMPI_COMM_WORLD|OMPI_MCA_(orte|ess|pmix))_.*"
    r"|MPI_LOCAL.*|MPIR_CVAR_CH3_INTERFACE_HOSTNAME|NETSTART|NETMAGIC|Cmi.*|_CHARM_GPUSCHED_.*"
    r"|(LOCAL_|GROUP_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE"
)
_GPU_LISTS = re.compile(
    r"\w+_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|SLURM\w*_GPUS\w*"
)
OPENMP_BINDING = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"
"""The variables with which OpenMP ties a process's main thread to one CPU. Runners get none."""
_THREADS = ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "NUMBA", "RAYON")
_JAX_FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
JAX_PLATFORMS = ("JAX_PLATFORMS", "JAX_PLATFORM_NAME")
_CONTEXT_ALLOWANCE = 0.9
"""The part of a task's share that JAX may take, as the CUDA context needs memory too."""
_OPTIONS_BY_FLAG = {
    "optimize": "-O",
    "dont_write_bytecode": "-B",
    "no_user_site": "-s",
    "no_site": "-S",
    "ignore_environment": "-E",
    "isolated": "-I",
    "safe_path": "-P",
    "bytes_warning": "-b",
    "verbose": "-v",
}


def interpreter_flags() -> list[str]:
    """Return the options that make another Python behave like this one."""
    options = []
    for flag, option in _OPTIONS_BY_FLAG.items():
        options += [option] * getattr(sys.flags, flag, 0)
    options += [f"-W{action}" for action in sys.warnoptions]
    # Despite its underscore, this is the documented record of the -X options.
    for name, value in sys._xoptions.items():
        options.append(f"-X{name}" if value is True else f"-X{name}={value}")
    return options


def directory() -> str | None:
    """Return this process's working directory, or None if that has been deleted."""
    try:
        return os.getcwd()
    except OSError:
        return None


def binding(cuda_names: tuple[str, ...]) -> dict[str, str]:
    """Return the variables that confine CUDA to these GPUs."""
    return {"CUDA_VISIBLE_DEVICES": ",".join(cuda_names), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def may_travel(name: str) -> bool:
    """Return True if a task is to see this variable as its caller has set it."""
    return not (_LAUNCHER.fullmatch(name) or _GPU_LISTS.fullmatch(name) or name in OPENMP_BINDING)


def keeps_jax_off_gpus(name: str, value: str) -> bool:
    """Return True for a variable by which a caller leaves the GPUs to its tasks."""
    return name in JAX_PLATFORMS and value.lower().startswith("cpu")


def fixed_for(spec: RunnerSpec) -> set[str]:
    """Return the further variables that the pool sets for this runner and no caller may change."""
    fixed = {"MASTER_ADDR", "MASTER_PORT", "JAX_COORDINATOR_ADDRESS"} if spec.rank else set()
    if spec.cuda_names:
        fixed.update(JAX_PLATFORMS)
    if spec.cuda_names and spec.gpu_fraction < 1:
        fixed |= {*_JAX_FRACTIONS, "CUPY_GPU_MEMORY_LIMIT"}
    return fixed


def for_runner(inherited: Mapping[str, str], spec: RunnerSpec) -> dict[str, str]:
    """Return the environment of a runner whose worker has the environment `inherited`."""
    environment = {
        name: "" if spec.cuda_names and keeps_jax_off_gpus(name, value) else value
        for name, value in inherited.items()
        if not _LAUNCHER.fullmatch(name) and name not in OPENMP_BINDING
    }
    environment |= binding(spec.cuda_names) | {"PYTHONUNBUFFERED": "1"}
    # Otherwise each runner would hash strings differently, and so order the same set differently.
    environment.setdefault("PYTHONHASHSEED", "0")
    # The others fall back on OMP_NUM_THREADS or override it, so they follow the user's value.
    threads = inherited.get("OMP_NUM_THREADS", "").partition(",")[0] or str(spec.threads)
    for library in _THREADS:
        environment.setdefault(f"{library}_NUM_THREADS", threads)
    if spec.cuda_names and spec.gpu_fraction < 1:
        # JAX raises if both of its variables are set.
        jax = next((name for name in _JAX_FRACTIONS if name in inherited), _JAX_FRACTIONS[1])
        environment[jax] = f"{spec.gpu_fraction * _CONTEXT_ALLOWANCE:.4f}"
        environment["CUPY_GPU_MEMORY_LIMIT"] = f"{spec.gpu_fraction * 100:g}%"
        environment.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        environment.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if spec.rank and spec.rank.mpi and spec.rank.spans_hosts:
        # UCX takes containers on one kernel for one host, and hangs on memory they do not share.
        environment.setdefault("UCX_TLS", "^sm")
    return environment
