import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from charm_gpusched.base.errors import ControlError
from charm_gpusched.runs.records import control
from charm_gpusched.runs.records.commands import Mailbox
from charm_gpusched.runs.records.control import RunConnection, connect
from charm_gpusched.runs.records.record import RunRecord, StoredRun
from charm_gpusched.scheduler.messages import ControlAnswer
from support.conditions import wait_until


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("CHARM_GPUSCHED_STATE_DIR", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    # These runs do not keep publishing.
    monkeypatch.setattr("charm_gpusched.runs.records.record.STALE_SECONDS", 600)
    return tmp_path


@pytest.fixture
def sender():
    with ThreadPoolExecutor(1) as thread:
        yield thread.submit


@pytest.fixture
def record(state, sender):
    """Closed before the sender is waited for, which ends a command that a failure left waiting."""
    with contextlib.closing(RunRecord(state, "1-first")) as record:
        yield record


@pytest.fixture
def mailbox(record):
    return Mailbox(record.folder, "1-first")


def test_without_any_run_the_state_dir_is_named(state):
    with pytest.raises(ControlError, match=f"No run of yours is recorded in {state}"):
        connect()


def test_the_one_live_run_is_found_and_several_are_listed(state, record):
    RunRecord(state, "3-over").close()
    assert connect().run == "1-first"
    with contextlib.closing(RunRecord(state, "2-second")):
        with pytest.raises(ControlError, match=r"--run ID:\n  1-first  running.*\n  2-second"):
            connect()
        assert connect("2-").run == connect("second").run == "2-second"
        with pytest.raises(ControlError, match=r"no run '\.\./x'"):
            connect("../x")
    record.close()
    assert (connect().run, connect().status()["state"]) == ("3-over", "ended")
    with pytest.raises(ControlError, match="has ended"):
        connect().drain(0)


def test_a_command_waits_through_a_note_for_its_answer(state, record, mailbox, sender):
    notes = []
    sent = sender(RunConnection(StoredRun(state, "1-first"), notes.append).drain, 0, graceful=True)
    (command,) = wait_until(mailbox.take)
    assert (command.verb, command.target, command.graceful) == ("drain", "0", True)
    mailbox.answer(ControlAnswer(command.request, True, "task 1.3 must finish first", pending=True))
    wait_until(lambda: notes)
    assert not sent.done()
    mailbox.answer(ControlAnswer(command.request, True, "drained"))
    record.close()
    assert (sent.result(30), notes) == ("drained", ["task 1.3 must finish first"])
    assert not list(state.glob("*/answers/*"))


def test_a_refusal_is_raised_as_plain_text(mailbox, sender):
    sent = sender(connect().cancel, "9.9")
    (command,) = wait_until(mailbox.take)
    mailbox.answer(ControlAnswer(command.request, False, "no task \x1b[2J"))
    assert str(sent.exception(30)) == r"no task \x1b[2J"


def test_a_command_does_not_outwait_its_run(record, mailbox, sender):
    sent = sender(connect().drain, 0, graceful=True)
    (command,) = wait_until(mailbox.take)
    mailbox.answer(ControlAnswer(command.request, True, "wait", pending=True))
    record.close()
    assert "has ended" in str(sent.exception(30))


def test_a_command_to_a_computing_run_is_pending_and_stays_queued(state, mailbox):
    os.utime(state / "run-1-first/events.jsonl", (0, 0))
    with pytest.raises(ControlError, match=r"pending: main\(\) of run 1-first is computing"):
        connect().resume("hosta:1")
    assert connect().status()["pending_commands"] == 1
    assert [command.target for command in mailbox.take()] == ["hosta:1"]


def test_a_command_that_is_never_answered_gives_up(record, monkeypatch):
    monkeypatch.setattr(control, "_TIMEOUT_SECONDS", 0)
    with pytest.raises(ControlError, match="has not confirmed it"):
        connect().resume(0)


def test_an_interrupted_command_is_withdrawn(mailbox, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("time.sleep", interrupt)
        connect().drain(0)
    assert mailbox.take() == []


def test_a_priority_reaches_the_run_and_the_waiting_tasks_come_back(mailbox, sender):
    sent = sender(lambda run: (run.priority("1.3", -2), run.waiting()), connect())
    (command,) = wait_until(mailbox.take)
    assert (command.verb, command.target, command.priority) == ("priority", "1.3", -2)
    mailbox.answer(ControlAnswer(command.request, True, "moved"))
    (command,) = wait_until(mailbox.take)
    mailbox.answer(ControlAnswer(command.request, True, "", tasks=[{"task": "1.3"}]))
    assert sent.result(30) == ("moved", [{"task": "1.3"}])
