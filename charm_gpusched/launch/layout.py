"""Decides how many PEs each host gets."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..base.errors import ConfigError
from ..base.model.cluster import Cluster, Survey
from ..base.settings.fields import Settings
from ..hosts.binding import visible_devices
from ..hosts.binding.bind import bind
from ..hosts.binding.gpu_choice import check_choice, usable_gpus
from .messages import Hello
from .slurm import steps

_MOST_CPU_WORKERS = 8
"""Unless SLURM or the user says how much of the machine is ours."""


@dataclass(frozen=True)
class Layout:
    surveys: list[list[Survey]]
    """What each PE is expected to see, by host, PE 0's host first."""
    settings: Settings

    @property
    def pes(self) -> dict[str, range]:
        return {host[0].host: range(host[0].pe, host[-1].pe + 1) for host in self.surveys}

    @property
    def total(self) -> int:
        return sum(map(len, self.surveys))

    @property
    def cluster(self) -> Cluster:
        return self._preview[0]

    @property
    def notices(self) -> list[str]:
        return self._preview[1]

    @functools.cached_property
    def _preview(self) -> tuple[Cluster, list[str]]:
        """What the scheduler will make of these PEs, for `plan` and `doctor` to show."""
        return bind(self.surveys, self.settings, expect_spares=True)


def at_most(workers: int | None, hellos: Sequence[Hello], settings: Settings) -> Settings:
    """Settings that leave no more GPUs than that, and rather those that nobody else is using."""
    gpus = [(hello, gpu) for hello in hellos for gpu in usable_gpus(hello.survey, settings)]
    if workers is None or len(gpus) <= workers:
        return settings
    least_free = settings.min_free_percent / 100
    gpus.sort(
        key=lambda pair: pair[0].free_memory.get(pair[1].uuid, 0) < least_free * pair[1].memory
    )
    return replace(settings, devices=tuple(gpu.uuid for _, gpu in gpus[:workers]))


def lay_out(
    hosts: Sequence[Survey],
    settings: Settings,
    cpu_workers: int | None = None,
    *,
    all_cpu_workers: int | None = None,
    first_host_works: bool = True,
) -> Layout:
    """One PE for each GPU and one more. Raises ConfigError where the pool would.

    Without any GPU there are `all_cpu_workers` in all, or else `cpu_workers` on each host.
    """
    working = hosts if first_host_works else hosts[1:]
    if any(gpus := [len(usable_gpus(host, settings)) for host in working]):
        # A host without a GPU still gets a worker, for the tasks that need none.
        workers = [max(count, 1) for count in gpus]
    elif all_cpu_workers:
        workers = [len(range(n, all_cpu_workers, len(working))) for n in range(len(working))]
    else:
        workers = [cpu_workers or max(1, _cpu_workers(host, settings)) for host in working]
    workers = workers if first_host_works else [0, *workers]
    bounds = itertools.accumulate((1 + count for count in workers), initial=0)
    ranges = [range(*pair) for pair in itertools.pairwise(bounds)]
    surveys = [[replace(h, pe=pe) for pe in pes] for h, pes in zip(hosts, ranges, strict=True)]
    try:
        check_choice(surveys, settings)  # Now, and not after the script's imports.
    except ConfigError as error:
        jobs = [
            host.environment for host in hosts if visible_devices.in_slurm_job(host.environment)
        ]
        if (
            jobs
            and not settings.use_all_gpus
            and not any(map(visible_devices.slurm_gave_gpus, jobs))
        ):
            raise ConfigError(f"{error} To get GPUs:\n{steps.request(jobs[0])}") from None
        raise
    return Layout(surveys, settings)


def _cpu_workers(host: Survey, settings: Settings) -> int:
    cpus = int(settings.host_cpus or min(len(host.cores), host.cpus))
    granted = settings.host_cpus or visible_devices.in_slurm_job(host.environment)
    return cpus if granted else min(cpus, _MOST_CPU_WORKERS)
