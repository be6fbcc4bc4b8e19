"""What a SLURM job's variables say, and the sruns that give one task all of each node's share."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from ...base.errors import ConfigError
from ...hosts.binding import visible_devices
from .allocation import Allocation

# srun would read these as requests of its own, and give its tasks only a part of each node's
# share or redirect their streams. They may even be left from the job that submitted this one.
_STEP_REQUESTS = re.compile(
    r"(SLURM|SRUN)_(NTASKS\w*|NPROCS|\w+_PER_(TASK|GPU|CORE|SOCKET)|\w+_BIND\w*|HINT|MEM_PER_\w+"
    r"|GPUS|GPUS_PER_NODE|GRES\w*|STEP_\w+|DISTRIBUTION|DIST_PLANESIZE|HOSTFILE|EXACT|EXCLUSIVE"
    r"|LABELIO|UNBUFFEREDIO|PTY_\w+|STD\w+MODE|INPUT|OUTPUT|ERROR)"
)
# Of those, the ones that the pool or people's programs read.
_READ_BY_TASKS = re.compile(r"SLURM_(CPUS_PER_TASK|MEM_PER_\w+)")
_OOM_KILLS_STEP = "SLURM_OOM_KILL_STEP"
"""If this is 1, one process that runs out of memory takes the whole step with it."""


@dataclass(frozen=True)
class JobStep:
    """One srun command, which starts one task on each of its nodes."""

    name: str
    srun: tuple[str, ...]
    nodes: int = 1


def nodes_to_reach(environment: Mapping[str, str], always_srun: bool = False) -> int:
    """Return how many nodes srun must start on, or 0 if this host is all there is to use."""
    if not visible_devices.in_slurm_job(environment):
        return 0
    if "SLURM_HET_SIZE" in environment:
        raise ConfigError(
            "A heterogeneous job (hetjob) cannot run one pool. Ask for all nodes in one part, "
            "where they may still differ:\n#SBATCH --nodes=2\n#SBATCH --gpus=3"
        )
    # People use `srun --pty bash` as they would salloc.
    if visible_devices.in_srun_step(environment) and "SLURM_PTY_PORT" not in environment:
        if (copies := environment.get("SLURM_STEP_NUM_TASKS", "1")) != "1":
            raise ConfigError(
                f"srun started {copies} copies of this command, and each would start a program "
                "of its own. Leave srun out, and use a job script such as:\n"
                f"{working_request(environment)}\ncharm-gpusched run app.py"
            )
        return 0
    nodes = _node_count(environment)
    always_srun |= environment.get(_OOM_KILLS_STEP) == "1"  # Only a new step can turn that off.
    return 0 if nodes == 1 and on_allocated_node(environment) and not always_srun else nodes


def on_allocated_node(environment: Mapping[str, str]) -> bool:
    """Return False in salloc's shell, which may be on a login node."""
    return "SLURMD_NODENAME" in environment


def as_granted(environment: Mapping[str, str], allocation: Allocation) -> dict[str, str]:
    """Correct the job's variables by what SLURM says of it."""
    current = {k: v for k, v in environment.items() if k not in allocation.stale_variables}
    return current | {"SLURM_JOB_NUM_NODES": str(len(allocation.gpus))}


def plan_steps(allocation: Allocation | None, nodes: int) -> list[JobStep]:
    """Plan job steps that together put one task on each node, with all that the job has there.

    A step that names no GPUs repeats the job's request, which may be less than the job was
    granted (--exclusive) or fall unevenly (--gpus). So each names its count. One step is best, as
    Slingshot's network joins only the tasks of one step, but it can name only one count.
    """
    if allocation is None or not any(allocation.gpus.values()):
        return [JobStep("the job's nodes", _srun(nodes), nodes)]
    others = allocation.other_gres
    if len(counts := set(allocation.gpus.values())) == 1:
        gres = ",".join([f"gpu:{counts.pop()}", *others])
        return [JobStep("the job's nodes", (*_srun(nodes), f"--gres={gres}"), nodes)]

    def on_node(node: str, gpus: int) -> JobStep:
        # SLURM 22.05 refuses --gres=gpu:N if any other node of the job has fewer.
        wanted = [f"--gpus={gpus}"] if gpus else []
        wanted += [f"--gres={','.join(others)}"] if others else []
        return JobStep(node, (*_srun(1), f"--nodelist={node}", *(wanted or ["--gres=none"])))

    return [on_node(node, gpus) for node, gpus in allocation.gpus.items()]


def _srun(nodes: int) -> tuple[str, ...]:
    return (
        *("srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"),
        *("--whole", "--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL"),
        *("--input=all", "--kill-on-bad-exit=0", "--no-kill", "--wait=0"),
    )


def for_srun(environment: Mapping[str, str]) -> dict[str, str]:
    """Return srun's environment. An option in its place would fail before SLURM 24.11."""
    kept = {k: v for k, v in environment.items() if not _STEP_REQUESTS.fullmatch(k)}
    return kept | {_OOM_KILLS_STEP: "0"}


def restoring_command(environment: Mapping[str, str]) -> tuple[str, ...]:
    """Return a prefix that gives srun's tasks the variables which srun itself must not see."""
    hidden = [f"{k}={v}" for k, v in environment.items() if _READ_BY_TASKS.fullmatch(k)]
    return ("env", *hidden) if hidden else ()


def working_request(environment: Mapping[str, str]) -> str:
    """Return #SBATCH lines that are known to work, for a job of about this one's size."""
    gpus = visible_devices.gpus_granted_on_node(environment)
    return f"#SBATCH --nodes={_node_count(environment)}\n#SBATCH --gpus-per-node={gpus or 1}"


def _node_count(environment: Mapping[str, str]) -> int:
    count = environment.get("SLURM_JOB_NUM_NODES") or environment.get("SLURM_NNODES") or ""
    return int(count) if count.isdigit() else 1
