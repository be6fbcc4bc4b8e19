"""Decides which of the hosts' GPUs a run may use, and what to tell the user about the rest."""

from collections.abc import Sequence

from ...base.errors import ConfigError
from ...base.model.cluster import Gpu, Survey, names_gpu
from ...base.settings.fields import Settings
from ...base.text import counted
from .visible_devices import (
    VISIBLE,
    allowed_gpus,
    gpus_granted_on_node,
    hides_all,
    in_slurm_job,
    slurm_gave_gpus,
    visible_gpus,
)

SurveysByHost = Sequence[Sequence[Survey]]


def usable_gpus(survey: Survey, settings: Settings) -> list[Gpu]:
    """Return the GPUs that a process may use. Raises ConfigError if its driver is broken."""
    return [gpu for gpu in _permitted_gpus(survey, settings) if not gpu.fault]


def check_choice(hosts: SurveysByHost, settings: Settings) -> list[str]:
    """Return notices about GPUs that are left out. Raise ConfigError if the run must not start."""
    _check_host_names(hosts)
    surveys = [survey for host in hosts for survey in host]
    permitted = [(s.host, gpu) for s in surveys for gpu in _permitted_gpus(s, settings)]
    notices = _check_device_names(surveys, settings)
    broken = (f"{host}:{gpu.label} ({gpu.fault})" for host, gpu in permitted if gpu.fault)
    faults = ", ".join(dict.fromkeys(broken))
    usable = len({(host, gpu.uuid) for host, gpu in permitted if not gpu.fault})
    if faults and not usable:
        raise ConfigError(f"No GPU works: {faults}. See what nvidia-smi says there.")
    if faults:
        notices.append(f"Skipping {faults}.")
    if not usable:
        workers = counted(len(surveys) - len(hosts), "CPU worker")
        notices.append(f"{_why_on_cpus(surveys, settings)}: tasks run on {workers}.")
    elif usable < (granted := _count_granted_gpus(hosts)):
        notices.append(
            f"SLURM granted this job {counted(granted, 'GPU')}, but the run can use only {usable}. "
            f"The others are faulty, or left out by {VISIBLE}, the devices and exclude_devices "
            "settings, or the srun that started it."
        )
    return notices


def _permitted_gpus(survey: Survey, settings: Settings) -> list[Gpu]:
    """Return the GPUs that the variables and the settings allow, faulty ones included."""
    environment = survey.environment
    unallocated = in_slurm_job(environment) and not slurm_gave_gpus(environment)
    # Where the job has GPUs on other nodes SLURM does hand them out, and these are not ours.
    vouched_for = (settings.use_all_gpus or settings.devices) and not survey.granted_gpus
    if hides_all(environment.get(VISIBLE)) or (unallocated and not vouched_for):
        return []
    if survey.driver_fault:
        raise ConfigError(
            f"The NVIDIA driver on {survey.host} does not work: {survey.driver_fault}. See what "
            f"nvidia-smi says there. To run without GPUs, set {VISIBLE} to an empty string."
        )
    if unallocated:
        gpus = visible_gpus(environment.get(VISIBLE), survey.gpus)
    else:
        gpus = allowed_gpus(survey.gpus, environment)

    def among(names: Sequence[str], gpu: Gpu) -> bool:
        return any(names_gpu(name, survey.host, gpu) for name in names)

    return [
        gpu
        for gpu in gpus
        if (not settings.devices or among(settings.devices, gpu))
        and not among(settings.exclude_devices, gpu)
    ]


def _count_granted_gpus(hosts: SurveysByHost) -> int:
    """Count the job's GPUs: as the launcher has, or else from the PEs' SLURM variables."""
    first = hosts[0][0]
    if not in_slurm_job(first.environment):
        return 0
    counts = [max(gpus_granted_on_node(survey.environment) for survey in host) for host in hosts]
    # Every node has the batch node's list, which also counts what a step was not given.
    if of_batch_node := first.environment.get("SLURM_JOB_GPUS"):
        counts[0] = max(counts[0], len(of_batch_node.split(",")))
    return first.granted_gpus or sum(counts)


def _slurm_job_has_gpus(survey: Survey) -> bool:
    """Return True if the job has GPUs on any node. salloc's shell may be on none of them."""
    if slurm_gave_gpus(survey.environment):
        return True
    if survey.granted_gpus is not None:
        return survey.granted_gpus > 0
    requests = "SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK"
    return any(survey.environment.get(name, "0") != "0" for name in requests)


def _check_host_names(hosts: SurveysByHost) -> None:
    """Refuse two hosts of one name. Charm++ goes by address, so one machine can appear as two."""
    names = [surveys[0].host for surveys in hosts]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ConfigError(
            f"Two of the hosts are both called {twice}, so their GPUs cannot be told apart. "
            "List each machine once in the nodelist, and give each its own host name."
        )


def _check_device_names(surveys: Sequence[Survey], settings: Settings) -> list[str]:
    """Check that the `devices` and `exclude_devices` settings name GPUs that exist."""
    known = [(survey.host, gpu) for survey in surveys for gpu in survey.gpus]
    listing = ", ".join(dict.fromkeys(f"{host}:{gpu.label}" for host, gpu in known)) or "none"

    def unknown(names: Sequence[str]) -> str:
        return ", ".join(n for n in names if not any(names_gpu(n, *pair) for pair in known))

    if names := unknown(settings.devices):
        raise ConfigError(f"The devices setting names {names}, but the GPUs here are: {listing}.")
    # Not an error: a permanent exclusion may be about a host that this run does not use.
    if known and (names := unknown(settings.exclude_devices)):
        return [f"exclude_devices names {names}, which is none of: {listing}."]
    return []


def _why_on_cpus(surveys: Sequence[Survey], settings: Settings) -> str:
    """Say why there is no GPU to use. Raise ConfigError if tasks must not run without one."""
    environment = surveys[0].environment
    unallocated = in_slurm_job(environment) and not any(
        slurm_gave_gpus(survey.environment) for survey in surveys
    )
    if not any(survey.gpus for survey in surveys):
        cause = "No NVIDIA GPU was found"
    elif unallocated and (granted := surveys[0].granted_gpus):
        cause = f"SLURM granted {counted(granted, 'GPU')}, but this job step has no GPU"
    elif unallocated and not (settings.use_all_gpus or settings.devices):
        cause = (
            "SLURM allocated no GPU to this job (ask with --gres=gpu:N; if your site gives out "
            "whole nodes without that, or you came into your job by ssh, set use_all_gpus to true)"
        )
    elif settings.devices or settings.exclude_devices:
        cause = f"devices, exclude_devices and {VISIBLE} leave no GPU"
    else:
        cause = f"{VISIBLE}={environment.get(VISIBLE, '')!r} shows no GPU to use"
    required = settings.require_gpus
    if required is None:
        required = bool(settings.devices) or any(map(_slurm_job_has_gpus, surveys))
    if required:
        raise ConfigError(f"{cause}. Set require_gpus to false to run on the CPU instead.")
    return cause
