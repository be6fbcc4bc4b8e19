"""Decides how many PEs each host gets."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..base.errors import ConfigError
from ..base.model.cluster import Cluster, Survey
from ..base.settings.fields import Settings
from ..hosts.binding.bind import bind
from ..hosts.binding.gpu_choice import check_choice, usable_gpus
from ..hosts.binding.visible_devices import in_slurm_job, slurm_gave_gpus
from .messages import Hello
from .request import LaunchRequest
from .slurm import steps

_MOST_CPU_WORKERS = 8
"""The most CPU workers on a host, unless SLURM or the user says how much of it is ours."""


@dataclass(frozen=True)
class Layout:
    """The PEs of a job, and the settings that they are to run under."""

    surveys: list[list[Survey]]
    """What each PE is expected to see, by host, PE 0's host first."""
    settings: Settings

    @property
    def pes(self) -> dict[str, range]:
        """The PEs of each host, by its name."""
        return {host[0].host: range(host[0].pe, host[-1].pe + 1) for host in self.surveys}

    @property
    def total(self) -> int:
        return sum(map(len, self.surveys))

    def preview(self) -> tuple[Cluster, list[str]]:
        """Return the cluster that the scheduler will make of these PEs, and its notices."""
        return bind(self.surveys, self.settings, expect_surplus_pes=True)


def lay_out(
    request: LaunchRequest, hellos: Sequence[Hello], first_host_works: bool = True
) -> Layout:
    """Give each host a PE for each GPU and one more. Raise ConfigError where the pool would."""
    if request.is_scheduler_only:
        return Layout([[replace(hellos[0].survey, pe=0)]], request.settings)
    settings = _limit_gpus(request.most_workers, hellos, request.settings)
    hosts = [hello.survey for hello in hellos]
    working = hosts if first_host_works else hosts[1:]
    if any(gpus := [len(usable_gpus(host, settings)) for host in working]):
        # A host without a GPU still gets a worker, for the tasks that need none.
        workers = [max(count, 1) for count in gpus]
    elif request.most_workers:
        workers = [len(range(n, request.most_workers, len(working))) for n in range(len(working))]
    else:
        workers = [request.hosts.cpu_workers or _cpu_workers(host, settings) for host in working]
    workers = workers if first_host_works else [0, *workers]
    bounds = itertools.accumulate((1 + count for count in workers), initial=0)
    ranges = [range(*pair) for pair in itertools.pairwise(bounds)]
    surveys = [[replace(h, pe=pe) for pe in pes] for h, pes in zip(hosts, ranges, strict=True)]
    try:
        check_choice(surveys, settings)  # Now, and not after the script's imports.
    except ConfigError as error:
        jobs = [host.environment for host in hosts if in_slurm_job(host.environment)]
        if jobs and not settings.use_all_gpus and not any(map(slurm_gave_gpus, jobs)):
            raise ConfigError(f"{error} To get GPUs:\n{steps.working_request(jobs[0])}") from None
        raise
    return Layout(surveys, settings)


def _limit_gpus(most: int | None, hellos: Sequence[Hello], settings: Settings) -> Settings:
    """Narrow the settings to at most so many GPUs, preferring those that nobody else is using."""
    is_busy = {
        gpu.uuid: hello.free_memory.get(gpu.uuid, 0) < settings.min_free_percent / 100 * gpu.memory
        for hello in hellos
        for gpu in usable_gpus(hello.survey, settings)
    }
    if most is None or len(is_busy) <= most:
        return settings
    return replace(settings, devices=tuple(sorted(is_busy, key=is_busy.__getitem__)[:most]))


def _cpu_workers(host: Survey, settings: Settings) -> int:
    cpus = max(1, int(settings.host_cpus or min(len(host.cores), host.cpus)))
    is_granted = settings.host_cpus or in_slurm_job(host.environment)
    return cpus if is_granted else min(cpus, _MOST_CPU_WORKERS)
