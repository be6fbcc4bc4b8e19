"""What SLURM has granted a job, as scontrol tells it.

The job's variables cannot: they say what was asked for, perhaps by the job that submitted this one.
"""

import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from ...base.errors import ConfigError
from ...base.text import printable

_SCONTROL_SECONDS = 60
_MEMORY_REQUESTS = {
    "SLURM_MEM_PER_NODE": r"\sMinMemoryNode=(?!0\s)",
    "SLURM_MEM_PER_CPU": r"\sMinMemoryCPU=(?!0\s)",
    "SLURM_MEM_PER_GPU": r"\sMemPerTres=\S*gpu",
}


@dataclass(frozen=True)
class Allocation:
    """The nodes and resources of a running job."""

    gpus: Mapping[str, int]
    """The number of GPUs on each node, in the job's order."""
    other_gres: tuple[str, ...] = ()
    """What it asked for on each node beside GPUs, as --gres writes it."""
    stale_variables: tuple[str, ...] = ()
    """The variables for ways of asking for memory that this job did not use."""


def read_allocation(environment: Mapping[str, str]) -> Allocation:
    """Ask scontrol about the current job. Raise ConfigError with the reason if it does not tell."""
    job, environment = environment["SLURM_JOB_ID"], for_own_cluster(environment)
    record = job_record(_scontrol(environment, "--details", "show", "job", job), job)
    gpus = {
        node: count
        for names, count in gpus_by_hostlist(record).items()
        for node in _expand(environment, names)
    }
    if not gpus or not re.search(rf"\sNumNodes={len(gpus)}\b", record):
        raise ConfigError("scontrol does not list its nodes")
    stale = [name for name, sign in _MEMORY_REQUESTS.items() if not re.search(sign, record)]
    return Allocation(gpus, other_gres(record), tuple(stale))


def for_own_cluster(environment: Mapping[str, str]) -> dict[str, str]:
    """Return an environment in which scontrol asks the job's cluster, and not the user's default.

    Another cluster may have a job of the same number. A name is given only where it is needed,
    since it takes SLURM's database to find a cluster by its name.
    """
    own = {name: value for name, value in environment.items() if name != "SLURM_CLUSTERS"}
    # Batch jobs have SLURM_WORKING_CLUSTER in any case, and pass it on to a salloc within them.
    was_sent_away = "SLURM_WORKING_CLUSTER" in own and own.get("ENVIRONMENT") != "BATCH"
    may_be_elsewhere = was_sent_away or "SLURM_CLUSTERS" in environment
    if may_be_elsewhere and "SLURM_CLUSTER_NAME" in own and "SLURMD_NODENAME" not in own:
        own["SLURM_CLUSTERS"] = own["SLURM_CLUSTER_NAME"]
    return own


def job_record(details: str, job: str) -> str:
    """Pick one job's record. For the element with its array's own id, scontrol lists them all."""
    records = re.split(r"^(?=JobId=)", details, flags=re.MULTILINE)
    return next((record for record in records if record.startswith(f"JobId={job} ")), "")


def gpus_by_hostlist(record: str) -> dict[str, int]:
    """Count the GPUs in lines such as `Nodes=n[1-2] CPU_IDs=0-3 GRES=gpu:a100:2(IDX:0-1)`."""
    lines = re.findall(r"^\s+Nodes=(\S+) CPU_IDs=.* GRES=(.*)", record, re.MULTILINE)
    return {
        names: sum(map(int, re.findall(r"\bgpu(?::[^:(,]+)?:(\d+)(?![\w.:])", gres)))
        for names, gres in lines
    }


def other_gres(record: str) -> tuple[str, ...]:
    """Read a line such as `TresPerNode=gres/gpu:2,gres/nic:1`, or `gres:nic:1` before 23.11."""
    line = re.search(r"^\s+TresPerNode=(\S+)", record, re.MULTILINE)
    entries = [re.sub("^gres[:/]", "", entry) for entry in line[1].split(",")] if line else []
    return tuple(e.replace("=", ":") for e in entries if re.split("[:=]", e)[0] != "gpu")


def _expand(environment: Mapping[str, str], hostlist: str) -> list[str]:
    if "[" not in hostlist:
        return hostlist.split(",")
    return _scontrol(environment, "show", "hostnames", hostlist).split()


def _scontrol(environment: Mapping[str, str], *args: str) -> str:
    try:
        answer = subprocess.run(
            ["scontrol", *args],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SCONTROL_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ConfigError(printable(str(error))) from None
    if answer.returncode:
        raise ConfigError(printable(answer.stderr.decode(errors="replace").strip()))
    return answer.stdout.decode(errors="replace")
