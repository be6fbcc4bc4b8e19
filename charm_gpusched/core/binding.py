"""Reserves the first PE of each host, and binds the others one-to-one to its GPUs."""

from collections.abc import Sequence
from dataclasses import replace

from . import launch_checks
from .cluster import Cluster, Device, Gpu, Host, Survey, names_gpu
from .errors import ConfigError
from .settings import Settings
from .text import counted
from .visible_devices import (
    VISIBLE,
    allowed_gpus,
    cuda_name,
    in_slurm_job,
    slurm_gave_gpus,
    slurm_job_wants_gpus,
    visible_gpus,
)


def usable_gpus(survey: Survey, settings: Settings) -> list[Gpu]:
    """The GPUs that this process may use. Raises ConfigError if its driver is broken."""
    return [gpu for gpu in _permitted_gpus(survey, settings) if not gpu.fault]


def _permitted_gpus(survey: Survey, settings: Settings) -> list[Gpu]:
    environment = survey.environment
    unallocated = in_slurm_job(environment) and not slurm_gave_gpus(environment)
    hidden = environment.get(VISIBLE, "0").strip() in ("", "-1", "NoDevFiles")
    if hidden or (unallocated and not settings.devices):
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


def bind(
    surveys_by_host: Sequence[Sequence[Survey]],
    settings: Settings,
    script: str = "app.py",
    *,
    expect_spares: bool = False,
) -> tuple[Cluster, list[str]]:
    """The cluster that these PEs make, and what the user should be told about it.

    Each host's surveys start with that of its reserved PE. Raises ConfigError if nothing can run.
    """
    hosts = [_HostView(surveys, settings) for surveys in _with_distinct_names(surveys_by_host)]
    right_pes = (max(len(host.gpus) for host in hosts) + 1) * len(hosts)
    notices = launch_checks.check(surveys_by_host, right_pes, script)
    notices += _check_device_names(hosts, settings)
    faults = [f"{host.name}:{gpu.label} ({gpu.fault})" for host in hosts for gpu in host.faulty]
    if faults:
        notices.append(f"Skipping {', '.join(faults)}.")

    any_gpu = any(host.gpus for host in hosts)
    if not any_gpu:
        notices.append(_without_gpus(hosts, settings, faults))
    cluster = Cluster(tuple(host.bound(any_gpu) for host in hosts))
    command = f"charmrun +p{max(right_pes, 2 * len(hosts))}"
    if not cluster.devices:
        raise ConfigError(
            "No PE is left for tasks, as the first PE of each host is reserved. "
            f"Use `{command} {script}` or `charm-gpusched run {script}`."
        )
    used = {device.id for device in cluster.devices}
    if idle := [name for host in hosts for name in host.gpu_ids.values() if name not in used]:
        notices.append(
            f"{counted(len(idle), 'GPU')} will stay idle: {', '.join(idle)}. Each host needs one "
            f"PE for each GPU and one more, and each must see its GPU: use `{command}`."
        )
    spare = sum(len(host.worker_pes) - len(host.devices) for host in cluster.hosts)
    if spare and not idle and not expect_spares:
        notices.append(f"{counted(spare, 'PE')} without a GPU will stay idle.")
    return cluster, notices


class _HostView:
    """One host, put together from its PEs, each of which may see other GPUs."""

    def __init__(self, surveys: Sequence[Survey], settings: Settings) -> None:
        self.surveys = surveys
        self.settings = settings
        self.name = surveys[0].host
        self.seen = {survey.pe: usable_gpus(survey, settings) for survey in surveys}
        permitted = [gpu for survey in surveys for gpu in _permitted_gpus(survey, settings)]
        self.faulty = list({gpu.label: gpu for gpu in permitted if gpu.fault}.values())
        gpus = list({gpu.uuid: gpu for gpu in permitted if not gpu.fault}.values())
        if len({gpu.label for gpu in gpus}) < len(gpus):
            # Under a device cgroup for each PE, every one of them calls its GPU number 0.
            by_bus = sorted(gpus, key=lambda gpu: gpu.bus_id)
            gpus = [replace(gpu, index=index) for index, gpu in enumerate(by_bus)]
        self.gpus = {gpu.uuid: gpu for gpu in gpus}
        self.gpu_ids = {gpu.uuid: f"{self.name}:{gpu.label}" for gpu in gpus}

    def bound(self, any_gpu: bool) -> Host:
        agent, *workers = self.surveys
        cores = sorted(frozenset().union(*(survey.cores for survey in self.surveys)))
        if any_gpu:
            owners = _match({survey.pe: self.seen[survey.pe] for survey in workers})
            devices = [self._device(s, self.gpus[owners[s.pe]]) for s in workers if s.pe in owners]
        else:
            devices = [
                Device(f"{self.name}:cpu{number}", self.name, survey.pe, None)
                for number, survey in enumerate(workers)
            ]
        return Host(
            self.name,
            agent.pe,
            tuple(survey.pe for survey in workers),
            tuple(_share_cores(devices, cores)),
            tuple(cores),
            self.settings.host_cpus or min(len(cores), max(s.cpus for s in self.surveys)),
            self.settings.host_memory or agent.memory,
        )

    def _device(self, survey: Survey, gpu: Gpu) -> Device:
        environment = survey.environment
        default_policy = "any" if slurm_gave_gpus(environment) else "free_memory"
        return Device(
            self.gpu_ids[gpu.uuid],
            self.name,
            survey.pe,
            gpu,
            cuda_names={
                seen.uuid: cuda_name(seen, survey.gpus, environment)
                for seen in self.seen[survey.pe]
            },
            policy=self.settings.gpu_policy or default_policy,
            cuda_initialised=survey.cuda_initialised,
        )


