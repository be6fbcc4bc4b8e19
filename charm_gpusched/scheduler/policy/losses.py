"""What follows when PEs are lost: their GPUs leave the pool, and their tasks run again."""

from collections.abc import Sequence

from ...base.model.attempts import Cause, Failure, Place
from ...base.model.cluster import Cluster, Host
from ...base.text import counted
from ..messages import Commands, PesGone, ResultsLost, RunnerExited
from ..state.health import Health
from ..state.jobs import Jobs
from ..state.ledger import Ledgers
from ..state.runner_records import Runner
from ..state.runners import Runners
from ..state.states import RunnerState
from ..state.tasks import Job, Task
from .outcomes import Outcomes

MOST_LOSSES = 3
"""A task that has been on so many lost workers may well be what kills them."""


class Losses:
    """It keeps no state: it asks the owners to change theirs."""

    def __init__(
        self,
        cluster: Cluster,
        jobs: Jobs,
        runners: Runners,
        health: Health,
        ledgers: Ledgers,
        outcomes: Outcomes,
        out: Commands,
    ) -> None:
        self._cluster = cluster
        self._jobs = jobs
        self._runners = runners
        self._health = health
        self._ledgers = ledgers
        self._outcomes = outcomes
        self._out = out

    def on_lost(self, event: PesGone, now: float) -> None:
        host, pes = self._cluster.host_of(event.pes[0]), set(event.pes)
        what = describe_loss(host, event)
        gpus = self._health.lose(host, event.pes, what)
        self._ledgers.remove_workers(host.name, pes)
        runners = [runner for runner in self._runners.on_host(host.name) if runner.worker in pes]
        tasks = {id(task) for runner in runners for task in runner.tasks.values()}
        again = f", and runs {counted(len(tasks), 'task')} again" if tasks else ""
        left = sum(not gpu.is_lost for gpu in self._health.gpus.values())
        rest = f"The run goes on with {counted(left, 'worker')}{again}"
        self._out.notices.append(f"{what}. {rest if left else 'No worker is left'}.")
        for runner in runners:
            self._remove(runner, what, event.time, now)
        for gpu in gpus:  # Another worker may be using this one's GPU, beside its own.
            self._outcomes.clear_gpu(gpu, graceful=True)

    def on_not_received(self, job: Job, event: ResultsLost, now: float) -> None:
        for task in self._jobs.take_back_results(job, event.indices):
            if not self._fail_if_lost_too_often(job, task, None, "Its result was lost too", now):
                self._jobs.restart(job, task, now)

    def _remove(self, runner: Runner, what: str, time: float, now: float) -> None:
        queue, gang = runner.queue, runner.gang
        if queue is None or not runner.has_process:
            self._runners.interrupt(runner, what)
            if runner.has_process:  # The engine sees to those that were never started.
                self._runners.remove(runner, now)
            return
        job, first = queue.job, runner.first_task
        if first and runner.has_begun:
            ended = RunnerExited(runner.id, start=time - (now - runner.since), end=time)
            self._outcomes.log_attempt(runner, first, ended, "lost", Failure(Cause.CRASH, what))
        if gang:
            is_news = self._runners.note_rank_loss(runner, what)
            self._runners.remove(runner, now)
            if is_news:
                self._fail_if_lost_too_often(job, gang.task, runner.place, what, now)
            self._outcomes.rank_exited(job, runner, gang, now)
            return
        was_running = runner.state is not RunnerState.STOPPING
        tasks: Sequence[Task] = self._runners.remove(runner, now)
        for task in reversed(tasks):  # Any of them may have begun.
            if not (
                was_running and self._fail_if_lost_too_often(job, task, runner.place, what, now)
            ):
                self._jobs.restart(job, task, now)

    def _fail_if_lost_too_often(
        self, job: Job, task: Task, place: Place | None, what: str, now: float
    ) -> bool:
        if task.has_ended:
            return True
        # One at a time from now on, so that a task which kills workers takes no others with it.
        self._jobs.count_loss(task, task.demand.hints._replace(unbatched=True))
        if task.losses < MOST_LOSSES:
            return False
        message = f"it has been on {MOST_LOSSES} workers that were lost, and may be why. {what}"
        self._outcomes.fail(job, task, Failure(Cause.CRASH, message, place=place), now)
        return True


def describe_loss(host: Host, event: PesGone) -> str:
    if event.is_whole_host:
        return f"Host {host.name} is lost: {event.reason}"
    roles = {device.pe: device.id for device in host.devices} | {host.agent_pe: "the agent"}
    names = ", ".join(f"{pe} ({roles.get(pe, 'spare')})" for pe in event.pes)
    many = len(event.pes) > 1
    return f"PE{'s' * many} {names} on {host.name} {'are' if many else 'is'} lost: {event.reason}"
