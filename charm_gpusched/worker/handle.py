"""Supervises one runner process: carries out the scheduler's commands, and reports what happens."""

import math
import signal
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple, cast

from ..base.model.attempts import TIMEOUT_STATUS, Cause, Failure, RunnerSpec
from ..base.text import format_duration
from ..caller_state.mirror import TaskNotice
from ..caller_state.surroundings.log_forwarding import LogEntry
from ..runs.trials.reports import CallbackAnswer, TaskReport
from ..scheduler import messages as m
from ..scheduler.state.batching import LONG_TASK_SECONDS
from ..values.serialize import INLINE_BYTES, Payload
from . import failures, protocol
from .execution import Program, TaskEntry
from .forwarding import TaskForwarder
from .output import OutputSource
from .process import RunnerProcess
from .protocol import RunnerStep
from .services import WorkerServices

_EXIT_SECONDS = 2.0
"""How long an idle runner gets to exit by itself."""
_THREAD_SECONDS = 600.0
"""How long it gets if its tasks have left threads running, which may be saving their results."""
_LEAST_SETUP_SECONDS = 600.0
"""With a `timeout`, start-up and the initializer get ten times that, and at least this."""
_HOST_TIMEOUTS_TO_DIE = 5
"""A killed runner gets this many times `host_timeout` to exit. A large one can take minutes."""
_LONGEST_PAUSE = 0.03
"""The longest time for which the replies of a busy runner are left to gather."""
_SECONDS_BETWEEN_TASKS = 4e-5
_GIL_SECONDS = 2.0
"""How long a request for a stack waits before it takes the GIL to be in native code's hands."""


@dataclass(eq=False)
class _Shipment:
    """A job's program or a batch of tasks, which waits until its data has reached this host."""

    load: m.LoadJob | None = None
    tasks: Sequence[TaskEntry] = ()
    local_payloads: list[Payload] | None = None


class _Blame(NamedTuple):
    """Why the worker has killed a runner, and in which task."""

    task: int | None
    failure: Failure


