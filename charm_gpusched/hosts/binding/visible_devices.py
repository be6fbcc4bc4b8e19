"""Works out which GPUs a process may use, from the variables of the shell and of SLURM."""

import re
from collections.abc import Mapping, Sequence

from ...base.model.cluster import Gpu

VISIBLE = "CUDA_VISIBLE_DEVICES"

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Batch scripts and salloc's shells have step ids from here on.


def visible_gpus(value: str | None, gpus: Sequence[Gpu]) -> list[Gpu]:
    """Return the GPUs that this CUDA_VISIBLE_DEVICES shows, read as the driver reads it.

    The first entry decides between indices and UUIDs, the list ends at the first bad entry,
    and an entry that stands twice hides everything.
    """
    if value is None:
        return list(gpus)
    by_uuid = uses_uuids(value)
    shown: list[Gpu] = []
    for entry in value.split(","):
        matches = _by_uuid(entry.strip(), gpus) if by_uuid else _by_index(entry, gpus)
        if any(gpu in shown for gpu in matches):
            return []
        # A faulty card does not tell its UUID, so an unknown one may well be that card's.
        if not matches and not (uses_uuids(entry) and by_uuid and any(not g.uuid for g in gpus)):
            break
        shown += matches
    return shown


def hides_all(value: str | None) -> bool:
    """Return True if this CUDA_VISIBLE_DEVICES is one of the usual ways to ask for no GPU."""
    return value is not None and value.strip() in ("", "-1", "NoDevFiles")


def uses_uuids(value: str) -> bool:
    return value.strip().startswith(("GPU-", "MIG-"))


def _by_index(entry: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    digits = re.match(r"\s*\+?(\d+)", entry)
    return [gpu for gpu in gpus if digits and gpu.index == int(digits[1])]


def _by_uuid(prefix: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    named = [
        (uuid, gpu)
        for gpu in gpus
        for uuid in (gpu.uuid, *gpu.aliases)
        if uses_uuids(prefix) and uuid.startswith(prefix)
    ]
    if exact := [gpu for uuid, gpu in named if uuid == prefix]:
        return exact
    return [gpu for _, gpu in named] if len({uuid for uuid, _ in named}) == 1 else []


def in_slurm_job(environment: Mapping[str, str]) -> bool:
    return "SLURM_JOB_ID" in environment


def in_srun_step(environment: Mapping[str, str]) -> bool:
    step = environment.get("SLURM_STEP_ID", "")
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP


def gpus_granted_on_node(environment: Mapping[str, str]) -> int:
    """Count the GPUs that SLURM gave this batch script, or this task of a step."""
    count = environment.get("SLURM_GPUS_ON_NODE", "")
    return len(_granted_ids(environment)) or (int(count) if count.isdecimal() else 0)


def _granted_ids(environment: Mapping[str, str]) -> list[str]:
    listed = environment.get("SLURM_STEP_GPUS")
    if not listed and not in_srun_step(environment):  # A step inherits the batch node's list.
        listed = environment.get("SLURM_JOB_GPUS")
    return listed.split(",") if listed else []


def slurm_gave_gpus(environment: Mapping[str, str]) -> bool:
    """Return True if SLURM allocated GPUs on this node."""
    return gpus_granted_on_node(environment) > 0


def allowed_gpus(gpus: Sequence[Gpu], environment: Mapping[str, str]) -> list[Gpu]:
    """Return the visible GPUs, less any that the SLURM job was not allocated."""
    value = environment.get(VISIBLE)
    shown = visible_gpus(value, gpus)
    if not in_slurm_job(environment):
        return shown
    if not slurm_gave_gpus(environment):
        return []
    allocated = _granted_ids(environment)
    if len(gpus) <= gpus_granted_on_node(environment):
        return shown  # A device cgroup hides the others, and has renumbered these.
    if value is None:
        return []
    if uses_uuids(value) or not allocated:
        return shown
    # Without a cgroup SLURM writes the same numbers into both variables. A number that stands
    # only in CUDA_VISIBLE_DEVICES was put there by the job script, and is another job's GPU.
    return [gpu for gpu in shown if str(gpu.index) in allocated]


def cuda_name(gpu: Gpu, gpus: Sequence[Gpu], environment: Mapping[str, str]) -> str:
    """Return a GPU's name for CUDA_VISIBLE_DEVICES, under CUDA_DEVICE_ORDER=PCI_BUS_ID.

    That is its index where possible, as some frameworks (vLLM) cannot read UUIDs. CUDA may leave
    a faulty or sliced card out of its count, so behind one an index could mean another GPU.
    """
    uncertain = any(
        other.index <= gpu.index and (other.fault or other.slice is not None) for other in gpus
    )
    return gpu.uuid if uncertain or uses_uuids(environment.get(VISIBLE, "")) else str(gpu.index)
