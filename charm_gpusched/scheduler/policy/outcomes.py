"""What follows when an attempt ends, well or badly, or its runner does."""

from dataclasses import replace

from ...base.model.attempts import Cause, Failure
from ...base.text import counted, printable
from ..messages import Commands, RunnerExited, TaskFailed, TasksFinished, TasksReturned
from ..placement.dispatch import Dispatcher
from ..placement.fitting import place, why_never
from ..resources import Resources
from ..state import trials
from ..state.health import FAULTS_TO_ACT_ON, GpuHealth, Health
from ..state.jobs import EARLY_FAILURES, Jobs
from ..state.ledger import Ledgers, RetryHints
from ..state.runner_records import Gang, Runner
from ..state.runners import Runners
from ..state.setups import DELAYS
from ..state.states import RunnerState, TaskState
from ..state.tasks import Job, Task, TaskQueue
from .retries import Retry, failed_at_once, plan_cross_check, plan_retry

_MAY_BE_THE_GPUS_FAULT = (Cause.ERROR, Cause.RETRY_ON, Cause.CRASH, Cause.BROKEN_CONTEXT)
_FAILS_ALONE = f"{FAULTS_TO_ACT_ON} tasks in a row failed on it and not elsewhere"


class Outcomes:
    """It keeps no state: it asks the owners to change theirs."""

    def __init__(
        self,
        jobs: Jobs,
        runners: Runners,
        health: Health,
        ledgers: Ledgers,
        dispatcher: Dispatcher,
        out: Commands,
    ) -> None:
        self._jobs = jobs
        self._runners = runners
        self._health = health
        self._ledgers = ledgers
        self._dispatcher = dispatcher
        self._out = out

    def on_finished(self, event: TasksFinished, now: float) -> None:
        runner = self._runners[event.runner]
        job, place = _job_of(runner), runner.place
        seconds = sum(event.ends) - sum(event.starts)
        self._jobs.note_setup_worked(job, place.host, not runner.tasks_run)
        self._health.note_work(place.devices, seconds * runner.spec.gpu_fraction, succeeded=True)
        tasks = self._runners.take_ended(runner, event.indices, seconds, now)
        self._jobs.note_duration(job, seconds / len(tasks))
        self._out.log.append(
            {
                "event": "ran",
                "job": job.id,
                "host": place.host,
                "gpus": place.devices,
                "indices": event.indices,
                "starts": event.starts,
                "ends": event.ends,
            }
        )
        if labelled := trials.worth_a_label(tasks, event, seconds):
            self._out.log.append(trials.labels_event(job, labelled))
        values, are_kept = event.values, event.keeps_values
        if gang := runner.gang:
            by_rank = self._runners.note_rank_result(runner, values[0], are_kept, now)
            if by_rank is None:
                return
            values, place, are_kept = [by_rank], gang.runners[0].place, gang.keeps_values
        was_first = runner.tasks_run - runner.tasks_run_before_job == len(tasks)
        job.pace.note(job.tasks_run, len(tasks), now - seconds, was_first)
        self._jobs.finish(job, tasks, values, place, are_kept)
        for task in tasks:
            if task.attempt and task.state in (TaskState.DONE, TaskState.DELIVERING):
                self._blame_earlier_gpus(job, task, now)
        self._dispatcher.refill(runner, now)

    def on_failed(self, event: TaskFailed, now: float) -> None:
        runner = self._runners[event.runner]
        seconds, cause = event.end - event.start, event.failure.cause
        task = self._take_failed(runner, event.task, seconds, cause, now)
        if event.failure.cause.spoils_runner:
            self._runners.stop(runner)
        self._attempt_failed(runner, task, event.failure, event, now)
        self._dispatcher.refill(runner, now)

    def on_returned(self, event: TasksReturned, now: float) -> None:
        if event.indices:
            runner = self._runners[event.runner]
            tasks = self._runners.take_returned(runner, event.indices)
            self._jobs.requeue(_job_of(runner), tasks, now)
            self._dispatcher.refill(runner, now)

    def on_exited(self, event: RunnerExited, now: float) -> None:
        runner = self._runners[event.runner]
        self._health.note_exit(runner.place.devices, now)
        has_given_up = not runner.tasks_run and runner.state is not RunnerState.STOPPING
        if runner.started_ahead_for and has_given_up:
            # Its imports have failed or taken GPU memory, perhaps as they came too early.
            self._jobs.note_spare_failed(runner.started_ahead_for)
        if runner.queue is None:
            self._runners.remove(runner, now)
            return
        job, index, first = runner.queue.job, event.task, runner.first_task
        if index is None and event.failure and first and (runner.gang or not runner.tasks_run):
            index = first.index  # Or a runner that dies as it starts would be replaced for ever.
        if index is not None:
            cause = event.failure.cause if event.failure else Cause.CANCELLED
            task = self._take_failed(runner, index, event.end - event.start, cause, now)
            if event.failure:
                self._attempt_failed(runner, task, event.failure, event, now)
            else:
                self.log_attempt(runner, task, event, "interrupted")
                if runner.gang is None:
                    self._jobs.restart(job, task, now)
        unstarted = self._runners.remove(runner, now)
        if runner.gang:
            self.rank_exited(job, runner, runner.gang, now)
        else:
            self._jobs.requeue(job, unstarted, now)

    def reject(self, job: Job, index: int, failure: Failure) -> None:
        self._jobs.add_failed(job, index, failure)
        self._give_up_if_failing(job)

    def cancel(self, job: Job, task: Task, now: float) -> list[Runner]:
        """Gives the runners that have yet to let go of it."""
        holders = []
        if task.state is TaskState.ASSIGNED:
            holders = [
                runner
                for runner in self._runners.of_job(job)
                if task.index in runner.tasks
                or (runner.gang and runner.gang.task is task and not runner.gang.is_complete)
            ]
            self._runners.evict(holders[0], [task.index])
        failure = Failure(Cause.CANCELLED, "the task was cancelled", trial=trials.describe(task))
        self._jobs.fail(job, task, failure, now)
        return holders

    def abort(self, job: Job, failure: Failure) -> None:
        if self._jobs.get(job.id):
            self._jobs.abort(job, failure)
            for runner in self._runners.of_job(job):
                self._runners.evict(runner, list(runner.tasks))

    def refuse_if_impossible(self, queue: TaskQueue, now: float) -> None:
        """Fail the tasks of a queue that could not run even if every drain were lifted."""
        reason = queue.tasks and why_never(self._ledgers.at_best, queue.demand.request)
        if not reason:
            self._refuse_if_left_out(queue, now)
            return
        if all(gpu.is_broken for gpu in self._health.gpus.values()):
            self.abort(queue.job, Failure(Cause.UNSCHEDULABLE, f"No GPU is left. {reason}"))
        while queue.tasks:
            task = queue.tasks[queue.first_index]
            self.fail(queue.job, task, Failure(Cause.UNSCHEDULABLE, reason), now)

    def clear_gpu(self, gpu: GpuHealth, graceful: bool) -> None:
        """Get every runner off a GPU. Their tasks run again elsewhere, at no cost."""
        name = gpu.device.id
        for runner in self._runners.on_device(name):
            if runner.queue and runner.has_begun and (graceful or not runner.isolated):
                self._runners.recall(runner)  # It is stopped when its task has ended.
            else:
                self._runners.interrupt(runner, f"{name} was {gpu.state.value}")

    def quarantine(self, gpu: GpuHealth, fault: str) -> None:
        if not gpu.is_broken:
            self._health.quarantine(gpu, fault)
            self.clear_gpu(gpu, graceful=False)

    def _refuse_if_left_out(self, queue: TaskQueue, now: float) -> None:
        job, at_best = queue.job, self._ledgers.at_best
        failure, hints = job.setups.last_failure, RetryHints(left_out=job.setups.left_out)
        if failure and not place(at_best, queue.demand.request, hints):
            if not place(at_best, Resources(), hints):
                self.abort(job, failure)
            while queue.tasks:
                self.fail(job, queue.tasks[queue.first_index], failure, now)

    def _take_failed(
        self, runner: Runner, index: int, seconds: float, cause: Cause, now: float
    ) -> Task:
        if cause is not Cause.SETUP and not runner.gang:
            self._jobs.note_setup_worked(_job_of(runner), runner.grant.host, not runner.tasks_run)
        if cause in _MAY_BE_THE_GPUS_FAULT and not runner.gang:
            gpu = self._only_gpu(runner)
            if gpu and gpu.was_on_probation_at(runner.since):
                self.quarantine(gpu, _FAILS_ALONE)
        gpu_seconds = seconds * runner.spec.gpu_fraction
        self._health.note_work(runner.place.devices, gpu_seconds, succeeded=False)
        return self._runners.take_ended(runner, [index], seconds, now)[0]

    def _blame_earlier_gpus(self, job: Job, task: Task, now: float) -> None:
        names = [name for names in task.failed_on for name in names]
        for name in dict.fromkeys([*names, task.suspect_gpu] if task.suspect_gpu else names):
            gpu = self._health.gpus[name]
            if self._health.note_success_elsewhere(gpu, (job.id, task.index), now):
                self.quarantine(gpu, _FAILS_ALONE)

    def _attempt_failed(
        self,
        runner: Runner,
        task: Task,
        failure: Failure,
        event: TaskFailed | RunnerExited,
        now: float,
    ) -> None:
        job, failure = _job_of(runner), replace(failure, place=runner.place)
        retry = plan_retry(job.spec, task, failure, runner, self._health.gpus)
        if failure.cause is Cause.SETUP and not runner.gang:
            is_retried = retry or self._may_set_up_again(job, runner)
            self.log_attempt(runner, task, event, "retried" if is_retried else "failed", failure)
            self._retry_or_fail(job, task, runner, failure, retry, now)
            return
        if task.suspect_gpu and task.suspect_gpu not in runner.place.devices:
            self._health.note_failure_elsewhere(self._health.gpus[task.suspect_gpu])
        is_quick = failed_at_once(job, event.end - event.start)
        if (gpu := self._only_gpu(runner)) and is_quick and not runner.gang:
            self._health.note_error(gpu)
            if retry is None and failure.cause in _MAY_BE_THE_GPUS_FAULT:
                retry = plan_cross_check(job, task, gpu, self._ledgers.when_idle)
        self.log_attempt(runner, task, event, "retried" if retry else "failed", failure)
        if runner.gang:
            # Settled when all ranks have exited: the first to complain is often only a bystander.
            self._runners.note_rank_failure(runner, failure)
        else:
            self._retry_or_fail(job, task, runner, failure, retry, now)

    def _retry_or_fail(
        self,
        job: Job,
        task: Task,
        runner: Runner,
        failure: Failure,
        retry: Retry | None,
        now: float,
    ) -> None:
        if task.has_ended:
            return
        if retry is None and failure.cause is Cause.SETUP:
            self._setup_failed(job, task, runner, failure, now)
        elif retry is None:
            tries = f" ({counted(task.attempt + 1, 'attempt')})" if task.attempt else ""
            self.fail(job, task, replace(failure, message=failure.message + tries), now)
        else:
            gpu = self._only_gpu(runner)
            if gpu and (
                retry.suspect_gpu or (retry.costs and failure.cause is not Cause.OUT_OF_MEMORY)
            ):
                self._health.suspect(
                    gpu, (job.id, task.index), failure.cause is Cause.BROKEN_CONTEXT
                )
            charged_to = runner.place.devices if retry.costs else None
            self._jobs.retry(job, task, retry.hints, now, charged_to, retry.suspect_gpu)
            if retry.suspect_gpu in job.avoided_gpus:
                self._jobs.say_once(
                    job,
                    "suspect",
                    f"task after task fails at once on GPU {retry.suspect_gpu}, which gets no more "
                    f"until another GPU has tried them: {printable(failure.message)}",
                )

    def _may_set_up_again(self, job: Job, runner: Runner) -> bool:
        """A setup that has never worked is wrong, once the last of the first runners says so."""
        return self._jobs.has_setup_worked(job) or any(
            other.tasks and other.setup_try == 1 and other is not runner
            for other in self._runners.of_job(job)
            if other.state is not RunnerState.STOPPING
        )

    def _setup_failed(
        self, job: Job, task: Task, runner: Runner, failure: Failure, now: float
    ) -> None:
        if not self._may_set_up_again(job, runner):
            self.abort(job, failure)
            return
        host, why = runner.grant.host, printable(failure.message)
        self._jobs.note_setup_failed(job, host, runner.setup_try, failure)
        self._jobs.requeue(job, [task], now)  # The task itself has not started.
        if host in job.setups.left_out:
            notice = f"{host} is left out of this call, after {len(DELAYS)} tries: {why}"
            self._jobs.say_once(job, f"left out {host}", notice)
        elif runner.setup_try > 1 or self._jobs.has_setup_worked(job):
            self._jobs.say_once(job, "setup", f"trying again on {host}, where {why}")

    def fail(self, job: Job, task: Task, failure: Failure, now: float) -> None:
        self._jobs.fail(job, task, replace(failure, trial=trials.describe(task)), now)
        self._give_up_if_failing(job)

    def _give_up_if_failing(self, job: Job) -> None:
        limit = job.spec.max_failures
        if limit is not None and job.failed >= limit:
            why = f"cancelled after {counted(job.failed, 'failure')} (max_failures)"
            self.abort(job, Failure(Cause.CANCELLED, why))
        elif job.spec.stop_early and job.early_failures == EARLY_FAILURES and not job.done:
            why = f"cancelled because the first {EARLY_FAILURES} tasks all failed"
            self.abort(job, Failure(Cause.CANCELLED, why))

    def rank_exited(self, job: Job, runner: Runner, gang: Gang, now: float) -> None:
        if gang.is_complete:
            return
        if runner not in gang.results and not gang.task.has_ended:
            self._runners.interrupt(runner, "another rank was stopped")
        if any(rank.state is not RunnerState.EXITED for rank in gang.runners):
            return
        self._out.unwanted += gang.results.values()
        if gang.interrupted:
            self._jobs.restart(job, gang.task, now)
        elif gang.failures:
            culprit = min(gang.failures, key=lambda rank: gang.failures[rank].cause)
            failure = gang.failures[culprit]
            retry = plan_retry(job.spec, gang.task, failure, culprit, self._health.gpus)
            message = f"{failure.message} (rank {gang.runners.index(culprit)})"
            failure = replace(failure, message=message)
            self._retry_or_fail(job, gang.task, culprit, failure, retry, now)

    def _only_gpu(self, runner: Runner) -> GpuHealth | None:
        place = runner.place
        return self._health.gpus[place.devices[0]] if len(place.gpu_ids) == 1 else None

    def log_attempt(
        self,
        runner: Runner,
        task: Task,
        event: TaskFailed | RunnerExited,
        outcome: str,
        failure: Failure | None = None,
    ) -> None:
        self._out.log.append(trials.labels_event(_job_of(runner), [task]))
        self._out.log.append(
            {
                "event": "attempt",
                "job": _job_of(runner).id,
                "index": task.index,
                "attempt": task.attempt,
                "host": runner.place.host,
                "gpus": runner.place.devices,
                "outcome": "cancelled" if task.has_ended else outcome,
                "start": event.start,
                "end": event.end,
                "message": failure.message if failure else runner.stop_reason,
                "traceback": failure.traceback if failure else "",
            }
        )


def _job_of(runner: Runner) -> Job:
    assert runner.queue is not None
    return runner.queue.job
