"""The scheduler with pretend workers, whose every step a test (or chance) decides.

Commands and events wait in per-PE queues, so they cross on the wire as real ones do. The
invariants are checked against what the pretend workers see, not against the scheduler's own books.
"""

import sys
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from itertools import count

from charm_gpusched.base.model.attempts import Cause, Failure, RunnerSpec
from charm_gpusched.base.model.cluster import Gpu, Survey
from charm_gpusched.base.settings.fields import Settings
from charm_gpusched.hosts.binding.bind import bind
from charm_gpusched.scheduler import messages as m
from charm_gpusched.scheduler.engine import Engine
from charm_gpusched.scheduler.resources import Resources

GIB = 2**30


def gpus(host, count, **traits):
    traits = {"memory": 16 * GIB, **traits}
    return tuple(Gpu(index, f"GPU-{host}-{index}", **traits) for index in range(count))


def surveys(layout, cores=8, memory=64 * GIB, **traits):
    """One PE more than GPUs on each host. `layout` maps a host to its GPUs, or to their number."""
    hosts, pe = [], 0
    for host, cards in layout.items():
        cards = gpus(host, cards) if isinstance(cards, int) else tuple(cards)
        seen = {"cores": frozenset(range(cores)), "cpus": cores, "memory": memory, **traits}
        hosts.append([Survey(pe + n, host, cards, **seen) for n in range(max(len(cards), 1) + 1)])
        pe += len(hosts[-1])
    return hosts


def steps_in_the_scheduler(action):
    """Lines executed: a measure of cost that, unlike time, is the same in every run."""
    steps = count()

    def trace(frame, *_):
        next(steps)
        return trace

    sys.settrace(lambda frame, *_: trace if "/scheduler/" in frame.f_code.co_filename else None)
    try:
        action()
    finally:
        sys.settrace(None)
    return next(steps)


@dataclass
class Process:
    pe: int
    spec: RunnerSpec
    job: int = 0
    tasks: deque = field(default_factory=deque)
    dying: bool = False
    offered: bool = False
    suspended: bool = False
    has_lent: bool = False
    tasks_run: int = 0
    is_spare: bool = False
    is_ready: bool = False


