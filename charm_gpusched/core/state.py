"""All that the core knows, shared by its parts."""

from .cluster import Cluster
from .health import GpuHealth, HostHealth
from .jobs import Job
from .ledger import Ledger
from .messages import Commands
from .runners import Fleet
from .settings import Settings


class State:
    def __init__(self, cluster: Cluster, settings: Settings, now: float) -> None:
        self.settings = settings
        self.started = self.now = now
        self.gpus = {d.id: GpuHealth(d, settings.min_free_percent) for d in cluster.devices}
        self.hosts = {host.name: HostHealth() for host in cluster.hosts}
        self.live = Ledger(cluster, self.gpus, self.hosts)
        self.empty = Ledger(cluster, self.gpus)
        self.hopeful = Ledger(cluster, self.gpus, hopeful=True)
        self.fleet = Fleet(self.live, Commands())
        self.jobs: dict[int, Job] = {}
        self.done = self.restored = self.failed = self.retries = 0
        self.crowded: set[str] = set()
        """Hosts with a crowd limit, which lasts until a job ends."""
        self.needs_pass = False
        """Whether something happened that may let a waiting task start."""

    @property
    def out(self) -> Commands:
        return self.fleet.out

    def take_commands(self) -> Commands:
        commands, self.fleet.out = self.fleet.out, Commands()
        return commands
