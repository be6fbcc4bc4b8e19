"""The core's state as plain data. docs/run-records.md describes the fields."""

import functools
from collections import Counter, defaultdict
from itertools import islice
from typing import Any

from .placement.dispatch import Dispatcher
from .placement.fitting import why_not_now
from .state import trials
from .state.health import GpuHealth, Health
from .state.jobs import Jobs
from .state.ledger import Ledger
from .state.runners import Runners
from .state.states import GpuState
from .state.tasks import Job

_REASONS_PER_JOB = 3

Row = dict[str, Any]


class StatusView:
    def __init__(
        self,
        jobs: Jobs,
        runners: Runners,
        health: Health,
        ledger: Ledger,
        dispatcher: Dispatcher,
        started: float,
    ) -> None:
        self._jobs = jobs
        self._runners = runners
        self._health = health
        self._ledger = ledger
        self._dispatcher = dispatcher
        self._started = started

    def describe(self, now: float, most_jobs: int | None) -> Row:
        """`most_jobs` bounds the cost, for a status that is written several times a second."""
        running, per_job = self._running(now)
        tasks_on: defaultdict[str, list[Row]] = defaultdict(list)
        for row in running:
            for name in row["gpus"]:
                tasks_on[name].append(row)
        listed = list(islice((job for job in self._jobs if job.tasks), most_jobs))
        counts, elapsed = self._jobs.counts, max(now - self._started, 1e-9)
        ended = "done", "restored", "failed", "cancelled", "retries"
        return {
            "tasks": {
                "queued": counts["left"] - per_job.total(),
                "running": len(running),
                **{name: counts[name] for name in ended},
            },
            "gpus": [_gpu(gpu, tasks_on[name], elapsed) for name, gpu in self._health.gpus.items()],
            "running": running,
            "jobs": [_job(job, per_job[job.id], now) for job in listed],
            "more_jobs": len(self._jobs) - len(listed) if len(listed) == most_jobs else 0,
            "waiting": self._waits(listed, now),
            "lost": list(self._health.losses),
            "warnings": list(self._jobs.warnings),
        }

    def _running(self, now: float) -> tuple[list[Row], Counter[int]]:
        rows: dict[str, Row] = {}
        per_job: Counter[int] = Counter()
        for runner in self._runners:
            task = runner.first_task
            if task is None or runner.queue is None:
                continue
            job = runner.queue.job
            name = f"{job.id}.{task.index}"
            if name not in rows:
                per_job[job.id] += not task.has_ended
                rows[name] = {"task": name, "function": job.spec.function, "gpus": []}
                rows[name] |= {"host": runner.place.host, "attempt": task.attempt}
                rows[name] |= {"seconds": now - runner.since, **trials.latest(task)}
            rows[name]["gpus"] += runner.place.devices
        return list(rows.values()), per_job

    def _waits(self, jobs: list[Job], now: float) -> list[Row]:
        explain = functools.cache(functools.partial(why_not_now, self._ledger))
        return [
            {
                "job": job.id,
                "function": job.spec.function,
                "tasks": len(queue.tasks),
                "reason": explain(queue.demand.request, self._dispatcher.hints_for(queue, now))
                if job.is_below_ncores and queue.startable
                else _own_limit(job),
            }
            for job in jobs
            for queue in job.waiting_in_order()[:_REASONS_PER_JOB]
        ]


def _own_limit(job: Job) -> str:
    if job.is_below_ncores:
        return "its caller holds as many unread results as it may"
    return f"ncores={job.spec.ncores} caps the tasks that run at once"


def _job(job: Job, running: int, now: float) -> Row:
    return {
        "id": job.id,
        "function": job.spec.function,
        "total": job.spec.total,
        "done": job.done,
        "restored": job.restored,
        "failed": job.failed,
        "cancelled": job.cancelled,
        "queued": job.left - running,
        "running": running,
        "seconds": now - job.opened,
        "rate": job.pace.rate(job.tasks_run, job.opened, now),
        "progress": job.spec.progress,
        "checkpoint": job.spec.checkpoint,
    }


def _gpu(health: GpuHealth, running: list[Row], elapsed: float) -> Row:
    gpu, reading = health.device.gpu, health.latest
    state = health.state.value
    if health.state is GpuState.USABLE or (health.state is GpuState.OCCUPIED and running):
        state = "busy" if running else "idle"
    busy_seconds = health.busy_seconds + max((row["seconds"] for row in running), default=0)
    return {
        "id": health.device.id,
        "uuid": gpu and gpu.uuid,
        "name": gpu.name if gpu else "CPU worker",
        "state": state,
        "reason": health.reason,
        "tasks": [row["task"] for row in running],
        "memory_used": None if reading.free is None else max(0, health.size - reading.free),
        "memory_total": health.size or None,
        "utilization": reading.utilization,
        "busy_share": min(1, busy_seconds / elapsed),
    }
