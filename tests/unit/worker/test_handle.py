"""The races between a worker and its runner, with a runner whose every step a test takes."""

import os
import signal
import time
from collections import deque

import pytest

from charm_gpusched.base.clock import TICK_SECONDS, RunningClock
from charm_gpusched.base.loop import Loop
from charm_gpusched.base.model.attempts import Cause, Failure, Place, RunnerSpec
from charm_gpusched.scheduler import messages as m
from charm_gpusched.worker import handle, protocol
from charm_gpusched.worker.execution import Program
from charm_gpusched.worker.output import LineMarker

SPEC = RunnerSpec(Place("a"), (), (), 1, (0,), 1)


class Process:
    stdout, stderr, pid = 1, 2, 3

    def __init__(self, *_):
        self.exit_report, self._report = os.pipe()
        self.orders, self.tickets, self._replies = [], 0, []
        self.was_killed = self._has_exited = False
        self._output = b""

    # The runner's steps.

    def begin(self):
        assert self.tickets
        self.tickets -= 1

    def reply(self, reply=(b"result", 0, 1, None)):
        self._replies.append(reply)

    def print(self, text):
        self._output += text.encode()

    def exit(self, code=None):
        self._has_exited, self._code = True, code
        os.close(self._report)

    # What the handle uses.

    def listen(self, callback, to_replies, to_output):
        self.on_readable, self.is_read = callback, to_replies or to_output

    def send(self, order):
        self.orders.append(order)

    def issue_tickets(self, count):
        self.tickets += count

    def revoke_tickets(self):
        count, self.tickets = self.tickets, 0
        return count

    def read_replies(self):
        replies, self._replies = self._replies, []
        return replies

    def kill(self, dump_stack=False):
        self.was_killed = True

    def pipes_with_output(self):
        return [self.stdout] if self._output else []

    def read(self, _):
        output, self._output = self._output, b""
        return output

    def has_exited(self):
        return self._has_exited

    def exit_code(self):
        return self._code

    def read_stack(self):
        return ""

    def close(self):
        pass


class Worker:
    pe, pes, address, script, label_output = 1, 2, "a", None, True
    host_timeout = 60

    def __init__(self, monkeypatch):
        self.now, self.cpu_time, self.loop = 0.0, 0.0, Loop()
        self.events, self.downloads = [], deque()
        self.reasons_to_give_up, self.shown, self.is_window_full = [], [], False
        self.marker = LineMarker()
        self.give_up = self.reasons_to_give_up.append
        self.tell_scheduler, self.tell_caller = self.events.append, None
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        monkeypatch.setattr(handle, "RunnerProcess", Process)
        monkeypatch.setattr(time, "process_time", lambda: self.cpu_time)
        self.clock = RunningClock(longest_gap=0.5)
        self.loop.every(TICK_SECONDS, self.clock.now)
        self.handle = handle.RunnerHandle(self, 1, SPEC)
        self.process = self.handle._process
        self.handle.execute(m.LoadJob(1, 1, Program(b"function", timeout=10), (0,)))
        self.process.reply(protocol.RunnerStep.TOP_LEVEL_RAN)
        self.process.reply(protocol.RunnerStep.JOB_LOADED)
        self.process.on_readable()

    def localize(self, payloads, then, is_private):
        self.downloads.append(lambda: then(payloads)) if b"far" in payloads else then(payloads[:])

    def send_messages(self, job, runner, messages):
        self.shown += [self.marker.marked(message.text, message.mark) for message in messages]
        return self.is_window_full

    def feed(self, *indices, payload=b"near"):
        self.handle.execute(m.RunTasks(1, [(index, 0, payload) for index in indices], 1, 5))

    def wait(self, seconds=0, is_stopped=False):
        self.now += seconds
        self.cpu_time += 0 if is_stopped else seconds
        self.loop.turn(0)

    def said(self):
        """Each event by its name, with the tasks that it is about."""
        return [
            (type(e).__name__, getattr(e, "indices", getattr(e, "task", None))) for e in self.events
        ]

    def batches(self):
        batches = [order for order in self.process.orders if isinstance(order, protocol.TaskBatch)]
        return [batch.indices for batch in batches]


@pytest.fixture
def worker(monkeypatch):
    return Worker(monkeypatch)


def test_a_recall_returns_exactly_what_has_not_begun(worker):
    worker.feed(0, 1, 2, 3)
    worker.process.begin()
    worker.process.reply()
    worker.process.begin()  # Before the worker has heard that the first one ended.
    worker.handle.execute(m.RecallTasks(1))
    assert worker.said() == [("TasksFinished", [0]), ("TasksReturned", [2, 3])]


def test_a_recall_between_two_tasks_leaves_the_runner_one(worker):
    worker.feed(0, 1, 2)
    worker.handle.execute(m.RecallTasks(1))
    assert worker.said() == [("TasksReturned", [1, 2])] and worker.process.tickets == 1


