"""What a SLURM job's variables say, and the srun that gives one task all of each node's share."""

import re
from collections.abc import Mapping

from ..core import fence
from ..core.errors import ConfigError

# srun would read these as wishes about its own tasks, and cut each node's share into pieces.
_TASK_LAYOUT = re.compile(
    r"(SLURM|SRUN)_(NTASKS\w*|NPROCS|\w+_PER_TASK|CPUS_PER_GPU|\w+_BIND\w*|HINT|DISTRIBUTION"
    r"|DIST_PLANESIZE|HOSTFILE|EXACT|EXCLUSIVE|LABELIO|UNBUFFEREDIO|PTY_\w+)"
)
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Batch scripts and salloc's shells have step ids from here on.


def nodes_to_reach(environment: Mapping[str, str]) -> int:
    """How many nodes srun must start on. 0 where this host is all there is to use."""
    if not fence.in_slurm_job(environment):
        return 0
    if "SLURM_HET_SIZE" in environment:
        raise ConfigError(
            "A heterogeneous job (hetjob) cannot run one pool. Ask for all nodes in one part, "
            "where they may still differ:\n#SBATCH --nodes=2\n#SBATCH --gpus=3"
        )
    if _inside_srun(environment):
        if (copies := environment.get("SLURM_STEP_NUM_TASKS", "1")) != "1":
            raise ConfigError(
                f"srun started {copies} copies of this command, and each would start a program "
                "of its own. Leave srun out, and use a job script such as:\n"
                f"{request(environment)}\ncharm-gpusched run app.py"
            )
        return 0
    nodes = _node_count(environment)
    return 0 if nodes == 1 and on_allocated_node(environment) else nodes


def on_allocated_node(environment: Mapping[str, str]) -> bool:
    """salloc's shell may be on a login node instead."""
    return "SLURMD_NODENAME" in environment


def srun(nodes: int) -> list[str]:
    return [
        *("srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"),
        *("--whole", "--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL"),
        *("--input=all", "--kill-on-bad-exit=1", "--wait=0"),
    ]


def without_task_layout(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not _TASK_LAYOUT.fullmatch(name)}


def request(environment: Mapping[str, str]) -> str:
    """#SBATCH lines that work, for a job of about this one's size."""
    gpus = environment.get("SLURM_GPUS_ON_NODE", "0")
    return (
        f"#SBATCH --nodes={_node_count(environment)}\n"
        f"#SBATCH --gpus-per-node={'1' if gpus == '0' else gpus}"
    )


def _inside_srun(environment: Mapping[str, str]) -> bool:
    """Not counting `srun --pty bash`, which people use as they would salloc."""
    step = environment.get("SLURM_STEP_ID", "")
    interactive = "SLURM_PTY_PORT" in environment
    return step.isdigit() and int(step) < _FIRST_SPECIAL_STEP and not interactive


def _node_count(environment: Mapping[str, str]) -> int:
    count = environment.get("SLURM_JOB_NUM_NODES") or environment.get("SLURM_NNODES") or ""
    return int(count) if count.isdigit() else 1
