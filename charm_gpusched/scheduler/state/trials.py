"""Tasks as people know them: by their labels, and by what they have reported."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...base.errors import ControlError
from ...base.model.metrics import as_json, describe_metrics, merged
from ...base.text import printable
from ..messages import MetricsReported, TasksFinished
from .runner_records import Runner
from .tasks import Job, Latest, Task

_ALWAYS_RECORDED = 1000
_SLOW_SECONDS = 0.1
_MOST_LISTED = 5

Event = Mapping[str, Any]


def latest(task: Task) -> dict[str, Any]:
    """Its fields in the status."""
    last = _latest_of_attempt(task) or Latest(task.attempt)
    return {"label": str(task.label), "step": last.step, "metrics": last.metrics}


def _latest_of_attempt(task: Task) -> Latest | None:
    return task.latest if task.latest and task.latest.attempt == task.attempt else None


def describe(task: Task) -> str:
    row = latest(task)
    return "; ".join(filter(None, [row["label"], describe_metrics(row)]))


def note_reports(runner: Runner | None, event: MetricsReported) -> Iterator[Event]:
    """Gives what the record is to have. A thread may still report when its task is over."""
    if runner is None or runner.queue is None:
        return
    task, job = runner.tasks.get(event.task), runner.queue.job
    if task is None or (job.id, task.attempt) != (event.job, event.attempt):
        return
    if (last := _latest_of_attempt(task)) is None:
        last = task.latest = Latest(task.attempt)
        yield labels_event(job, [task])
    if event.latest.step is not None:
        last.step = event.latest.step
    last.metrics = merged(last.metrics, as_json(event.latest.metrics))
    where = {"job": job.id, "index": task.index, "attempt": task.attempt, "rank": event.rank}
    for time, step, metrics in event.to_record:
        yield {"event": "report", "time": time, **where, "step": step, "metrics": as_json(metrics)}


def labels_event(job: Job, tasks: Sequence[Task]) -> Event:
    indices, labels = [], []
    for task in tasks:
        indices.append(task.index)
        labels.append(str(task.label))
    return {"event": "labels", "job": job.id, "indices": indices, "labels": labels}


def worth_a_label(tasks: list[Task], event: TasksFinished, seconds: float) -> list[Task]:
    """Of tasks that have succeeded, in `seconds` together. Masses of quick ones cost nothing."""
    if tasks[0].index >= _ALWAYS_RECORDED and seconds < _SLOW_SECONDS:
        return []
    if len(tasks) == 1:
        return tasks
    return [
        task
        for task, start, end in zip(tasks, event.starts, event.ends, strict=True)
        if task.index < _ALWAYS_RECORDED or end - start >= _SLOW_SECONDS
    ]


def parse_id(text: str) -> tuple[int, int] | None:
    """The job and the index. Such a text never counts as a label, even when its task is over."""
    match = re.fullmatch(r"0*([1-9][0-9]{0,29})\.([0-9]{1,30})", text.strip())
    return (int(match[1]), int(match[2])) if match else None


def matching(text: str, labels: Iterable[tuple[str, str]], loosely: bool = False) -> dict[str, str]:
    """Of these ids and labels: those equal to the text, or else those that hold it as whole words.

    So `trial 1` does not find `trial 12`, nor `0.1` find `0.15`, unless `loosely` and nothing else.
    """
    text = printable(text.strip())
    holding = {task: label for task, label in labels if text in label} if text else {}
    before = r"(?<!\w)(?<!\d\.)" * bool(re.match(r"\w", text))
    after = r"(?!\w|\.\d|(?<=\de)-)" * bool(re.search(r"\w$", text))
    words = re.compile(before + re.escape(text) + after)
    equal = {task: label for task, label in holding.items() if label.strip() == text}
    whole = {task: label for task, label in holding.items() if words.search(label)}
    return equal or whole or (holding if loosely else {})


def only_match(text: str, matches: Mapping[str, str], among: str) -> str:
    """The id of the one task that is meant."""
    if not matches:
        raise ControlError(
            f"'{printable(text)}' is no task id, such as 1.3, and no {among} has it in its label."
        )
    if len(matches) > 1:
        listed = [f"{task} ({label})" for task, label in list(matches.items())[:_MOST_LISTED]]
        more = f" and {len(matches) - len(listed):,} more" * (len(matches) > len(listed))
        raise ControlError(
            printable(f"'{text}' could be any of {', '.join(listed)}{more}: give one's id.")
        )
    return next(iter(matches))