class Simulation:
    def __init__(self, layout, cores=8, memory=64 * GIB, **settings):
        self.settings = Settings(**settings)
        self.cluster, _ = bind(surveys(layout, cores, memory), self.settings)
        self.engine = Engine(self.cluster, self.settings, 0)
        self.now = 0.0
        self.processes: dict[int, Process] = {}
        self.commands = defaultdict(deque)
        self.events = defaultdict(deque)
        self.requests = {}
        self.outcomes = {}
        """By (job, index): a result, or a Failure."""
        self.starts = []
        """(job, index, attempt, devices), in the order in which tasks began."""
        self.notices, self.answers, self.log = [], [], []
        self.specs = {}
        self.open_jobs = set()
        self.out_of_service = set()
        self.quarantines = 0
        self.most_processes = float("inf")
        self.start_up = {"seconds": 3, "memory": GIB, "is_on_gpu": False}
        """What each runner reports of its start."""
        self.lost = set()
        """PEs that have died, which the scheduler may not know yet."""
        self.deliveries = deque()
        """Large results that the caller has heard of, and has yet to fetch."""
        self._holders = defaultdict(set)
        self._places, self._sizes = {}, {}

    # The caller's side.

    def submit(self, count, request=None, priority=0, **spec):
        """A closed job of `count` tasks. `request` may be a function of the index."""
        job = self.open(total=count, **spec)
        self.add(job, count, request, priority=priority)
        self.close(job)
        return job

    def open(self, retries=0, **spec):
        job = len(self.specs) + 1
        self.specs[job] = m.JobSpec(function_name=f"job{job}", retries=retries, **spec)
        self.open_jobs.add(job)
        self._sizes[job] = 0
        self.tell(m.JobOpened(job, self.specs[job]))
        return job

    def add(self, job, count, request=None, size=4, priority=0):
        events = []
        for index in range(self._sizes[job], self._sizes[job] + count):
            wanted = request(index) if callable(request) else request or Resources()
            self.requests[job, index] = wanted
            columns = [index], [b"item"], [size], [f"item {index}"]
            events.append(m.TasksSubmitted(job, wanted, *columns, priority))
        self._sizes[job] += count
        self.tell(*events)

    def close(self, job):
        self.open_jobs.discard(job)
        self.tell(m.JobClosed(job))

    def control(self, verb, target, graceful=False, priority=0):
        self.tell(m.ControlRequest(len(self.answers), verb, target, graceful, priority))

    def wait(self, seconds):
        self.now += seconds
        self.tell(m.Tick())

    def tell(self, *events):
        self._carry_out(self.engine.handle(events, self.now))

    def _carry_out(self, out):
        self._note_gpu_states(out.log)
        for pe, command in out.for_workers:
            if isinstance(command, m.StartRunner):
                self._places[command.runner] = command.spec.place.devices
            if isinstance(command, m.StartRunner | m.RunTasks) and pe not in self.lost:
                closed = self.out_of_service.intersection(self._places[command.runner])
                assert not closed, "work was sent to a drained or quarantined GPU"
            if pe not in self.lost:
                self.commands[pe].append(command)
        for outcome in out.for_callers:
            if isinstance(outcome, m.AskCallersGpus):
                self.answers.append(outcome)
                continue
            if isinstance(outcome, m.DeliverResults) and outcome.wants_receipt:
                holders = set().union(
                    *(self._holders.pop((outcome.job, i)) for i in outcome.indices)
                )
                self.deliveries.append((outcome, holders))
                continue
            if isinstance(outcome, m.DeliverResults):
                ended = dict(zip(outcome.indices, outcome.values, strict=True))
            elif isinstance(outcome, m.FailTask):
                ended = {outcome.task: outcome.failure}
            else:
                self.open_jobs.discard(outcome.job)
                self.deliveries = deque(d for d in self.deliveries if d[0].job != outcome.job)
                ended = {i: outcome.failure for j, i in self.unfinished() if j == outcome.job}
            self._end(outcome.job, ended)
        self.log += out.log
        self.notices += out.notices
        self.answers += out.answers

    def fetch(self):
        delivery, holders = self.deliveries.popleft()
        if holders & self.lost:
            self.tell(m.ResultsLost(delivery.job, delivery.indices))
        else:
            self._end(delivery.job, dict(zip(delivery.indices, delivery.values, strict=True)))
            self.tell(m.ResultsReceived(delivery.job, delivery.indices))

    def _end(self, job, values):
        for index, value in values.items():
            assert (job, index) not in self.outcomes, "a task ended twice"
            self.outcomes[job, index] = value

    def unfinished(self):
        return [task for task in self.requests if task not in self.outcomes]

    # The wire.

    def deliver_command(self, pe):
        command = self.commands[pe].popleft()
        runner = command.runner
        if isinstance(command, m.StartRunner):
            if len(self.processes) >= self.most_processes:
                self.events[pe].append(m.NoRoomForRunner(runner, Failure(Cause.SETUP, "no room")))
                return
            self.processes[runner] = Process(pe, command.spec, is_spare=command.is_spare)
        process = self.processes.get(runner)
        if process is None or process.dying:
            return
        if isinstance(command, m.LoadJob):
            process.job = command.job
            if command.initializes_at_once:
                self._load(runner, process)
        elif isinstance(command, m.ActivateSpare):
            process.is_spare = False
        elif isinstance(command, m.ResumeTask):
            process.suspended = False
        elif isinstance(command, m.RunTasks):
            assert not process.is_spare, "a spare was given a task"
            self._load(runner, process)
            was_idle = not process.tasks
            process.tasks += command.tasks
            if was_idle:
                self._begin(process)
        elif isinstance(command, m.StopRunner) or (
            isinstance(command, m.EvictTasks)
            and process.spec.isolate
            and process.tasks
            and process.tasks[0][0] in command.indices
        ):
            process.dying = True
        elif isinstance(command, m.RecallTasks | m.EvictTasks) and process.spec.isolate:
            self.give_back(runner)
        self.check()

    def deliver_event(self, pe):
        self.tell(self.events[pe].popleft())

    def settle(self, exits=True):
        """Deliver everything, and let stopped runners go, but end no task."""
        while steps := self.wire_steps() + (self.exit_steps() if exits else []):
            steps[0]()

    def wire_steps(self):
        waiting = [r for r, p in self.processes.items() if p.spec.rank and not p.offered]
        return [
            *(lambda pe=pe: self.deliver_command(pe) for pe, q in self.commands.items() if q),
            *(lambda pe=pe: self.deliver_event(pe) for pe, q in self.events.items() if q),
            *(lambda runner=runner: self._offer(runner) for runner in waiting),
            *([self.fetch] if self.deliveries else []),
        ]

    def exit_steps(self):
        return [lambda r=r: self.exit(r) for r, process in self.processes.items() if process.dying]

    # The workers' side.

    def running(self):
        """The runner of each running task, by (job, index). For a group, that of its last rank."""
        return {(p.job, p.tasks[0][0]): runner for runner, p in self.busy().items()}

    def busy(self):
        return {r: p for r, p in self.processes.items() if p.tasks and not (p.dying or p.suspended)}

    def spares(self):
        return {r: p for r, p in self.processes.items() if p.is_spare and not p.dying}

    def devices_of(self, job, index):
        return self.processes[self.running()[job, index]].spec.place.devices

    def finish(self, runner, seconds=1.0, large=False):
        process = self.processes[runner]
        index = process.tasks.popleft()[0]
        process.tasks_run += 1
        task = process.job, index
        if large:
            self._holders[task].add(process.pe)
        self._report(runner, m.TasksFinished(runner, [index], [task], [0], [seconds], large))
        self._begin(process)

    def fail(self, runner, cause):
        process = self.processes[runner]
        failure = Failure(cause, cause.name)
        process.tasks_run += 1
        self._report(runner, m.TaskFailed(runner, process.tasks.popleft()[0], failure, 0, 1))
        if cause.spoils_runner:
            process.tasks.clear()
            process.dying = True
        self._begin(process)

    def exit(self, runner, cause=None):
        process = self.processes[runner]
        index = process.tasks[0][0] if process.tasks else None
        cause = None if process.is_spare else cause
        self._report(
            runner,
            m.RunnerExited(runner, index, None if cause is None else Failure(cause, cause.name)),
        )
        del self.processes[runner]

    def lose(self, *pes):
        """They die with what is on their wires. The scheduler hears of it as of any other event."""
        self.lost.update(pes)
        self.processes = {r: p for r, p in self.processes.items() if p.pe not in pes}
        for pe in pes:
            self.commands[pe].clear()
            self.events[pe].clear()
        is_whole = set(self.cluster.host_of(pes[0]).pes) <= self.lost
        self.events["watchdog"].append(m.PesGone(pes, "it was unplugged", is_whole))

    def suspend(self, runner):
        self.processes[runner].suspended = self.processes[runner].has_lent = True
        self._report(runner, m.TaskSuspended(runner))

    def wake(self, runner):
        self._report(runner, m.TaskWoken(runner))

    def give_back(self, runner):
        tasks = self.processes[runner].tasks
        behind = [tasks.pop()[0] for _ in range(len(tasks) - 1)]
        self._report(runner, m.TasksReturned(runner, behind[::-1]))

    def run(self, behaviour=None, seconds=1.0, rounds=10_000):
        """Round by round, end every running task. `behaviour(job, index, attempt, devices)` may
        give the cause of its failure."""
        for _ in range(rounds):
            self.settle()
            if not self.busy():
                return
            self.now += seconds
            for runner, process in self.busy().items():
                index, attempt, _ = process.tasks[0]
                place = process.spec.place
                cause = behaviour(process.job, index, attempt, place.devices) if behaviour else None
                if cause is None:
                    self.finish(runner, seconds)
                elif cause in (Cause.CRASH, Cause.TIMEOUT):
                    self.exit(runner, cause)
                else:
                    self.fail(runner, cause)
        self.settle()

    def check(self):
        """No GPU has two owners, idle and dying ones included, and no budget is overdrawn."""
        owned, used, gpu_bytes, cpus, memory = (Counter() for _ in range(5))
        running = defaultdict(set)
        for process in self.processes.values():
            place = process.spec.place
            # A task that has lent its GPU keeps its process there, beside those it lent it to.
            is_owner = not process.has_lent and not process.is_spare
            owned.update(dict.fromkeys(place.devices, process.spec.gpu_fraction * is_owner))
            if process.tasks and not process.suspended:
                request = self.requests[process.job, process.tasks[0][0]]
                bundle = request.bundles[process.spec.rank.rank if process.spec.rank else 0]
                used.update(dict.fromkeys(place.devices, process.spec.gpu_fraction))
                gpu_bytes.update(dict.fromkeys(place.devices, bundle.gpu_bytes))
                cpus[place.host] += bundle.cpus or (0 if bundle.cards else 1)
                memory[place.host] += bundle.host_bytes
                running[process.job].add(process.tasks[0][0])
        assert max([0, *owned.values(), *used.values()]) <= 1 + 1e-9, "a GPU has two owners"
        for device in self.cluster.devices:
            assert gpu_bytes[device.id] <= (device.gpu.memory if device.gpu else 0), "GPU bytes"
        for host in self.cluster.hosts:
            assert cpus[host.name] <= host.cpus + 1e-9, "CPUs are over-booked"
            assert memory[host.name] <= host.memory, "host memory is over-booked"
        for job, indices in running.items():
            assert len(indices) <= (self.specs[job].ncores or len(indices)), "ncores is exceeded"

    def _note_gpu_states(self, log):
        for entry in log:
            if entry["event"] == "gpu":
                self.out_of_service.discard(entry["gpu"])
                if entry["state"] in ("drained", "quarantined", "lost"):
                    self.out_of_service.add(entry["gpu"])
                self.quarantines += entry["state"] == "quarantined"

    def _load(self, runner, process):
        if not process.is_ready:
            process.is_ready = True
            if process.spec.isolate:
                self._report(runner, m.RunnerReady(runner, **self.start_up))
            self._initialize(runner)

    def _initialize(self, runner):
        self._report(runner, m.RunnerLoaded(runner, 0))

    def _begin(self, process):
        if process.tasks:
            self.starts.append((process.job, *process.tasks[0][:2], process.spec.place.devices))

    def _offer(self, runner):
        self.processes[runner].offered = True
        self._report(runner, m.RankReady(runner, "here"))

    def _report(self, runner, event):
        self.events[self.processes[runner].pe].append(event)
