"""Which GPUs a process may use, given what it inherited from the shell and from SLURM."""

import re
from collections.abc import Mapping, Sequence

from .cluster import Gpu

VISIBLE = "CUDA_VISIBLE_DEVICES"


def visible_gpus(value: str | None, gpus: Sequence[Gpu]) -> list[Gpu]:
    """The GPUs that this CUDA_VISIBLE_DEVICES shows, read as the driver reads it.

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


def slurm_gave_gpus(environment: Mapping[str, str]) -> bool:
    """Whether SLURM allocated GPUs on this node."""
    names = "SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE"
    return bool(environment.get(names[0]) or environment.get(names[1])) or (
        environment.get(names[2], "0") != "0"
    )


def slurm_job_wants_gpus(environment: Mapping[str, str]) -> bool:
    """True also in salloc's shell, which runs outside the allocation and so has no GPU itself."""
    asked = "SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK"
    return slurm_gave_gpus(environment) or any(environment.get(n, "0") != "0" for n in asked)


def allowed_gpus(gpus: Sequence[Gpu], environment: Mapping[str, str]) -> list[Gpu]:
    """The visible GPUs, less any that the SLURM job was not allocated."""
    value = environment.get(VISIBLE)
    shown = visible_gpus(value, gpus)
    if not in_slurm_job(environment):
        return shown
    if not slurm_gave_gpus(environment):
        return []
    listed = environment.get("SLURM_STEP_GPUS") or environment.get("SLURM_JOB_GPUS") or ""
    allocated = listed.split(",") if listed else []
    count = len(allocated) or int(environment.get("SLURM_GPUS_ON_NODE", "0"))
    if len(gpus) <= count:
        return shown  # A device cgroup hides the others, and has renumbered these.
    if value is None:
        return []
    if uses_uuids(value) or not allocated:
        return shown
    # Without a cgroup SLURM writes the same numbers into both variables. A number that stands
    # only in CUDA_VISIBLE_DEVICES was put there by the job script, and is another job's GPU.
    return [gpu for gpu in shown if str(gpu.index) in allocated]


def cuda_name(gpu: Gpu, gpus: Sequence[Gpu], environment: Mapping[str, str]) -> str:
    """What to write into CUDA_VISIBLE_DEVICES, beside CUDA_DEVICE_ORDER=PCI_BUS_ID.

    An index where that is safe, because some frameworks (vLLM) cannot read UUIDs. CUDA may
    leave a faulty or sliced card out of its count, so behind one an index could mean another GPU.
    """
    uncertain = any(
        other.index <= gpu.index and (other.fault or other.slice is not None) for other in gpus
    )
    return gpu.uuid if uncertain or uses_uuids(environment.get(VISIBLE, "")) else str(gpu.index)
