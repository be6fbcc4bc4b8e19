"""Reserves the first PE of each host, and binds the others one-to-one to its GPUs."""

from collections.abc import Sequence
from dataclasses import replace

from ...base.errors import ConfigError
from ...base.model.cluster import Cluster, Device, Gpu, Host, Survey
from ...base.settings.fields import Settings
from ...base.text import counted
from . import launch_checks
from .core_shares import share_cores
from .gpu_choice import check_choice, usable_gpus
from .visible_devices import cuda_name, slurm_gave_gpus


def bind(
    surveys_by_host: Sequence[Sequence[Survey]],
    settings: Settings,
    script: str = "app.py",
    *,
    expect_surplus_pes: bool = False,
) -> tuple[Cluster, list[str]]:
    """Return the cluster that these PEs make, and notices for the user.

    Each host's surveys start with that of its reserved PE. Raises ConfigError if nothing can run.
    With `expect_surplus_pes`, PEs that get no GPU are intended, and cause no notice.
    """
    hosts = [_HostView(surveys, settings) for surveys in surveys_by_host]
    right_pes = (max(len(host.gpus) for host in hosts) + 1) * len(hosts)
    notices = launch_checks.check(surveys_by_host, right_pes, script)
    notices += check_choice(surveys_by_host, settings)
    any_gpu = any(host.gpus for host in hosts)
    cluster = Cluster(tuple(host.bind(any_gpu) for host in hosts))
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
    surplus = sum(len(host.worker_pes) - len(host.devices) for host in cluster.hosts)
    if surplus and not idle and not expect_surplus_pes:
        notices.append(f"{counted(surplus, 'PE')} without a GPU will stay idle.")
    return cluster, notices


class _HostView:
    """Combines the surveys of a host's PEs, each of which may see other GPUs."""

    def __init__(self, surveys: Sequence[Survey], settings: Settings) -> None:
        self.surveys = surveys
        self.settings = settings
        self.name = surveys[0].host
        self.seen = {survey.pe: usable_gpus(survey, settings) for survey in surveys}
        gpus = list({gpu.uuid: gpu for seen in self.seen.values() for gpu in seen}.values())
        links = {gpu.uuid: gpu.links for gpu in surveys[0].gpus}  # Only that PE asks for them.
        gpus = [replace(gpu, links=links.get(gpu.uuid, {})) for gpu in gpus]
        if len({gpu.label for gpu in gpus}) < len(gpus):
            # Under a device cgroup for each PE, every one of them calls its GPU number 0.
            by_bus = sorted(gpus, key=lambda gpu: gpu.bus_id)
            gpus = [replace(gpu, index=index) for index, gpu in enumerate(by_bus)]
        self.gpus = {gpu.uuid: gpu for gpu in gpus}
        self.gpu_ids = {gpu.uuid: f"{self.name}:{gpu.label}" for gpu in gpus}

    def bind(self, any_gpu: bool) -> Host:
        """Give each worker a GPU, or make it a CPU worker if no host has any GPU."""
        agent, *workers = self.surveys
        cores = sorted(frozenset().union(*(survey.cores for survey in self.surveys)))
        if any_gpu:
            uuids = _match_pes_to_gpus({survey.pe: self.seen[survey.pe] for survey in workers})
            devices = [self._device(s, self.gpus[uuids[s.pe]]) for s in workers if s.pe in uuids]
        else:
            devices = [
                Device(f"{self.name}:cpu{number}", self.name, survey.pe, None)
                for number, survey in enumerate(workers)
            ]
        places = {cpu: place for s in self.surveys for cpu, place in s.cpu_places.items()}
        shares = share_cores(cores, places, [d.gpu.near_cores if d.gpu else () for d in devices])
        return Host(
            self.name,
            agent.pe,
            tuple(survey.pe for survey in workers),
            tuple(replace(d, cores=share) for d, share in zip(devices, shares, strict=True)),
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


def _match_pes_to_gpus(choices: dict[int, list[Gpu]]) -> dict[int, str]:
    """Give each PE the UUID of a free GPU that it sees. Those that see the fewest choose first."""
    holders: dict[str, int] = {}
    for pe in sorted(choices, key=lambda pe: len(choices[pe])):
        if free := [gpu.uuid for gpu in choices[pe] if gpu.uuid not in holders]:
            holders[free[0]] = pe
    return {pe: uuid for uuid, pe in holders.items()}
