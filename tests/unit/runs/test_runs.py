import contextlib
import json
import os
import time

import pytest

from charm_gpusched.base.errors import ControlError
from charm_gpusched.runs.records import events
from charm_gpusched.runs.records.commands import Mailbox
from charm_gpusched.runs.records.record import (
    RunRecord,
    StoredRun,
    new_run_id,
    read_status,
    stored_runs,
)
from support.conditions import require, wait_until

LIVE = """
    import pathlib, sys
    from charm_gpusched.runs.records.record import RunRecord
    record = RunRecord(pathlib.Path(sys.argv[1]), "live")
"""
DRAIN = {"run": "r", "verb": "drain", "target": "0"}


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def record(state):
    with contextlib.closing(RunRecord(state, "r")) as record:
        yield record


@pytest.fixture
def run(state, record):
    return StoredRun(state, "r")


@pytest.fixture
def mailbox(record):
    return Mailbox(record.folder, "r")


def backdate(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def ran(*indices):
    starts = [1e9 + index for index in indices]
    place = {"job": 1, "host": "a", "gpus": ["a:0"]}
    times = {"starts": starts, "ends": [start + 0.25 for start in starts]}
    return {"event": "ran", **place, "indices": list(indices), **times}


def test_run_ids_are_unique_and_sort_by_time(monkeypatch):
    assert len({new_run_id() for _ in range(20)}) == 20
    moments = iter(range(1_799_999_999 * 10**9, 1_800_000_001 * 10**9, 7 * 10**6))
    monkeypatch.setattr(time, "time_ns", lambda: next(moments))
    ids = [new_run_id() for _ in range(280)]
    assert ids == sorted(ids)


def test_status_is_private_and_ends_with_the_record(state, record, run):
    assert read_status(state, "r") is None
    record.publish({**run.status(), "script": "app.py"})
    assert read_status(state, "r")["script"] == "app.py"
    assert run.status()["state"] == "running"
    assert {path.stat().st_mode & 0o077 for path in state.rglob("*")} == {0}
    record.close()
    assert run.status()["state"] == "ended"


def test_an_unusable_state_dir_raises_oserror(state):
    state.write_text("a file")
    with pytest.raises(OSError):
        RunRecord(state, "r")


def test_a_newer_format_is_refused(record, run):
    record.publish({"format": 4})
    with pytest.raises(ControlError, match="newer charm_gpusched"):
        run.status()


def test_a_silent_run_is_computing_until_it_is_killed(state, background):
    # A child that main() has forked outlives it here, and must not keep it looking alive.
    process = background(f"{LIVE}\n    import os\n    os.fork() or os._exit(len(input()))", state)
    run = StoredRun(state, "live")
    backdate(run.folder / "events.jsonl", 60)
    status = run.status()
    assert (status["state"], status["computing"]) == ("running", True)
    process.kill()
    wait_until(lambda: run.status()["state"] == "dead")
    assert not run.status()["computing"]


def test_without_flock_a_run_lives_by_its_heartbeat(state, background, without_flock, short_watch):
    process = background(LIVE, state)
    run = StoredRun(state, "live")
    backdate(run.folder / "alive", 30)
    assert run.is_alive()
    process.kill()
    process.wait(30)
    short_watch()
    backdate(run.folder / "alive", 30)
    assert run.status()["state"] == "dead"


def test_no_record_is_deleted_unasked(state):
    RunRecord(state, "night").close()
    backdate(state / "run-night/events.jsonl", 1e8)
    (state / "run-notes").mkdir()
    for number in range(52):
        RunRecord(state, f"short-{number}").close()
    assert [run.id for run in stored_runs(state)][0::52] == ["night", "short-9"]


def test_events_are_read_back_without_a_torn_line(record, run):
    logged = [{"event": "job", "time": 1.5, "job": 1, "function": "\ud800\n"}, ran(5, 3, 9)]
    for event in logged:
        record.events.append(event)
    record.publish({})
    with (run.folder / "events.jsonl").open("a") as file:
        file.write('{"event":"ran","job":1,"ho')
    assert list(run.events()) == logged


def test_an_endless_log_folds_tasks_and_then_stops(record, run, monkeypatch):
    monkeypatch.setattr(events, "DETAILED_TASKS", 4)
    monkeypatch.setattr(events, "DESCRIBED_TASKS", 0)
    monkeypatch.setattr(events, "MAX_BYTES", 1000)
    for first in range(0, 1000, 2):
        record.events.append(ran(first, first + 1))
    record.events.append({"event": "end", "time": 2e9})
    record.close()
    logged = list(run.events())
    kinds = [event["event"] for event in logged]
    assert kinds == ["ran", "ran", *["span"] * (len(kinds) - 4), "full", "end"]
    assert (logged[2]["count"], logged[2]["start"], logged[2]["end"]) == (2, 1e9 + 4, 1e9 + 5.25)
    assert (run.folder / "events.jsonl").stat().st_size < 1100


def test_reports_have_a_cap_of_their_own_and_crowd_out_no_attempt(record, run, monkeypatch):
    monkeypatch.setattr(events, "MAX_BYTES", 140)
    for step in range(100):
        record.events.append({"event": "report", "step": step})
    record.events.append(ran(0, 1))
    record.close()
    kinds = [event["event"] for event in run.events()]
    assert kinds == [*["report"] * 5, "reports_full", "ran"]


def test_a_huge_traceback_keeps_both_ends(record, run):
    record.events.append({"event": "attempt", "traceback": f"first{'-' * 10**6}last"})
    record.close()
    (event,) = run.events()
    text = event["traceback"]
    assert text.startswith("first") and text.endswith("last") and len(text) < 17_000


def test_commands_are_taken_once_in_order_unless_withdrawn(mailbox):
    mailbox.send("drain", "0", True)
    mailbox.withdraw(mailbox.send("cancel", "1.3", False))
    mailbox.send("resume", "0", False)
    taken = [(one.verb, one.target, one.graceful) for one in mailbox.take()]
    assert taken == [("drain", "0", True), ("resume", "0", False)]
    assert mailbox.take() == []


def written(content, then=lambda path: None):
    def write(path):
        path.touch(0o600)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        then(path)

    return write


def give_away(path):
    require(os.geteuid() == 0, "only root can give a file away")
    os.chown(path, 12345, -1)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (written('{"run": '), "damaged"),
        (written("[" * 4000), "damaged"),
        (written([1]), "damaged"),
        (written({**DRAIN, "verb": ["explode"]}), "verbs"),
        (written({**DRAIN, "target": 0}), "target"),
        (written({**DRAIN, "graceful": "no"}), "true or false"),
        (written({**DRAIN, "run": "other"}), "another run"),
        (written({**DRAIN, "target": "0" * 5000}), "larger than"),
        (written(DRAIN, lambda path: backdate(path, 4000)), "more than an hour ago"),
        (written(DRAIN, lambda path: path.chmod(0o666)), "other users can write"),
        (written(DRAIN, give_away), "another user"),
        (os.mkfifo, "not a regular file"),
        (os.mkdir, "not a regular file"),
        (lambda path: path.symlink_to(path.parent.parent / "events.jsonl"), "symbolic link"),
    ],
)
def test_a_bad_command_is_refused_and_harms_no_other(mailbox, run, make, reason):
    make(run.folder / "commands/0-bad")
    good = mailbox.send("resume", "0", False)
    assert [command.request for command in mailbox.take()] == [good]
    answer = mailbox.read_answer("0-bad")
    assert not answer.ok and reason in answer.message
    assert not list((run.folder / "commands").iterdir())
    assert (run.folder / "events.jsonl").exists()