class RunnerHandle:
    """The worker's side of one runner process. All of it runs in the worker's loop."""

    def __init__(
        self, worker: WorkerServices, runner: int, spec: RunnerSpec, is_spare: bool = False
    ) -> None:
        self._worker = worker
        self._now = worker.clock.now
        self._id = runner
        self.spec = spec
        self._is_mpi = bool(spec.rank and spec.rank.mpi)
        self._awaits_gpus = is_spare
        self._is_unused_spare = is_spare
        """True until a spare has begun a task. If it exits before, no task is to blame."""
        boot = protocol.Boot(worker.script, spec, worker.pe, worker.pes, worker.address, is_spare)
        self._process = RunnerProcess(worker.loop, boot)
        self._forwarder = TaskForwarder(worker, runner, spec)
        self._shipments: deque[_Shipment] = deque()
        self._sent: deque[TaskEntry] = deque()
        """The tasks that the runner has, in order. The first is running, or about to."""
        self._began = self._now()
        """When the first of those began."""
        self._idle_source: OutputSource | None = None
        """Whose output it is when the runner prints without a task: the last one's, if any."""
        self._is_booting = self._is_loading = True
        self._timeout: float | None = None
        self._expected_seconds = self._return_after = 0.0
        self._alarm = math.inf
        self._blame: _Blame | None = None
        self._is_ending = self._has_ended = self._is_muted = self._awaits_threads = False
        self._listen()
        worker.loop.watch(self._process.exit_report, self._on_exit)

    def send_order(self, order: object) -> None:
        if not self._is_ending:
            self._process.send(order)

    def execute(self, command: m.RunnerCommand) -> None:
        """Carry out a command of the scheduler's."""
        match command:
            case m.StopRunner():
                self._stop(command.kill, keeps_stack=bool(self.spec.rank))
            case m.ResumeOutput():
                self._stop_awaiting_caller()
            case _ if self._is_ending:
                pass  # Its exit will answer for all the tasks that it holds.
            case m.RunTasks():
                self._expected_seconds, self._return_after = command.expected, command.return_after
                self._ship_tasks(cast(Sequence[TaskEntry], command.tasks))
            case m.LoadJob():
                program = cast(Program, command.program)
                self._timeout, self._is_loading = program.timeout, True
                self._idle_source = OutputSource(command.job, is_setup=True)
                self._forwarder.begin_job(command.job)
                self._ship(_Shipment(load=command), [program.function])
            case m.ActivateSpare():
                self._awaits_gpus = False
            case m.RecallTasks():
                self._return_all_but_first()
            case m.EvictTasks():
                self._evict(command.indices)
            case m.DumpStack():
                self._process.stacks.ask(self._report_stack, _GIL_SECONDS)
            case m.AnswerReport():
                self.send_order(cast(CallbackAnswer, command.answer))
            case m.JoinGroup():
                offers = cast(list[protocol.RankAddress], command.offers)
                self.send_order(protocol.MeetRanks(offers))

    # Giving the runner work, and taking it back.

    def _ship_tasks(self, tasks: Sequence[TaskEntry]) -> None:
        self._ship(_Shipment(tasks=tasks), [payload for _, _, payload in tasks])

    def _ship(self, shipment: _Shipment, payloads: list[Payload]) -> None:
        """Fetch a shipment's data, and send it to the runner after all earlier shipments."""

        def on_local(local_payloads: list[Payload]) -> None:
            shipment.local_payloads = local_payloads
            shipments = self._shipments
            while shipments and (ready := shipments[0].local_payloads) and not self._is_ending:
                self._send(shipments.popleft(), ready)
            self._set_alarm()

        self._shipments.append(shipment)
        self._worker.localize(payloads, on_local, bool(shipment.tasks) and not self.spec.rank)

    def _send(self, shipment: _Shipment, payloads: list[Payload]) -> None:
        if load := shipment.load:
            program = replace(cast(Program, load.program), function=payloads[0])
            order = protocol.LoadProgram(load.job, program, load.cores, self._awaits_gpus)
            self.send_order(order._replace(initializes_at_once=load.initializes_at_once))
            return
        if not self._sent:
            self._began = self._now()
        self._sent += shipment.tasks
        indices, attempts, _ = zip(*shipment.tasks, strict=True)
        ticket = self._process.issue_tickets(len(indices))
        self.send_order(protocol.TaskBatch(ticket, list(indices), list(attempts), payloads))

    def _take_back(self) -> list[TaskEntry]:
        """Withdraw every task that has not started. Then `_sent` holds at most the running one."""
        unstarted = [self._sent.pop() for _ in range(self._process.revoke_tickets())][::-1]
        unstarted += [task for shipment in self._shipments for task in shipment.tasks]
        self._shipments = deque(shipment for shipment in self._shipments if shipment.load)
        self._collect()
        return unstarted

    def _return_all_but_first(self) -> None:
        unstarted = self._take_back()
        if unstarted and not self._sent:
            began = self._began
            self._ship_tasks([unstarted.pop(0)])
            self._began = began  # A runner that never takes its task must still time out.
        self._report_returned(unstarted)

    def _evict(self, indices: frozenset[int]) -> None:
        unstarted = self._take_back()
        if self._first_task() in indices:
            self._stop(kill=True, keeps_stack=True)
        else:
            self._report_returned(unstarted)
            self._stop_awaiting_caller()  # The tasks may be cancelled because the caller is lost.

    def _report_returned(self, tasks: list[TaskEntry]) -> None:
        self._worker.tell_scheduler(m.TasksReturned(self._id, [index for index, _, _ in tasks]))

    def _report_stack(self, stack: str) -> None:
        if not self._is_ending:
            self._collect()  # If the task has ended meanwhile, the scheduler hears that first.
            self._worker.tell_scheduler(m.StackDumped(self._id, stack))

    def _first_task(self) -> int | None:
        return next((index for index, _, _ in self._sent), None)

    # Time limits.

    def _return_deadline(self) -> float:
        """Return when the tasks that wait behind the running one go back to the scheduler."""
        holds_up = len(self._sent) > 1 or any(shipment.tasks for shipment in self._shipments)
        return self._began + self._return_after if self._sent and holds_up else math.inf

    def _kill_deadline(self) -> float:
        """Return when the running task times out."""
        if not self._sent or not self._timeout or self._is_ending:
            return math.inf
        if self._is_loading:
            return self._began + max(10 * self._timeout, _LEAST_SETUP_SECONDS)
        return self._began + self._timeout

    def _next_deadline(self) -> float:
        return min(self._return_deadline(), self._kill_deadline())

    def _set_alarm(self) -> None:
        if (due := self._next_deadline()) < self._alarm:
            self._alarm = due
            self._worker.loop.call_later(due - self._now(), lambda: self._on_alarm(due))

    def _on_alarm(self, due: float) -> None:
        if due != self._alarm or self._is_ending:
            return
        self._alarm = math.inf
        if self._now() >= self._next_deadline():  # Tasks that have ended since have put it off.
            self._collect()
        if self._now() >= self._next_deadline():
            self._return_all_but_first()
        if self._now() >= self._kill_deadline():
            spent = format_duration(self._now() - self._began)
            what = "its start-up and initializer" if self._is_loading else "it"
            message = f"{what} was killed after {spent} (timeout={self._timeout:g})"
            failure = Failure(Cause.TIMEOUT, message, exit_status=TIMEOUT_STATUS)
            self._blame = _Blame(self._first_task(), failure)
            self._kill(dump_stack=True)
        self._set_alarm()

    # Reading replies and output.

    def _on_readable(self) -> None:
        has_printed = self._collect()
        self._set_alarm()
        # While the runner has many short tasks to go, let replies gather, to wake once for many.
        seconds_of_work = len(self._sent) * (self._expected_seconds + _SECONDS_BETWEEN_TASKS)
        pause = min(seconds_of_work / 3, _LONGEST_PAUSE)
        is_busy = (
            len(self._sent) > 1 and self._expected_seconds < LONG_TASK_SECONDS and pause > 1e-4
        )
        if is_busy and not has_printed:  # A task that has printed may be waiting for us.
            self._listen(to_replies=False)
            self._worker.loop.call_later(pause, self._listen)
        else:
            self._listen()

    def _listen(self, to_replies: bool = True) -> None:
        """Watch the runner's pipes, unless it must wait. Left unread, they soon block it."""
        if not self._has_ended:
            may_read = not self._forwarder.awaits_caller
            self._process.listen(self._on_readable, may_read and to_replies, may_read)

    def _stop_awaiting_caller(self) -> None:
        self._forwarder.awaits_caller = False
        self._listen()

    def _collect(self) -> bool:
        """Pass on what the runner has replied and printed. Return True if it has printed."""
        # The order of these three steps matters. A runner with unread output cannot begin another
        # task, so once its replies are read, we know whose that output is.
        pipes = self._process.pipes_with_output()
        # A task that has timed out stays so, even if it ends while its stack is being read.
        replies = [] if self._blame else self._process.read_replies()
        for kind, alike in groupby(replies, type):
            if kind is tuple:
                self._on_results(cast(Iterable[protocol.ResultReply], alike))
            elif kind in (LogEntry, TaskNotice):
                self._forwarder.take_messages(list(alike))
            else:
                for reply in alike:
                    self._on_reply(reply)
        if RunnerStep.OUTPUT_UNREAD in replies:
            self._forward_output(self._process.pipes_with_output())
            self.send_order(protocol.OutputRead())
        else:
            self._forward_output(pipes)
        return bool(pipes)

    def _on_results(self, results: Iterable[protocol.ResultReply]) -> None:
        values, starts, ends, summaries = zip(*results, strict=True)
        if are_kept := None in values or max(map(len, values)) > INLINE_BYTES:
            values = tuple(map(self._keep_if_large, values))
        indices = self._end_tasks(len(values))
        self._worker.tell_scheduler(
            m.TasksFinished(self._id, indices, values, starts, ends, are_kept, summaries)
        )

    def _keep_if_large(self, value: bytes | None) -> object:
        if value is None:
            return self._worker.keep(self._process.receive_file())
        return self._worker.keep([value]) if len(value) > INLINE_BYTES else value

    def _on_reply(self, reply: object) -> None:
        match reply:
            case RunnerStep.TOP_LEVEL_RAN:
                self._is_booting = False
            case RunnerStep.JOB_LOADED:
                self._is_loading = self._is_unused_spare = False
                self._began = self._now()
            case RunnerStep.AWAITING_THREADS:
                self._awaits_threads = True
            case TaskReport():
                self._forwarder.batcher.report(reply)
            case protocol.StartupCost():
                self._worker.tell_scheduler(m.RunnerReady(self._id, *reply, self._process.pid))
            case protocol.InitializerCost():
                self._worker.tell_scheduler(m.RunnerLoaded(self._id, reply.seconds))
            case protocol.RankAddress():
                self._worker.tell_scheduler(m.RankReady(self._id, reply))
            case protocol.FailureReply() if self._sent:
                (index,) = self._end_tasks(1)
                self._forwarder.batcher.flush()  # The error will point to the task's log.
                self._worker.tell_scheduler(m.TaskFailed(self._id, index, *reply))
            case protocol.FailureReply():  # It is a rank that cannot join its group.
                self._blame = _Blame(None, reply.failure)
                self._kill()

    def _end_tasks(self, count: int) -> list[int]:
        """Note that the runner is done with its first `count` tasks, and return their indices."""
        ended = [self._sent.popleft() for _ in range(count)]
        self._idle_source = self._source_of(ended[-1])
        self._forwarder.end_attempt()
        self._began = self._now()
        return [index for index, _, _ in ended]

    def _forward_output(self, pipes: list[int]) -> None:
        for pipe in pipes:
            if (data := self._process.read(pipe)) and not self._is_muted:
                source = self._source_of(self._sent[0]) if self._sent else self._idle_source
                is_error = pipe == self._process.stderr
                self._forwarder.take_output(data, is_error, None if self._is_booting else source)

    def _source_of(self, task: TaskEntry) -> OutputSource:
        assert self._idle_source  # A job is loaded before its tasks come.
        index, attempt, _ = task
        return OutputSource(self._idle_source.job, self._is_loading, index, attempt)

    # Ending.

    def _stop(self, kill: bool, keeps_stack: bool = False) -> None:
        if self._has_ended:
            return
        self._take_back()
        self._is_ending = True
        self._is_muted = self._is_mpi  # mpiexec would complain of how its process has ended.
        if kill:
            self._kill(dump_stack=keeps_stack and bool(self._sent))
        else:
            self._process.ask_to_exit()
            self._worker.loop.call_later(_EXIT_SECONDS, self._on_slow_exit)

    def _on_slow_exit(self) -> None:
        if self._awaits_threads and not self._has_ended:
            text = "A runner waits for threads that its tasks have started, before it ends."
            self._forwarder.take_messages([TaskNotice(text)])
            self._worker.loop.call_later(_THREAD_SECONDS, lambda: self._stop(kill=True))
        else:
            self._stop(kill=True)

    def _kill(self, dump_stack: bool = False) -> None:
        self._is_ending = True
        self._process.kill(dump_stack)
        self._give_up_if_unkillable(killed_at=self._now())

    def _give_up_if_unkillable(self, killed_at: float) -> None:
        limit = _HOST_TIMEOUTS_TO_DIE * self._worker.host_timeout
        if self._has_ended:
            return
        if self._now() < killed_at + limit:
            self._worker.loop.call_later(1, lambda: self._give_up_if_unkillable(killed_at))
        else:
            self._worker.give_up(
                f"its runner has outlived SIGKILL by {format_duration(limit)}, so it is stuck "
                "in the GPU driver or a file system"
            )

    def _on_exit(self) -> None:
        if not self._process.has_exited():
            return
        code = self._process.exit_code()
        was_asked, self._is_ending, self._has_ended = self._is_ending, True, True
        self._take_back()
        self._forwarder.end_attempt()
        self._forwarder.batcher.flush()
        task, failure, stack = self._first_task(), None, self._process.read_stack()
        if self._blame:
            task, failure = self._blame
            failure = replace(failure, traceback=failure.traceback or stack)
        elif self._has_crashed(code, was_asked):
            errors = self._forwarder.startup_errors if self._is_loading else b""
            failure = failures.from_exit(
                -signal.SIGTERM if code is None else code, stack or errors.decode(errors="replace")
            )
        self._process.close()
        end = time.time()
        start = end - (self._now() - self._began)
        exited = m.RunnerExited(self._id, task, failure, start, end, stack)
        if failure and not was_asked and code in (None, -signal.SIGTERM):
            # SLURM ends a job by signalling one process after another. If this PE is next, the
            # task must not take the blame.
            self._worker.loop.call_later(1, lambda: self._worker.tell_scheduler(exited))
        else:
            self._worker.tell_scheduler(exited)

    def _has_crashed(self, exit_code: int | None, was_asked: bool) -> bool:
        if not self._sent:
            return not was_asked and not self._is_unused_spare
        # It may have died just before we killed it. Under mpiexec, the code does not tell.
        return not was_asked or (bool(exit_code) and not self._is_mpi)
