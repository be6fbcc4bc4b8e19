"""Recognises the ways to start a program that look right and are not."""

from collections.abc import Sequence

from ...base.errors import ConfigError
from ...base.model.cluster import Survey
from .visible_devices import VISIBLE, in_slurm_job


def check(surveys_by_host: Sequence[Sequence[Survey]], right_pes: int, script: str) -> list[str]:
    """Return warnings about how these PEs were started, or raise ConfigError if it is unsafe.

    `right_pes` is the number of PEs that the messages recommend.
    """
    surveys = [survey for host in surveys_by_host for survey in host]
    environment = surveys[0].environment
    launcher = f"`charm-gpusched run {script}`"
    if len(surveys) == 1:
        if "SLURM_STEP_ID" in environment and environment.get("SLURM_STEP_NUM_TASKS", "1") != "1":
            raise ConfigError(
                "srun started several separate programs of one PE each. "
                f"Leave srun out, and put {launcher} in the job script."
            )
        raise ConfigError(
            "The pool needs one PE to schedule and one for each GPU, but this program has one PE "
            f"in all. Start it with `charmrun +p{max(right_pes, 2)} {script}` or {launcher}."
        )
    if job := next((s.slurm_job_left_behind for s in surveys if s.slurm_job_left_behind), None):
        raise ConfigError(
            f"charmrun runs in SLURM job {job} but started its PEs over ssh, where they cannot "
            f"know which GPUs are the job's. Use {launcher} without a nodelist."
        )
    node_names = [host[0].environment.get("SLURMD_NODENAME") for host in surveys_by_host]
    if node_names[0] and node_names.count(node_names[0]) > 1:
        raise ConfigError(
            f"mpiexec copied {node_names[0]}'s {VISIBLE} to other nodes, where it may name "
            f"another job's GPUs. Use {launcher}."
        )

    warnings = []
    nodes = environment.get("SLURM_JOB_NUM_NODES", "")
    if nodes.isdigit() and int(nodes) > 1 and len(surveys_by_host) == 1:
        warnings.append(
            f"This SLURM job has {nodes} nodes, but all PEs are on {surveys[0].host}. "
            f"To use every node, start the program with {launcher}."
        )
    if any(survey.cuda_initialised for survey in surveys):
        warnings.append(
            "CUDA was initialised before the pool started, probably at import. Tasks still get "
            "the right GPU, but the PEs may now hold GPU memory: move that code into the task "
            "or an initializer."
        )
    if unsure := sorted({survey.host for survey in surveys if _order_is_unsure(survey)}):
        warnings.append(
            f"{', '.join(unsure)} has GPUs of several models, and {VISIBLE} is read in "
            "nvidia-smi's order. Set CUDA_DEVICE_ORDER=PCI_BUS_ID to confirm that, or use UUIDs."
        )
    return warnings


def _order_is_unsure(survey: Survey) -> bool:
    """Return True if CUDA, which puts the fastest card first, may number GPUs unlike NVML."""
    environment = survey.environment
    return (
        environment.get(VISIBLE, "").strip()[:1].isdigit()
        and environment.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
        and not in_slurm_job(environment)
        and len({gpu.name for gpu in survey.gpus if not gpu.fault and gpu.slice is None}) > 1
    )
