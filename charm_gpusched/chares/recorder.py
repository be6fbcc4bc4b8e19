"""Tells the outside how the run is going: in `state_dir`, and in the program's own log."""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from ..core.cluster import Cluster
from ..core.messages import Answer, Control
from ..core.progress import progress_line, summary_lines
from ..core.settings import Settings
from ..core.text import printable
from ..store.runs import RunRecord
from .node import say

T = TypeVar("T")
_FIRST_PROGRESS_SECONDS = 5
_LONGEST_PROGRESS_GAP = 300


class Recorder:
    def __init__(self, run_id: str, script: str, cluster: Cluster, settings: Settings) -> None:
        self._state_dir = settings.state_dir
        self._about = {"run": run_id, "script": script, "started": time.time()}
        self._launcher_draws_bar = "_CHARM_GPUSCHED_LIVE_BAR" in os.environ
        self._next_progress: dict[int, float] = {}
        self.shows_work = False
        """Whether the status that others can read has tasks in it."""
        self._has_warned = False
        self._record = self._trying(lambda: RunRecord(settings.state_dir, run_id))
        gpus = [
            {
                "id": d.id,
                "uuid": d.gpu and d.gpu.uuid,
                "name": d.gpu.name if d.gpu else "CPU worker",
            }
            for d in cluster.devices
        ]
        self.log([{"event": "run", "run": run_id, "script": script, "gpus": gpus}])

    def completed(self, status: Mapping[str, Any]) -> dict[str, Any]:
        return {**self._about, "state": "running", "time": time.time(), **status}

    def log(self, events: Iterable[Mapping[str, Any]]) -> None:
        for event in events:
            stamped = {"time": time.time(), **event}
            self._with_record(lambda record, entry=stamped: record.log(entry))  # type: ignore[misc]

    def publish(self, status: Mapping[str, Any]) -> None:
        self._with_record(lambda record: record.publish(self.completed(status)))
        self.shows_work = bool(status["jobs"])
        due = {
            job["id"]: self._next_progress.get(job["id"], _FIRST_PROGRESS_SECONDS)
            for job in status["jobs"]
        }
        for job in status["jobs"]:
            if (
                job["progress"]
                and job["seconds"] >= due[job["id"]]
                and not self._launcher_draws_bar
            ):
                due[job["id"]] = job["seconds"] + min(job["seconds"], _LONGEST_PROGRESS_GAP)
                say(progress_line(job, status))
        self._next_progress.update(due)

    def take_commands(self) -> list[Control]:
        commands = self._with_record(RunRecord.take_commands) or []
        return [Control(c.id, c.verb, c.target, c.graceful) for c in commands]

    def answer(self, answer: Answer) -> None:
        ticket, ok, message, pending = answer
        self._with_record(lambda record: record.answer(str(ticket), ok, message, pending))

    def close(self, status: Mapping[str, Any], summarise: bool) -> None:
        self.log([{"event": "end"}])
        self._with_record(lambda record: record.publish(self.completed(status)))
        self._with_record(RunRecord.close)
        self._record = None
        if summarise:
            for line in summary_lines(self.completed(status)):
                say(line)

    def _with_record(self, action: Callable[[RunRecord], T]) -> T | None:
        record = self._record
        return self._trying(lambda: action(record)) if record else None

    def _trying(self, action: Callable[[], T]) -> T | None:
        try:
            return action()
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                say(
                    f"state_dir {printable(str(self._state_dir))} cannot be written "
                    f"({error.strerror}). The run goes on, but status, drain and report may not "
                    "see it. Set CHARM_GPUSCHED_STATE_DIR to another directory."
                )
            return None
