"""What follows when a task ends, well or badly, or its runner does."""

from collections.abc import Sequence
from dataclasses import replace

from . import batching
from .dispatch import Dispatcher
from .health import STRIKES, GpuHealth
from .jobs import Demand, Job, Task
from .messages import (
    Abort,
    Cause,
    Deliver,
    Evict,
    Exited,
    Fail,
    Failed,
    Failure,
    Feed,
    Finished,
    Join,
    RankReady,
    Returned,
)
from .resources import WHOLE
from .retries import plan_retry
from .runners import Gang, Runner
from .state import State
from .text import counted

EARLY_FAILURES = 8


class Outcomes:
    def __init__(self, state: State, dispatcher: Dispatcher) -> None:
        self._state = state
        self._fleet = state.fleet
        self._dispatcher = dispatcher

    def on_finished(self, event: Finished) -> None:
        runner, job = self._working(event.runner)
        tasks = [runner.tasks.pop(index) for index in event.indices]
        seconds = sum(event.ends) - sum(event.starts)
        self._note_ended(runner, len(tasks), seconds)
        job.learn(seconds / len(tasks))
        self._state.out.log.append(
            {"event": "ran", "job": job.id, "host": runner.place.host, "gpus": runner.place.devices}
            | {"indices": event.indices, "starts": event.starts, "ends": event.ends}
        )
        for name in runner.place.devices:
            self._state.gpus[name].note_success()
        if gang := runner.gang:
            gang.results[runner] = event.values[0]
            if len(gang.results) == len(gang.runners):
                results = [gang.results.pop(member) for member in gang.runners]
                self._deliver(job, runner=gang.runners[0], tasks=tasks, values=[results])
                for member in gang.runners:
                    self._fleet.stop(member, kill=False)
        else:
            self._deliver(job, runner, tasks, event.values)
            self._dispatcher.refill(runner)

    def on_failed(self, event: Failed) -> None:
        runner, job = self._working(event.runner)
        self._note_ended(runner, 1, event.end - event.start)
        if event.failure.cause.spoils_runner:
            self._fleet.stop(runner)
        self._attempt_failed(job, runner, event.task, event.failure, event.start, event.end)
        self._dispatcher.refill(runner)

    def on_returned(self, event: Returned) -> None:
        runner = self._fleet.runners[event.runner]
        self._state.needs_pass = True
        if runner.lane is None or not event.indices:
            return
        job = runner.lane.job
        job.requeue([runner.tasks.pop(index) for index in event.indices], self._state.now)
        runner.held_up = True
        self._dispatcher.refill(runner)

    def on_exited(self, event: Exited) -> None:
        runner = self._fleet.runners[event.runner]
        self._fleet.forget(runner)
        self._state.needs_pass = True
        if runner.lane is None:
            return
        job, index, first = runner.lane.job, event.task, runner.first_task
        if index is None and event.failure and first and (runner.gang or not runner.tasks_run):
            index = first.index  # Or a runner that dies as it starts would be replaced for ever.
        if index is not None:
            self._note_ended(runner, 1, event.end - event.start)
            if event.failure:
                self._attempt_failed(job, runner, index, event.failure, event.start, event.end)
            else:
                task = runner.tasks[index]
                outcome = "interrupted" if job.is_live(task) else "cancelled"
                self._log_attempt(job, task, runner, event.start, event.end, outcome)
                task.attempt += runner.gang is None
        if runner.gang is None:
            job.requeue(list(runner.tasks.values()), self._state.now)
        else:
            self._rank_exited(job, runner, runner.gang)
        runner.tasks.clear()
        self._dispatcher.release(runner)

    def on_rank_ready(self, event: RankReady) -> None:
        runner = self._fleet.runners[event.runner]
        gang = runner.gang
        assert gang is not None
        gang.offers[runner] = event.offer
        if len(gang.offers) < len(gang.runners) or any(r.stopping for r in gang.runners):
            return
        task, offers = gang.task, [gang.offers[member] for member in gang.runners]
        for member in gang.runners:
            self._fleet.send(member, Join(member.id, offers))
            self._fleet.assign(member)
            self._fleet.send(
                member, Feed(member.id, [(task.index, task.attempt, task.payload)], 0, 0)
            )

    def fail(self, job: Job, index: int, failure: Failure) -> None:
        """End a task for good. It is in no queue."""
        job.tasks.pop(index, None)
        job.failed += 1
        self._state.failed += 1
        self._state.out.for_callers.append(Fail(job.id, index, failure))
        limit = job.spec.max_failures
        job.early_failures += index < EARLY_FAILURES and failure.cause is not Cause.CANCELLED
        if limit is not None and job.failed >= limit:
            why = f"cancelled after {counted(job.failed, 'failure')} (max_failures)"
            self.abort(job, Failure(Cause.CANCELLED, why))
        elif job.spec.stop_early and job.early_failures == EARLY_FAILURES and not job.done:
            why = f"cancelled because the first {EARLY_FAILURES} tasks all failed"
            self.abort(job, Failure(Cause.CANCELLED, why))
        self.close_if_over(job)

    def cancel(self, job: Job, task: Task) -> None:
        if task.runner is None:
            job.withdraw(task, self._state.now)
        else:
            self._evict(task.runner, [task.index])
        self.fail(job, task.index, Failure(Cause.CANCELLED, "the task was cancelled"))
        self._state.needs_pass = True

    def abort(self, job: Job, failure: Failure) -> None:
        """End all that is left of a job."""
        if job.id not in self._state.jobs:
            return
        self._state.out.for_callers.append(Abort(job.id, failure))
        job.clear()
        job.closed = self._state.needs_pass = True
        for runner in [runner for lane in job.lanes.values() for runner in lane.runners]:
            self._evict(runner, list(runner.tasks))
        self.close_if_over(job)

    def close_if_over(self, job: Job) -> None:
        if job.closed and not job.tasks and job.id in self._state.jobs:
            del self._state.jobs[job.id]
            for host in self._state.crowded:
                self._state.hosts[host].crowd_limit = None
            self._state.crowded.clear()

    def clear_gpu(self, name: str, graceful: bool) -> None:
        """Get every runner off a GPU. Their tasks run again elsewhere, at no cost."""
        for runner in self._fleet.on_device(name):
            if runner.lane and (not runner.isolated or (graceful and not runner.unsent)):
                runner.retiring = True
                self._dispatcher.recall(runner)
            else:
                self.interrupt(runner, f"{name} was {self._state.gpus[name].state}")

    def interrupt(self, runner: Runner, reason: str) -> None:
        """Kill a runner, and its whole group, through no fault of its task."""
        if gang := runner.gang:
            gang.interrupted |= not gang.failures
        for member in gang.runners if gang else [runner]:
            if member.id in self._fleet.runners:
                member.stopped_because = member.stopped_because or reason
                self._fleet.stop(member)

    def quarantine(self, gpu: GpuHealth, reason: str) -> None:
        if gpu.quarantined:
            return
        name = gpu.device.id
        gpu.quarantined = reason
        self._state.out.notices.append(
            f"GPU {name} is quarantined: {reason}. `charm-gpusched resume {name}` tries it again."
        )
        self.note_gpu_state(gpu)
        self.clear_gpu(name, graceful=False)

    def note_gpu_state(self, gpu: GpuHealth) -> None:
        entry = {"event": "gpu", "gpu": gpu.device.id, "state": gpu.state, "reason": gpu.reason}
        self._state.out.log.append(entry)
        self._dispatcher.claim = None  # It may rest on this GPU.
        self._state.needs_pass = True

    def _working(self, runner_id: int) -> tuple[Runner, Job]:
        runner = self._fleet.runners[runner_id]
        assert runner.lane is not None
        return runner, runner.lane.job

    def _note_ended(self, runner: Runner, tasks: int, seconds: float) -> None:
        now = self._state.now
        if not runner.tasks_run:
            runner.warm_up_seconds = now - runner.started - seconds
        runner.tasks_run += tasks
        runner.since = now
        runner.held_up = False
        for name in runner.place.devices:
            self._state.gpus[name].busy_seconds += seconds * runner.grant.share / WHOLE

    def _deliver(
        self, job: Job, runner: Runner, tasks: Sequence[Task], values: Sequence[object]
    ) -> None:
        state = self._state
        indices, wanted = [], []
        for task, value in zip(tasks, values, strict=True):
            if job.tasks.pop(task.index, None) is None:
                state.out.unwanted.append(value)
                continue
            indices.append(task.index)
            wanted.append(value)
            if task.failed_on:
                self._blame_earlier_gpus(job, task)
        if indices:
            job.done += len(indices)
            state.done += len(indices)
            job.appetite = batching.appetite(job, len(state.gpus))
            state.out.for_callers.append(
                Deliver(job.id, indices, wanted, runner.place, job.appetite)
            )
            self.close_if_over(job)

    def _blame_earlier_gpus(self, job: Job, task: Task) -> None:
        for name in dict.fromkeys(name for names in task.failed_on for name in names):
            gpu = self._state.gpus[name]
            if gpu.note_success_elsewhere((job.id, task.index)):
                self.quarantine(gpu, f"{STRIKES} tasks in a row failed on it and not elsewhere")

    def _attempt_failed(
        self, job: Job, runner: Runner, index: int, failure: Failure, start: float, end: float
    ) -> None:
        task = runner.tasks.pop(index)
        failure = replace(failure, place=runner.place)
        will_retry = plan_retry(job.spec, task, failure, runner, self._state.gpus)
        outcome = "cancelled" if not job.is_live(task) else "retried" if will_retry else "failed"
        self._log_attempt(job, task, runner, start, end, outcome, failure)
        if runner.gang:
            # Settled when all ranks have gone: the first to complain is often only a bystander.
            runner.gang.failures[runner] = failure
            self.interrupt(runner, "another rank failed")
        else:
            self._retry_or_fail(job, task, runner, failure)

    def _retry_or_fail(self, job: Job, task: Task, runner: Runner, failure: Failure) -> None:
        state = self._state
        if not job.is_live(task):
            return
        retry = plan_retry(job.spec, task, failure, runner, state.gpus)
        if retry is None:
            if failure.cause is Cause.SETUP:
                self.abort(job, failure)
            else:
                tries = f" ({counted(task.attempt + 1, 'attempt')})" if task.attempt else ""
                self.fail(job, task.index, replace(failure, message=failure.message + tries))
            return
        if retry.costs:
            task.failed_on += (runner.place.devices,)
            if failure.cause is not Cause.OUT_OF_MEMORY and len(runner.place.gpu_ids) == 1:
                state.gpus[runner.place.devices[0]].suspects.add((job.id, task.index))
        task.demand = Demand(task.demand.request, retry.wishes)
        task.attempt += 1
        state.retries += 1
        job.requeue([task], state.now)
        state.needs_pass = True

    def _rank_exited(self, job: Job, runner: Runner, gang: Gang) -> None:
        if runner not in gang.results and job.is_live(gang.task):
            self.interrupt(runner, "another rank was stopped")
        if any(member.id in self._fleet.runners for member in gang.runners):
            return
        self._state.out.unwanted += gang.results.values()
        if gang.interrupted:
            gang.task.attempt += 1
            job.requeue([gang.task], self._state.now)
        elif gang.failures:
            culprit = min(gang.failures, key=lambda member: gang.failures[member].cause)
            failure = gang.failures[culprit]
            message = f"{failure.message} (rank {gang.runners.index(culprit)})"
            self._retry_or_fail(job, gang.task, culprit, replace(failure, message=message))

    def _evict(self, runner: Runner, indices: Sequence[int]) -> None:
        if runner.gang or runner.unsent:
            self.interrupt(runner, "the task was cancelled")
        else:
            self._fleet.send(runner, Evict(runner.id, frozenset(indices)))

    def _log_attempt(
        self,
        job: Job,
        task: Task,
        runner: Runner,
        start: float,
        end: float,
        outcome: str,
        failure: Failure | None = None,
    ) -> None:
        self._state.out.log.append(
            {"event": "attempt", "job": job.id, "index": task.index, "attempt": task.attempt}
            | {"host": runner.place.host, "gpus": runner.place.devices, "outcome": outcome}
            | {
                "start": start,
                "end": end,
                "message": failure.message if failure else runner.stopped_because,
            }
            | {"traceback": failure.traceback if failure else ""}
        )
