"""Describes the scheduler's state as plain data. docs/monitoring.md lists the fields."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

from .placement.dispatch import attainable_hints
from .placement.fitting import why_not_now
from .state.health import GpuHealth
from .state.scheduler_state import SchedulerState
from .state.states import GpuState
from .state.tasks import Job

_REASONS_PER_JOB = 3

Row = dict[str, Any]


def describe(state: SchedulerState, most_jobs: int | None, is_last: bool) -> Row:
    running, per_job = _running_tasks(state)
    if is_last:
        running = [row for row in running if not row["cancelled"]]
    tasks_on: defaultdict[str, list[Row]] = defaultdict(list)
    for row in running:
        for name in row["gpus"]:
            tasks_on[name].append(row)
    listed = list(islice((job for job in state.jobs if job.tasks), most_jobs))
    counts, runners = state.jobs.counts, state.runners
    elapsed = max(state.now - state.started, 1e-9)
    ended = "done", "restored", "failed", "cancelled", "retries"
    gpus = [_gpu_row(gpu, tasks_on[name], state.now) for name, gpu in state.health.gpus.items()]
    return {
        "tasks": {
            "queued": counts.left - per_job.total(),
            "running": per_job.total(),
            **{name: counts[name] for name in ended},
        },
        "gpus": gpus,
        "running": running,
        "jobs": [_job_row(job, per_job[job.id], state.now) for job in listed],
        "more_jobs": len(state.jobs) - len(listed) if len(listed) == most_jobs else 0,
        "waiting": list(_waiting_rows(state, listed)),
        "initializers": {
            "calls": runners.initializers,
            "seconds": runners.initializer_seconds,
            "share": min(1, runners.initializer_seconds / elapsed / max(runners.most_at_once, 1)),
            "runners": runners.most_at_once,
        },
        "lost": list(state.health.losses),
        **({"granted": _granted_time(state, gpus)} if state.has_allocations else {}),
    }


def waiting_tasks(state: SchedulerState) -> list[Row]:
    """List the tasks that have not started, in the order in which they would if all fitted."""
    running = {runner.first_task for runner in state.runners}
    describe_request = functools.cache(repr)
    rows: dict[tuple[int, ...], Row] = {}
    for place, job in enumerate(state.jobs):
        ahead: Counter[int] = Counter()
        for index, task in sorted(job.tasks.items()):
            if task not in running:
                request, _, priority = task.demand
                row = {"task": f"{job.id}.{index}", "function": job.spec.function_name}
                rows[-job.spec.nesting, -priority, job.active + ahead[priority], place] = row | {
                    "label": task.label,
                    "priority": priority,
                    "resources": describe_request(request),
                }
                ahead[priority] += 1
    return [rows[key] for key in sorted(rows)]


def _running_tasks(state: SchedulerState) -> tuple[list[Row], Counter[int]]:
    """Return a row for each running task, and how many that are not cancelled each job has."""
    rows: dict[str, Row] = {}
    per_job: Counter[int] = Counter()
    for runner in state.runners:
        task = runner.first_task
        if task is None or runner.queue is None:
            continue
        job = runner.job
        name = f"{job.id}.{task.index}"
        if name not in rows:  # The ranks of a group share one row.
            per_job[job.id] += not task.has_ended
            rows[name] = {"task": name, "function": job.spec.function_name, "gpus": []}
            rows[name] |= {"host": runner.place.host, "attempt": task.attempt}
            rows[name] |= {"seconds": state.now - runner.since, "label": task.label}
            rows[name] |= {"step": task.step, "metrics": task.metrics or {}}
            rows[name] |= {"gpu_memory": runner.gpu_peak or None, "cancelled": task.has_ended}
        rows[name]["gpus"] += runner.place.devices
    return list(rows.values()), per_job


def _waiting_rows(state: SchedulerState, jobs: list[Job]) -> Iterator[Row]:
    explain = functools.cache(functools.partial(why_not_now, state.ledger))
    for job in jobs:
        for queue in job.waiting[:_REASONS_PER_JOB]:
            if not job.is_below_ncores:
                reason = f"ncores={job.spec.ncores} caps the tasks that run at once"
            elif not queue.startable:
                reason = "its caller holds as many unread results as it may"
            else:
                reason = explain(queue.demand.request, attainable_hints(state, queue))
            tasks = len(queue.tasks)
            yield {
                "job": job.id,
                "function": job.spec.function_name,
                "tasks": tasks,
                "reason": reason,
            }


def _granted_time(state: SchedulerState, gpus: list[Row]) -> Row:
    """Sum up the time of all GPUs that SLURM has granted, also of those that have left."""
    health = state.health
    held = {name: state.now - gpu.joined for name, gpu in health.gpus.items()}
    seconds = health.past_seconds + sum(held.values())
    busy = health.past_busy_seconds + sum(row["busy_share"] * held[row["id"]] for row in gpus)
    return {"seconds": seconds, "busy_share": busy / max(seconds, 1e-9)}


def _job_row(job: Job, running: int, now: float) -> Row:
    return {
        "id": job.id,
        "function": job.spec.function_name,
        "total": job.spec.total,
        "done": job.counts.succeeded,
        **{name: job.counts[name] for name in ("restored", "failed", "cancelled")},
        "queued": job.counts.left - running,
        "running": running,
        "seconds": now - job.opened,
        "rate": job.pace.rate(job.counts.run, job.opened, now),
        "progress": job.spec.progress,
        "checkpoint": job.spec.checkpoint,
    }


def _gpu_row(health: GpuHealth, running: list[Row], now: float) -> Row:
    gpu, reading = health.device.gpu, health.latest
    state = health.state.value
    if health.state is GpuState.USABLE or (health.state is GpuState.OCCUPIED and running):
        state = "busy" if running else "idle"
    busy_seconds = health.busy_seconds + max((row["seconds"] for row in running), default=0)
    return {
        "id": health.id,
        "uuid": gpu and gpu.uuid,
        "name": gpu.name if gpu else "CPU worker",
        "state": state,
        "reason": health.reason,
        "tasks": [row["task"] for row in running],
        "memory_used": None if reading.free is None else max(0, health.size - reading.free),
        "memory_total": health.size or None,
        "utilization": reading.utilization,
        "busy_share": min(1, busy_seconds / max(now - health.joined, 1e-9)),
    }
