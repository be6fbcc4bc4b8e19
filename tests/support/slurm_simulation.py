"""The simulation of a pool with allocations, with a pretend SLURM.

A test takes each job through its steps, or sets `queue_seconds` and lets `play` do that.
"""

from dataclasses import dataclass, replace
from itertools import count
from math import inf

from charm_gpusched.base.model.cluster import Cluster, Host
from charm_gpusched.base.model.slurm_jobs import SlurmEnd, SlurmEnded, SlurmGranted, SlurmQueued
from charm_gpusched.hosts.binding.bind import bind
from charm_gpusched.scheduler import messages as m
from charm_gpusched.scheduler.engine import Engine

from .simulation import GIB, surveys
from .timed_simulation import TimedSimulation

LOGIN_NODE = Cluster((Host("login", 0, (), (), (0,), 1, GIB),))


def hosts_of_job(number, layout, settings, first_pe):
    """The hosts that a gateway brings, with names and PEs that no other job has."""
    bound, _ = bind(surveys({f"{node}@{number}": n for node, n in layout.items()}), settings)
    return [
        replace(
            host,
            agent_pe=first_pe + host.agent_pe,
            worker_pes=tuple(first_pe + pe for pe in host.worker_pes),
            devices=tuple(replace(device, pe=first_pe + device.pe) for device in host.devices),
        )
        for host in bound.hosts
    ]


@dataclass
class PretendJob:
    is_queued: bool = False
    is_granted: bool = False
    hosts: tuple = ()
    started: float = inf
    is_released: bool = False

    @property
    def pes(self):
        return [pe for host in self.hosts for pe in host.pes]


class SlurmSimulation(TimedSimulation):
    """Allocation n is SLURM's job n, and its hosts are named like `a@n`."""

    def __init__(self, most, layout=None, limit=inf, load_seconds=0, **settings):
        super().__init__({"unused": 1}, load_seconds, **settings)
        self.engine = Engine(LOGIN_NODE, self.settings, 0, allocations=most)
        self.cluster, self.most = LOGIN_NODE, most
        self.layout, self.limit = layout or {"a": 1}, limit
        self.queue_seconds = None
        self.jobs = {}
        """The jobs that have been asked for and have not ended, by number."""
        self.asked = []
        """The time of each request."""
        self.granted_seconds = 0
        """The time that the GPUs of the ended jobs were the pool's, from each job's start."""
        self.shapes = []
        """The hosts of each job that has joined."""
        self.saved = {}
        """By (job, index): the digest of the task's directory."""
        self._first_pes = count(100, 100)

    def queue(self, number, reason="Priority"):
        self.jobs[number].is_queued = True
        self.tell(m.AllocationNews(number, SlurmQueued(str(number), reason)))

    def grant(self, number, limit=None):
        self.jobs[number].is_granted = True
        self.tell(m.AllocationNews(number, SlurmGranted(str(number), limit or self.limit)))

    def join(self, number, layout=None):
        hosts = hosts_of_job(number, layout or self.layout, self.settings, next(self._first_pes))
        self.jobs[number].hosts = hosts
        self.shapes.append(hosts)
        self.tell(m.HostsJoined(number, hosts))

    def begin(self, number):
        self.jobs[number].started = self.now
        self.tell(m.AllocationStarted(number))

    def start(self, number, layout=None, limit=None):
        """Take a job all the way from the queue to its first tasks."""
        self.grant(number, limit)
        self.join(number, layout)
        self.begin(number)
        self.settle()

    def kill(self, number):
        """End a job's processes, of which the scheduler hears before it is told why."""
        for host in self.jobs[number].hosts:
            if pes := [pe for pe in host.pes if pe not in self.lost]:
                self.lose(*pes)

    def end(self, number, how, message=None):
        self.kill(number)
        job = self.jobs.pop(number)
        unheard = [event for event in self.events["watchdog"] if event.pes[0] in job.pes]
        for event in unheard:
            self.events["watchdog"].remove(event)
        for pe in job.pes:
            del self.commands[pe], self.events[pe]
        gpus = sum(len(host.devices) for host in job.hosts)
        self.granted_seconds += gpus * max(0, self.now - job.started)
        message = message or f"SLURM job {number} has ended: {how.value}."
        self.tell(m.AllocationNews(number, SlurmEnded(how, message)))

    def pass_time(self, seconds):
        """Tick once a second, deliver all messages, and end the jobs that are released."""
        for _ in range(seconds):
            self.wait(1)
            self.settle()
            for number in [number for number, job in self.jobs.items() if job.is_released]:
                self.end(number, SlurmEnd.RELEASED)

    def states(self):
        return {row["allocation"]: row["state"] for row in self.status()["allocations"]["jobs"]}

    def status(self):
        return self.engine.status(self.now)

    def _carry_out(self, out):
        hosts = [host for job in self.jobs.values() for host in job.hosts]
        self.cluster = Cluster((*LOGIN_NODE.hosts, *hosts))
        for pe, _ in out.for_workers:
            job = self.jobs.get(int(self.cluster.host_of(pe).name.partition("@")[2]))
            assert job and job.started < inf, "a command went to a job that does not run"
        super()._carry_out(out)
        for command in out.for_slurm:
            if isinstance(command, m.RequestAllocation):
                self._on_request(command.allocation)
            else:
                self._on_release(command.allocation)
        for job, task, _ in out.for_storage:
            self.events["driver"].append(
                m.DirectoryRead(job, task, self.saved.get((job, task), ""))
            )

    def _on_request(self, number):
        self.asked.append(self.now)
        assert number == len(self.asked)
        assert self.status()["tasks"]["queued"], "a job was asked for though no task waits"
        self.jobs[number] = PretendJob()
        assert len(self.jobs) <= self.most, "more jobs than the cap"
        assert sum(j.started == inf and not j.is_released for j in self.jobs.values()) <= 4, "flood"
        if self.queue_seconds is not None:
            self._later(0, number, self.queue)
            self._later(self.queue_seconds, number, self.start)
            self._later(self.queue_seconds + self.limit, number, self.end, SlurmEnd.TIME_LIMIT)

    def _on_release(self, number):
        job = self.jobs[number]
        assert not job.is_released, "a job was released twice"
        job.is_released = True
        living = set(job.pes) - self.lost
        assert not any(p.tasks for p in self.processes.values() if p.pe in living), "it was busy"
        if any(device.pe in living for host in job.hosts for device in host.devices):
            assert not any(holders & living for _, holders in self.deliveries), "it kept a result"
        if self.queue_seconds is not None:
            self._later(0.5, number, self.end, SlurmEnd.RELEASED)

    def _later(self, seconds, number, step, *arguments):
        def take_step():
            if number in self.jobs:
                step(number, *arguments)

        self._at(self.now + seconds, None, take_step)