def _with_distinct_names(surveys_by_host: Sequence[Sequence[Survey]]) -> Sequence[Sequence[Survey]]:
    """Charm++ tells hosts apart by address, so one machine can appear as two."""
    names = [surveys[0].host for surveys in surveys_by_host]
    if len(set(names)) == len(names):
        return surveys_by_host
    twice = next(name for name in names if names.count(name) > 1)
    raise ConfigError(
        f"Two of the hosts are both called {twice}, so their GPUs cannot be told apart. "
        "List each machine once in the nodelist, and give each its own host name."
    )


def _match(choices: dict[int, list[Gpu]]) -> dict[int, str]:
    """Give as many PEs as possible a GPU of their own, each from those it sees."""
    holders: dict[str, int] = {}

    def seat(pe: int, tried: set[str]) -> bool:
        for gpu in sorted(choices[pe], key=lambda gpu: gpu.uuid in holders):
            if gpu.uuid not in tried:
                tried.add(gpu.uuid)
                if gpu.uuid not in holders or seat(holders[gpu.uuid], tried):
                    holders[gpu.uuid] = pe
                    return True
        return False

    for pe in choices:
        seat(pe, set())
    return {pe: uuid for uuid, pe in holders.items()}


def _share_cores(devices: list[Device], cores: list[int]) -> list[Device]:
    """Deal the cores out evenly, near ones first. With too few, every device may use all."""
    each = len(cores) // max(len(devices), 1)
    if not each:
        return [replace(device, cores=tuple(cores)) for device in devices]
    left = list(cores)
    shares: list[list[int]] = [[] for _ in devices]
    for near_only in True, False:
        for device, share in zip(devices, shares, strict=True):
            near = device.gpu.near_cores if device.gpu else ()
            share += [core for core in left if core in near or not near_only][: each - len(share)]
            left = [core for core in left if core not in share]
    return [replace(d, cores=tuple(sorted(s))) for d, s in zip(devices, shares, strict=True)]


def _check_device_names(hosts: list[_HostView], settings: Settings) -> list[str]:
    """A misspelt name must not quietly use, or fail to spare, a GPU."""
    known = [(host.name, gpu) for host in hosts for s in host.surveys for gpu in s.gpus]
    listing = ", ".join(dict.fromkeys(f"{host}:{gpu.label}" for host, gpu in known)) or "none"

    def unknown(names: Sequence[str]) -> list[str]:
        return [name for name in names if not any(names_gpu(name, *pair) for pair in known)]

    if strangers := unknown(settings.devices):
        raise ConfigError(
            f"The devices setting names {', '.join(strangers)}, but the GPUs here are: {listing}."
        )
    # Not an error: a permanent exclusion may be about a host that this run does not use.
    if known and (strangers := unknown(settings.exclude_devices)):
        return [f"exclude_devices names {', '.join(strangers)}, which is none of: {listing}."]
    return []


def _without_gpus(hosts: list[_HostView], settings: Settings, faults: list[str]) -> str:
    """The notice that tasks run on the CPU, unless they must not."""
    if faults:
        raise ConfigError(f"No GPU works: {', '.join(faults)}. See what nvidia-smi says there.")
    surveys = [survey for host in hosts for survey in host.surveys]
    environment = surveys[0].environment
    if not any(survey.gpus for survey in surveys):
        cause = "No NVIDIA GPU was found"
    elif settings.devices or settings.exclude_devices:
        cause = f"devices, exclude_devices and {VISIBLE} leave no GPU"
    elif in_slurm_job(environment) and not slurm_gave_gpus(environment):
        cause = "SLURM allocated no GPU to this job (ask with --gres=gpu:N)"
    else:
        cause = f"{VISIBLE}={environment.get(VISIBLE, '')!r} shows no GPU to use"
    required = settings.require_gpus
    if required is None:
        required = bool(settings.devices) or any(
            slurm_job_wants_gpus(survey.environment) for survey in surveys
        )
    if required:
        raise ConfigError(f"{cause}. Set require_gpus to false to run on the CPU instead.")
    return f"{cause}: tasks run on {counted(len(surveys) - len(hosts), 'CPU worker')}."
