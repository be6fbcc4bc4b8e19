"""Writes a timeline as a Chrome trace, with a process for each GPU and a thread for each row."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from .timeline import Lane, Timeline

_STATE_THREAD = 0


def render(timeline: Timeline) -> str:
    processes = [_lane_events(timeline, lane) for lane in timeline.lanes.values()]
    processes += [_slurm_events(timeline)] if timeline.slurm_jobs else []
    events = [{"pid": pid, **event} for pid, some in enumerate(processes, 1) for event in some]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}, separators=(",", ":"))


def _microseconds(timeline: Timeline, moment: float) -> int:
    return round((moment - timeline.start) * 1e6)


def _label(kind: str, thread: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": f"{kind}_name", "tid": thread, "args": {"name": name}}


def _piece(thread: int, name: str, start: int, end: int, **args: object) -> dict[str, Any]:
    duration = max(end - start, 0)
    return {"ph": "X", "name": name, "tid": thread, "ts": start, "dur": duration, "args": args}


def _slurm_events(timeline: Timeline) -> Iterator[dict[str, Any]]:
    microseconds = partial(_microseconds, timeline)
    yield _label("process", _STATE_THREAD, "SLURM jobs")
    for thread, job in timeline.slurm_jobs.items():
        end = microseconds(job.ended or timeline.end)
        granted = end if job.granted is None else microseconds(job.granted)
        fate = {"state": job.state, "message": job.message}
        yield _label("thread", thread, job.name)
        yield _piece(
            thread, "queued", microseconds(job.asked), granted, reason=job.waited_for, **fate
        )
        if job.granted is not None:
            yield _piece(thread, "granted", granted, end, gpus=job.gpus, **fate)


def _lane_events(timeline: Timeline, lane: Lane) -> Iterator[dict[str, Any]]:
    microseconds = partial(_microseconds, timeline)
    yield _label("process", _STATE_THREAD, f"{lane.id} {lane.name}".strip())
    if lane.outages:
        yield _label("thread", _STATE_THREAD, "state")
    for start, end, state, reason in lane.outages:
        yield _piece(_STATE_THREAD, state, microseconds(start), microseconds(end), reason=reason)

    messages = {setback.bar: setback.message for setback in timeline.setbacks}
    for thread, row in enumerate(lane.rows(), _STATE_THREAD + 1):
        yield _label("thread", thread, "tasks")
        reached = 0
        for bar in row:
            # Perfetto drops slices of one thread that overlap, even by a rounding error.
            begin = max(microseconds(bar.start), reached)
            reached = max(microseconds(bar.end), begin)
            name = timeline.functions.get(bar.job, "")
            details: dict[str, object] = {"task": bar.task_id}
            if bar.tasks > 1:
                details["tasks"] = bar.tasks
            elif (trial := timeline.trials.get(bar.task_id)) and trial.label:
                details["label"] = trial.label
            if bar.outcome != "done":
                name, details["message"] = f"{name} ({bar.outcome})", messages.get(bar, "")
            yield _piece(thread, name, begin, reached, **details)