def test_a_cancelled_task_that_has_just_ended_costs_the_next_one_nothing(worker):
    worker.feed(0, 1)
    worker.process.begin()
    worker.process.reply()
    worker.process.begin()
    worker.handle.execute(m.EvictTasks(1, frozenset([0])))
    assert (
        worker.said() == [("TasksFinished", [0]), ("TasksReturned", [])]
        and not worker.process.was_killed
    )


def test_a_cancelled_task_that_runs_is_killed_without_blame(worker):
    worker.feed(0, 1)
    worker.process.begin()
    worker.handle.execute(m.EvictTasks(1, frozenset([0])))
    worker.feed(2)
    assert worker.process.was_killed and not worker.process.tickets
    worker.process.exit()
    worker.wait()
    assert worker.said() == [("RunnerExited", 0)] and worker.events[0].failure is None


def test_a_crash_keeps_earlier_results_and_blames_only_the_running_task(worker):
    worker.feed(0, 1, 2, 3)
    for reply in (b"result", 0, 1, None), protocol.FailureReply(Failure(Cause.ERROR, "no")):
        worker.process.begin()
        worker.process.reply(reply)
    worker.process.begin()
    worker.process.exit(-signal.SIGSEGV)
    worker.wait()
    assert worker.said() == [("TasksFinished", [0]), ("TaskFailed", 1), ("RunnerExited", 2)]
    assert "SIGSEGV" in worker.events[-1].failure.message


def test_a_result_that_is_there_at_the_deadline_counts(worker):
    worker.feed(0)
    worker.process.begin()
    worker.process.reply()
    worker.wait(11)
    assert worker.said() == [("TasksFinished", [0])] and not worker.process.was_killed


def test_time_for_which_the_worker_was_stopped_does_not_count(worker):
    worker.feed(0)
    worker.process.begin()
    worker.wait(1000, is_stopped=True)
    for _ in range(36):  # It sleeps, as an idle worker does.
        worker.wait(0.25, is_stopped=True)
    assert not worker.process.was_killed
    for _ in range(4):
        worker.wait(0.25, is_stopped=True)
    assert worker.process.was_killed


def test_output_belongs_to_the_task_after_the_last_that_has_replied(worker):
    worker.feed(0, 1, 2)
    worker.process.reply()
    worker.process.print("no end")
    worker.process.reply(protocol.RunnerStep.OUTPUT_UNREAD)
    worker.process.on_readable()
    assert isinstance(worker.process.orders[-1], protocol.OutputRead)
    worker.process.reply()
    worker.process.print("last\n")
    worker.process.on_readable()
    assert worker.shown == ["[1.1 a] no end\n", "[1.2 a] last\n"]


@pytest.mark.parametrize("command", [m.ResumeOutput(1), m.EvictTasks(1, frozenset([1]))])
def test_a_runner_is_not_read_until_its_caller_has_caught_up_or_cancels(worker, command):
    worker.feed(0, 1)
    worker.process.begin()
    worker.is_window_full = True
    worker.process.print("much\n")
    worker.process.on_readable()
    worker.wait(1)
    assert not worker.process.is_read
    worker.handle.execute(command)
    assert worker.process.is_read


def test_a_runner_that_cannot_be_killed_costs_its_worker_after_some_minutes(worker):
    worker.feed(0)
    worker.process.begin()
    worker.wait(11)
    worker.wait(290)
    assert worker.process.was_killed and not worker.reasons_to_give_up
    worker.wait(20)
    (reason,) = worker.reasons_to_give_up
    assert "outlived SIGKILL by 5m" in reason


def test_what_a_task_returns_once_it_is_being_killed_does_not(worker):
    worker.feed(0, 1)
    worker.process.begin()
    worker.wait(6)
    assert worker.said() == [("TasksReturned", [1])]
    worker.wait(5)
    worker.process.reply()
    worker.process.exit()
    worker.wait()
    assert worker.said()[-1] == ("RunnerExited", 0) and ("TasksFinished", [0]) not in worker.said()
    assert worker.events[-1].failure.cause is Cause.TIMEOUT


def test_tasks_keep_their_order_when_their_data_does_not(worker):
    worker.feed(0, payload=b"far")
    worker.feed(1)
    assert not worker.batches()
    worker.downloads.pop()()
    assert worker.batches() == [[0], [1]]


def test_a_task_that_was_returned_does_not_start_when_its_data_comes(worker):
    worker.feed(0)
    worker.process.begin()
    worker.feed(1, payload=b"far")
    worker.handle.execute(m.RecallTasks(1))
    worker.downloads.pop()()
    assert worker.said() == [("TasksReturned", [1])] and worker.batches() == [[0]]
