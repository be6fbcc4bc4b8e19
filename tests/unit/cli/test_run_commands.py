"""status, drain, resume, cancel, logs and report, on made-up runs."""

import json
import os
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from charm_gpusched.base.errors import ConfigError, ControlError
from charm_gpusched.cli.main import main
from charm_gpusched.runs.records.record import StoredRun
from charm_gpusched.runs.records.trials import read_trials
from charm_gpusched.runs.report.timeline import Timeline
from charm_gpusched.scheduler.messages import ControlAnswer
from support.conditions import wait_until
from support.records import START, MadeUpRun


def test_status_shows_gpus_tasks_and_why_others_wait(run, command):
    run.running("1.3", ["a:0"], 75)
    run.running("1.4", [], 2)
    run.status["gpus"][0].update(memory_used=3 * 2**30, memory_total=80 * 2**30, utilization=97)
    run.status["gpus"][1].update(state="occupied", reason="bob holds 70GiB")
    run.status["tasks"].update(queued=7000, running=2, restored=2)
    run.status["jobs"] = [{"id": 1, "function": "train", "total": 7005, "done": 2, "failed": 1}]
    run.status["waiting"] = [{"job": 1, "function": "train", "tasks": 7000, "reason": "all busy"}]
    run.publish(90)
    assert [" ".join(line.split()) for line in command("status").splitlines() if line] == [
        "Run made-up /home/me/app.py running 1m30s",
        "Tasks: 7,000 queued, 2 running, 0 done, 0 failed; retries: 0; from a checkpoint: 2",
        "GPU NAME STATE MEMORY UTIL TASKS",
        "a:0 Fake H100 busy 3GiB/80GiB 97% 1.3 train 1m15s",
        "a:1 Fake H100 occupied - - bob holds 70GiB",
        "Job 1 (train): 2 of 7,005 done, 1 failed",
        "Running on a: 1.4 train 2.0s",
        "Waiting: 7,000 tasks of job 1 (train): all busy",
    ]
    assert json.loads(command("status", "--json")).items() >= run.status.items()


def test_a_task_id_looks_up_its_gpus(run, command):
    run.running("1.3", ["a:0", "a:1"], 5)
    run.publish(9)
    assert "Task 1.3 (train) is running on a:0, a:1" in command("status", "1.3")
    assert json.loads(command("status", "1.3", "--json"))["gpus"] == ["a:0", "a:1"]
    with pytest.raises(ControlError, match=r"'1\.4' is not running"):
        command("status", "1.4")


def test_status_tells_a_runs_name_from_a_label(run, command):
    run.status["name"] = "night"
    run.running("1.3", ["a:0"], 5, "{'lr': 0.01}")
    run.publish(9)
    assert "Task 1.3" in command("status", "lr=0.01")
    with pytest.raises(ControlError, match="status --run night"):
        command("status", "night")
    run.running("1.4", ["a:1"], 5, "night shift")
    run.publish(10)
    assert "Task 1.4" in command("status", "night")


def test_status_goes_from_a_gpu_to_its_trial_and_back(run, command):
    run.running("1.3", ["a:0"], 5, "width=32", step=4, accuracy=0.912345678)
    run.running("1.4", ["a:1"], 5, "width=320")
    run.publish(9)
    assert "1.3 train 5.0s  width=32  step 4, accuracy=0.91235" in command("status")
    assert command("status", "width=32").splitlines() == [
        "Task 1.3 (train) is running on a:0: attempt 0, 5.0s so far.",
        "  width=32",
        "  step 4, accuracy=0.91235",
    ]
    assert command("status", "wid").count("is running on") == 2
    with pytest.raises(ControlError, match="could be any of"):
        command("status", "--json", "wid")


def test_logs_prints_each_attempt_as_text_and_its_notes_apart(run, command):
    run.labels({0: "first", 1: "second"})
    run.printed(0, "\x1b[1mbold\x1b[0m\t\x1b[2J é\nunfinished")
    run.attempt("a:0", 0, 1, 2, "retried", "out of memory\a")
    run.printed(0, "again\n", attempt=1)
    run.ran(["a:0"], {0: (2, 3), 1: (3, 4)})
    run.die(5)
    for words in ["1.0"], ["first", "--follow"]:
        assert command("logs", *words) == "bold\t\\x1b[2J é\nunfinished\nagain\n"
        assert command.notes.startswith("--- attempt 1\n--- attempt 0 retried: out of memory\\x07")
    assert command("logs", "second") == "" and "has printed nothing" in command.notes
    for name, words in ("1.2", "no record that task 1.2"), ("../..", "is no task id"):
        with pytest.raises(ControlError, match=words):
            command("logs", name)


