"""Tells the SLURM variables that describe this process from those that it only inherited.

sbatch and salloc pass on the environment that they were called in. If that was another job's,
SLURM overwrites some of its variables and leaves the rest.
"""

import contextlib
import os
import re
from collections.abc import Mapping

import psutil

from .binding.visible_devices import in_slurm_job, in_srun_step

_STEP_VARIABLES = re.compile(r"SLURM_(STEP_\w+|STEPID|PTY_\w+|SRUN_COMM_\w+|CPU_BIND\w*)")
_NODE_VARIABLES = re.compile(r"SLURMD_NODENAME|SLURM_(JOB_GPUS|GPUS_ON_NODE|CPUS_ON_NODE)")


def own_environment() -> dict[str, str]:
    """Return this process's environment, without what an outer job has left in it."""
    return without_outer_job(os.environ, in_slurm_job(os.environ) and _started_by_salloc())


def without_outer_job(environment: Mapping[str, str], started_by_salloc: bool) -> dict[str, str]:
    # srun gives SLURM_UMASK to its tasks, and slurmstepd takes it from a batch script.
    is_batch = environment.get("ENVIRONMENT") == "BATCH" and "SLURM_UMASK" not in environment
    stale = []
    if started_by_salloc:  # Then this is outside the job, wherever salloc itself runs.
        stale = [_STEP_VARIABLES, _NODE_VARIABLES]
    elif is_batch or ("SLURM_STEP_ID" in environment and not in_srun_step(environment)):
        stale = [_STEP_VARIABLES]
    return {
        name: value
        for name, value in environment.items()
        if not any(pattern.fullmatch(name) for pattern in stale)
    }


def _started_by_salloc() -> bool:
    with contextlib.suppress(psutil.Error, OSError):
        process: psutil.Process | None = psutil.Process()
        while process and (name := process.name()) != "slurmstepd":
            if name == "salloc":
                return True
            process = process.parent()
    return False
