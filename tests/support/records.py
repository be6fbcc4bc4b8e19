"""Made-up run records, written as the scheduler writes them. Times count from the run's start."""

from pathlib import Path

from charm_gpusched.runs.records.commands import Mailbox
from charm_gpusched.runs.records.endings import Ending
from charm_gpusched.runs.records.log_text import LogText
from charm_gpusched.runs.records.record import RunRecord
from charm_gpusched.runs.records.task_logs import LogWriter
from charm_gpusched.runs.trials.summaries import Summarizer

START = 1_800_000_000.0


class MadeUpRun:
    def __init__(self, state_dir: Path, gpus=("a:0", "a:1"), function="train", run_id="made-up"):
        self.record = RunRecord(state_dir, run_id)
        self.mailbox = Mailbox(self.record.folder, run_id)
        self.function = function
        self._logs = LogWriter()
        idle = {"state": "idle", "reason": None, "tasks": [], "busy_share": 0}
        unmeasured = dict.fromkeys(("memory_used", "memory_total", "utilization"))
        cards = [{"id": gpu, "uuid": f"GPU-{gpu}", "name": "Fake H100"} for gpu in gpus]
        self.status = {
            "run": run_id,
            "script": "/home/me/app.py",
            "state": "running",
            "started": START,
            "time": START,
            "tasks": dict.fromkeys(("queued", "running", "done", "failed", "retries"), 0),
            "gpus": [{**card, **idle, **unmeasured} for card in cards],
            "running": [],
            "jobs": [],
            "waiting": [],
        }
        self._log("run", time=START, run=run_id, script=self.status["script"], gpus=cards)
        self._log("job", time=START, job=1, function=function)

    def submitted(self, items: dict[int, object]) -> None:
        self._log("tasks", job=1, columns=_described(items))

    def restored(self, tasks: dict[int, tuple[object, object]], saved_by="deleted") -> None:
        """`tasks` has each one's item and result."""
        columns = _described({index: item for index, (item, _) in tasks.items()})
        columns["results"] = _summaries(result for _, result in tasks.values())
        self._log("restored", job=1, columns={**columns, "saved_by": [saved_by] * len(tasks)})
        self.status["tasks"]["restored"] = self.status["tasks"].get("restored", 0) + len(tasks)

    def ended(self, index, outcome, message="") -> None:
        self._log("ended", job=1, index=index, outcome=outcome, message=message)

    def ran(self, gpus: list[str], tasks: dict[int, tuple[float, float]], results=(), **more):
        starts, ends = ([START + span[side] for span in tasks.values()] for side in (0, 1))
        more |= {"indices": list(tasks), "results": _summaries(results)}
        self._log("ran", job=1, host="a", gpus=gpus, starts=starts, ends=ends, **more)
        self.status["tasks"]["done"] += len(tasks)

    def attempt(self, gpu, index, start, end, outcome, message="", traceback="", attempt=0) -> None:
        where = {"job": 1, "index": index, "attempt": attempt, "host": "a", "gpus": [gpu]}
        what = {"outcome": outcome, "message": message, "traceback": traceback}
        self._log("attempt", **where, start=START + start, end=START + end, **what)

    def gpu(self, gpu, time, state, reason=None) -> None:
        self._log("gpu", time=START + time, gpu=gpu, state=state, reason=reason)

    def lose(self, time, message, gpus) -> None:
        self._log("lost", time=START + time, host="a", pes=[1], message=message)
        for gpu in gpus:
            self.gpu(gpu, time, "lost", message)

    def replay(self, events) -> None:
        """Add the events of a simulated scheduler, whose clock starts at 0."""
        for event in ({"time": 0, **event} for event in events):
            event |= {key: START + event[key] for key in event.keys() & {"time", "start", "end"}}
            for key in event.keys() & {"starts", "ends"}:
                event[key] = [START + time for time in event[key]]
            self._log(**event)

    def labels(self, labels: dict[int, str]) -> None:
        self._log("labels", job=1, indices=list(labels), labels=list(labels.values()))

    def report(self, index, time, step, attempt=0, rank=0, **metrics) -> None:
        where = {"job": 1, "index": index, "attempt": attempt, "rank": rank}
        self._log("report", time=START + time, **where, step=step, metrics=metrics)

    def told_to_stop(self, index, step) -> None:
        self._log("stop", job=1, index=index, attempt=0, step=step)

    def printed(self, index, text, attempt=0, rank=0) -> None:
        self._logs.add([LogText(f"1.{index}", attempt, rank, text.encode())])
        self._logs.write_to(self.record.logs_folder)

    def running(self, task, gpus, seconds, label="", step=None, **metrics) -> None:
        row = {"task": task, "function": self.function, "host": "a", "gpus": gpus, "attempt": 0}
        row |= {"label": label, "step": step, "metrics": metrics}
        self.status["running"].append({**row, "seconds": seconds})
        for gpu in self.status["gpus"]:
            if gpu["id"] in gpus:
                gpu.update(state="busy", tasks=[*gpu["tasks"], task])

    def publish(self, time) -> None:
        self.status["time"] = START + time
        self.record.publish(self.status)

    def end(self, time, ending="ended", reason="") -> None:
        self.status |= Ending(ending, reason).fields()
        self._log("end", time=START + time)
        self.publish(time)
        self.record.close()

    def die(self, time) -> None:
        """Leave what a killed run leaves: a status that says "running", and nobody behind it."""
        self.record.close()
        self.publish(time)

    def _log(self, event, **fields) -> None:
        self.record.events.append({"event": event, **fields})
        self.record.events.flush()


def _summaries(values) -> list:
    return [Summarizer(is_wanted=True).of(0, value, True) for value in values]


def _described(items: dict[int, object]) -> dict[str, list]:
    columns = {"indices": list(items), "labels": [repr(item) for item in items.values()]}
    return {**columns, "parameters": _summaries(items.values()), "keys": columns["labels"]}