def test_following_ends_with_a_task_that_was_cancelled_while_it_waited(run, command, monkeypatch):
    monkeypatch.setattr("charm_gpusched.runs.views.log_view._SETTLE_SECONDS", 0)
    run.status["jobs"] = [{"id": 1, "total": 5}]
    run.ended(3, "cancelled")
    run.publish(1)
    assert command("logs", "1.3", "--follow") == "" and "waiting for it" not in command.notes


@pytest.mark.parametrize("ending", ["ended", "failed", "interrupted", "killed"])
def test_waiting_for_a_run_succeeds_only_if_its_program_has(run, capsys, ending):
    run.ran(["a:0"], {0: (0, 1)})
    run.end(2, ending, "This is why.")
    assert main(["wait"]) == (ending != "ended")
    assert ("This is why." in capsys.readouterr().err) == (ending != "ended")


def test_users_text_stays_text_in_a_terminal(run, command):
    run.function = run.status["script"] = "[red]x[/] :smile: \x1b[2J\n\ud800"
    run.running("1.3", ["a:0"], 5)
    run.publish(9)
    for output, count in (command("status"), 2), (command("status", "1.3"), 1):
        assert output.count(r"[red]x[/] :smile: \x1b[2J\n\ud800") == count
        assert "\x1b" not in output


def test_computing_and_dead_runs_are_told_apart(state, run, command):
    run.publish(1)
    os.utime(state / "run-made-up/status.json", (0, 0))
    assert "main() is computing" in command("status")
    run.die(1)
    assert "killed or crashed" in command("status")
    with pytest.raises(ControlError, match="is dead"):
        command("drain", "0")


def test_watch_refreshes_until_the_run_ends(run, command, monkeypatch):
    steps = iter([run.publish, run.end])
    monkeypatch.setattr("time.sleep", lambda _: next(steps)(5))
    lines = command("status", "--watch", "--json").splitlines()
    assert [json.loads(line)["state"] for line in lines] == ["running", "running", "ended"]


@pytest.mark.parametrize("line", ["drain a:1", "drain a --graceful", "resume 0", "cancel 1.3"])
def test_commands_reach_the_run_and_print_its_answer(run, command, line):
    verb, target, *graceful = line.split()
    with ThreadPoolExecutor(1) as thread:
        sent = thread.submit(command, *line.split(), "--run", "made-up")
        (taken,) = wait_until(run.mailbox.take)
        run.mailbox.answer(ControlAnswer(taken.request, True, "Done\a"))
        assert sent.result(30) == "Done\\x07\n"
    assert (taken.verb, taken.target, taken.graceful) == (verb, target, bool(graceful))


def test_the_timeline_stacks_overlaps_and_closes_what_a_kill_left_open(state, run):
    run.ran(["a:0"], {0: (0, 2), 1: (2, 3)})
    run.ran(["a:0", "a:1"], {2: (1, 5)})
    run.ran([], {3: (0, 1)})
    run.gpu("a:1", 5, "occupied")
    run.gpu("a:1", 6, "usable")
    run.gpu("a:1", 7, "drained")
    run.running("1.4", ["a:0"], 2)
    run.die(10)
    stored = StoredRun(state, "made-up")
    timeline = Timeline(stored)

    assert list(timeline.lanes) == ["a:0", "a:1", "a (no GPU)"]
    first, second, _ = timeline.lanes.values()
    assert [[bar.item for bar in row] for row in first.rows()] == [[0, 1, 4], [2]]
    assert first.rows()[0][-1] == (START + 8, START + 10, 1, 4, "unfinished", 1)
    assert first.busy_seconds() == 7
    assert [(gap.state, gap.end - gap.start) for gap in second.outages] == [
        ("occupied", 1),
        ("drained", 3),
    ]


