"""What a SLURM job's variables say, and the srun that gives one task all of each node's share."""

import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from ..core import visible_devices
from ..core.errors import ConfigError
from ..core.text import printable

# srun would read these as wishes about its own tasks, and cut each node's share into pieces.
_TASK_LAYOUT = re.compile(
    r"(SLURM|SRUN)_(NTASKS\w*|NPROCS|\w+_PER_TASK|CPUS_PER_GPU|GPUS|\w+_BIND\w*|HINT"
    r"|GPUS_PER_SOCKET|DISTRIBUTION|DIST_PLANESIZE|HOSTFILE|EXACT|EXCLUSIVE|LABELIO|UNBUFFEREDIO|PTY_\w+)"
)
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Batch scripts and salloc's shells have step ids from here on.
_SCONTROL_SECONDS = 60


@dataclass(frozen=True)
class Step:
    name: str
    srun: tuple[str, ...]
    nodes: int = 1


def nodes_to_reach(environment: Mapping[str, str]) -> int:
    """How many nodes srun must start on. 0 where this host is all there is to use."""
    if not visible_devices.in_slurm_job(environment):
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


def steps(environment: Mapping[str, str], nodes: int) -> list[Step]:
    """Job steps that together put one task on each node, with all that the job has there.

    A step inherits GPUs that were asked for by the node. Of those asked for by the job or the
    task it gets only some, without a word, so then each node needs a step that asks for its own.
    """
    asked_otherwise = "SLURM_GPUS", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_SOCKET"
    if not (
        any(name in environment for name in (*asked_otherwise, "SLURM_NTASKS_PER_GPU"))
        or "gpu" in environment.get("SLURM_TRES_PER_TASK", "")
    ):
        return [Step("the job's nodes", _srun(nodes), nodes)]

    details = _scontrol(environment, "--details", "show", "job", environment["SLURM_JOB_ID"])
    found = [
        Step(node, (*_srun(1), f"--nodelist={node}", f"--gpus={gpus}" if gpus else "--gres=none"))
        for names, gpus in gpus_by_hostlist(details).items()
        for node in _scontrol(environment, "show", "hostnames", names).split()
    ]
    if len(found) != nodes:
        raise _cannot_count_gpus(environment, "scontrol does not list them")
    return found


def gpus_by_hostlist(details: str) -> dict[str, int]:
    """From lines of scontrol's such as `Nodes=n[1-2] CPU_IDs=0-3 GRES=gpu:a100:2(IDX:0-1)`."""
    lines = re.findall(r"^\s+Nodes=(\S+) CPU_IDs=.* GRES=(.*)", details, re.MULTILINE)
    return {
        names: sum(map(int, re.findall(r"\bgpu(?::[^:(,]+)?:(\d+)(?![\w.:])", gres)))
        for names, gres in lines
    }


def _srun(nodes: int) -> tuple[str, ...]:
    return (
        *("srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"),
        *("--whole", "--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL"),
        *("--input=all", "--kill-on-bad-exit=1", "--wait=0"),
    )


def _scontrol(environment: Mapping[str, str], *args: str) -> str:
    try:
        answer = subprocess.run(
            ["scontrol", *args], env=environment, capture_output=True, timeout=_SCONTROL_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _cannot_count_gpus(environment, str(error)) from None
    if answer.returncode:
        raise _cannot_count_gpus(environment, answer.stderr.decode(errors="replace").strip())
    return answer.stdout.decode(errors="replace")


def _cannot_count_gpus(environment: Mapping[str, str], reason: str) -> ConfigError:
    return ConfigError(
        f"Cannot tell how many GPUs the job has on each node: {printable(reason)}. "
        f"Ask for them by the node:\n{request(environment)}"
    )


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
