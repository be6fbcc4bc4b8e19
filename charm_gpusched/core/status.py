"""The core's state as plain data. docs/run-records.md describes the fields."""

from collections import Counter, defaultdict
from typing import Any

from .dispatch import Dispatcher
from .health import GpuHealth
from .jobs import Job
from .placement import why_not_now
from .state import State

_REASONS_PER_JOB = 3


def describe(state: State, dispatcher: Dispatcher, now: float) -> dict[str, Any]:
    running: dict[str, dict[str, Any]] = {}
    running_per_job: Counter[int] = Counter()
    tasks_on: defaultdict[str, list[str]] = defaultdict(list)
    busy_now: defaultdict[str, float] = defaultdict(float)
    for runner in state.fleet.runners.values():
        task = runner.first_task
        if task is None or runner.lane is None:
            continue
        job = runner.lane.job
        name = f"{job.id}.{task.index}"
        if name not in running:
            running_per_job[job.id] += job.is_live(task)
            running[name] = {"task": name, "function": job.spec.function, "gpus": []}
            running[name] |= {"host": runner.place.host, "attempt": task.attempt}
            running[name] |= {"seconds": now - runner.since}
        running[name]["gpus"] += runner.place.devices
        for device in runner.place.devices:
            tasks_on[device].append(name)
            busy_now[device] = max(busy_now[device], now - runner.since)

    jobs = [_job(job, running_per_job[job.id], now) for job in state.jobs.values() if job.tasks]
    elapsed = max(now - state.started, 1e-9)
    return {
        "tasks": {
            "queued": sum(job["queued"] for job in jobs),
            "running": len(running),
            "done": state.done,
            "restored": state.restored,
            "failed": state.failed,
            "retries": state.retries,
        },
        "gpus": [
            _gpu(gpu, tasks_on[name], min(1, (gpu.busy_seconds + busy_now[name]) / elapsed))
            for name, gpu in state.gpus.items()
        ],
        "running": list(running.values()),
        "jobs": jobs,
        "waiting": [row for job in state.jobs.values() for row in _waits(job, state, dispatcher)],
    }


def _job(job: Job, running: int, now: float) -> dict[str, Any]:
    total = job.spec.total
    left = len(job.tasks) if total is None else total - job.done - job.failed
    return {
        "id": job.id,
        "function": job.spec.function,
        "total": total,
        "done": job.done,
        "restored": job.restored,
        "failed": job.failed,
        "queued": left - running,
        "running": running,
        "seconds": now - job.opened,
        "progress": job.spec.progress,
    }


def _gpu(health: GpuHealth, tasks: list[str], busy_share: float) -> dict[str, Any]:
    gpu, reading = health.device.gpu, health.latest
    state = health.state
    if state == "usable" or (state == "occupied" and tasks):
        state = "busy" if tasks else "idle"
    return {
        "id": health.device.id,
        "uuid": gpu and gpu.uuid,
        "name": gpu.name if gpu else "CPU worker",
        "state": state,
        "reason": health.reason,
        "tasks": tasks,
        "memory_used": None if reading.free is None else max(0, health.size - reading.free),
        "memory_total": health.size or None,
        "utilization": reading.utilization,
        "busy_share": busy_share,
    }


def _waits(job: Job, state: State, dispatcher: Dispatcher) -> list[dict[str, Any]]:
    return [
        {
            "job": job.id,
            "function": job.spec.function,
            "tasks": len(lane.queue),
            "reason": why_not_now(state.live, lane.demand.request, dispatcher.wishes(lane))
            if job.wants_runners
            else f"ncores={job.spec.ncores} caps the tasks that run at once",
        }
        for lane in job.waiting_in_order()[:_REASONS_PER_JOB]
    ]