def test_the_trace_has_a_slice_for_each_attempt_and_outage(run, command):
    run.ran(["a:0"], {0: (1, 2.5)})
    run.attempt("a:1", 1, 1, 2, "retried", "out of memory")
    run.gpu("a:1", 2, "drained")
    run.end(3)
    path = Path(command("report", "--trace").strip())
    assert path == Path.cwd() / "gpusched-made-up.trace.json"
    events = json.loads(path.read_text())["traceEvents"]
    names = {one["pid"]: one["args"]["name"] for one in events if one["name"] == "process_name"}
    slices = [one for one in events if one["ph"] == "X"]
    assert [(names[one["pid"]], one["name"], one["ts"], one["dur"]) for one in slices] == [
        ("a:0 Fake H100", "train", 1_000_000, 1_500_000),
        ("a:1 Fake H100", "drained", 2_000_000, 1_000_000),
        ("a:1 Fake H100", "train (retried)", 1_000_000, 1_000_000),
    ]
    assert slices[2]["args"] == {"task": "1.1", "message": "out of memory"}


def test_report_takes_the_latest_run_or_a_named_one(state, run, command):
    MadeUpRun(state, run_id="newer").end(1)
    assert command("report").endswith("gpusched-newer.html\n")
    assert command("report", "made") == command("report", "--run", "made-up")
    assert "still going" in Path("gpusched-made-up.html").read_text()
    with pytest.raises(ConfigError, match="No such file or directory"):
        command("report", "--output", "missing/report.html")


def copy_sample(state, name):
    folder = shutil.copytree(Path(__file__).parents[2] / "data" / name, state / "run-sample")
    for path in folder, *folder.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    return StoredRun(state, "sample")


def test_the_sample_of_format_1_stays_readable(state, command):
    stored = copy_sample(state, "run-format-1")
    rows = json.loads(command("results", "--json"))
    assert Counter(row["outcome"] for row in rows) == {"done": 151, "failed": 1}
    assert "kept no parameters" in command.notes and "151 done, 1 failed" in command("runs")
    with pytest.raises(ControlError, match="kept no logs"):
        command("logs", "1.0")
    assert "151 done, 1 failed; retries: 1" in command("status")
    assert "the loss is NaN" in Path(command("report").strip()).read_text()
    timeline = Timeline(stored)
    outcomes = Counter(bar.outcome for lane in timeline.lanes.values() for bar in lane.bars)
    assert outcomes == {"done": 151, "failed": 1, "retried": 1, "interrupted": 1}
    assert [gap.state for gap in timeline.lanes["hostb:0"].outages] == ["drained"]


def test_the_sample_of_format_2_stays_readable(state, command):
    stored = copy_sample(state, "run-format-2")
    assert "5 done, 1 failed" in command("status")
    assert "the loss is NaN" in Path(command("report").strip()).read_text()
    trials = read_trials(stored.status(), stored.events())
    assert [trials[f"1.{n}"].label for n in range(6)] == [f"rate={n + 1}" for n in range(6)]
    assert [point.metrics for point in trials["1.0"].points] == [
        {"loss": n} for n in (1, 0.5, 0.25)
    ]
    assert (trials["1.5"].step, trials["1.5"].metrics) == (0, {"loss": "nan"})
    best = json.loads(command("results", "--json", "--sort", "loss"))[0]
    assert (best["label"], best["outcome"], best["metric.loss"]) == ("rate=1", "done", 0.25)
    assert "5 done, 1 failed" in command("runs")
    (rerun,) = (task for task, trial in trials.items() if trial.points[-1].attempt)
    assert command("logs", rerun) == "training on hostb\ntraining on hosta\n"
    assert "attempt 0 lost: Host hostb is lost" in command.notes


def test_the_sample_of_format_3_stays_readable(state, command):
    copy_sample(state, "run-format-3")
    keys = "outcome", "item.lr", "item.optimizer.name", "result.score", "peak_gpu_memory"
    assert [tuple(map(row.get, keys)) for row in json.loads(command("results", "--json"))] == [
        ("restored", 0.5, "adam", 0.5, None),
        ("done", 0.25, "adam", 0.75, 2 << 28),
        ("failed", 2, "adam", None, 1 << 28),
        ("cancelled", 0.125, "adam", None, 3 << 28),
        ("done", 0.75, "adam", 0.25, 4 << 28),
    ]
    assert "2 done, 1 restored, 1 failed, 1 cancelled" in command("runs", "sweep")
    assert "(sweep)  app.py  ended" in command("status")
    assert "the loss is NaN" in Path(command("report").strip()).read_text()
    assert "step 2" in command("logs", "0.125") and "in hold" in command.notes
