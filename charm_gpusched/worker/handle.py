"""Supervises one runner for its worker: carries out the core's commands and reports events."""

import math
import pickle
import signal
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from typing import Any, Protocol, cast

from ..base.clock import RunningClock
from ..base.loop import Loop
from ..base.model.attempts import Cause, Failure, RunnerSpec
from ..base.program.script import Script
from ..base.text import format_duration
from ..caller_state.mirror import FromRunner
from ..runs.trials.reports import CallbackAnswer
from ..scheduler import messages as m
from ..scheduler.state.batching import HORIZON, MAX_BYTES
from ..values.blobs import Buffer
from ..values.serialize import INLINE_BYTES, Parcel, Payload
from . import failures, protocol
from .execution import Program
from .output import Output
from .process import RunnerProcess
from .report_batcher import ReportBatcher

GRACE = 2.0
"""Seconds that an idle runner gets to exit by itself."""
LEAST_SETUP_TIME = 600.0
"""With a `timeout`, start-up and the initializer get ten times that, and at least this."""
_TIMEOUTS_TO_DIE = 5
"""In units of `host_timeout`. A process with hundreds of GiB can take minutes to go."""
_LONGEST_PAUSE = 0.03
_OVERHEAD = 1e-5
"""Seconds that a runner spends on each task, beside running it."""
_PARTIAL_LINE_DELAY = 0.2
MESSAGE_WINDOW = 256 << 10
"""Bytes of log records after which a runner waits until the caller has dealt with them."""

Entry = tuple[int, int, Payload]
_INDEX, _ATTEMPT, _PAYLOAD = map(itemgetter, range(3))
_KIND = itemgetter(0)


class WorkerServices(Protocol):
    """What a handle needs from the PE that it lives in."""

    loop: Loop
    clock: RunningClock
    pe: int
    pes: int
    address: str
    script: Script | None
    label_output: bool
    host_timeout: float
    write: Callable[[str, bool], None]
    """Shows a task's output. True is for standard error."""

    def report(self, event: object) -> None: ...
    def give_up(self, reason: str) -> None: ...
    def tell_caller(self, job: int, content: object) -> None: ...
    def keep(self, content: int | Sequence[Buffer]) -> object: ...
    def localize(
        self, payloads: list[Payload], then: Callable[[list[Payload]], None], is_own: bool = False
    ) -> None: ...


@dataclass(eq=False)
class _Step:
    """A program or a batch, which waits its turn until its blobs have reached this host."""

    send: Callable[[Sequence[Entry], list[Payload]], None]
    tasks: Sequence[Entry] = ()
    payloads: list[Payload] | None = None
    is_bulky: bool = False
    """Its tasks then go to the runner one by one, or each recall would waste all their bytes."""


def _is_bulky(payloads: list[Payload]) -> bool:
    """Shared values come as bytes once descriptors have run out. A batch carries each once."""
    shared = [pair for each in payloads if isinstance(each, Parcel) for pair in each.shared]
    sizes = {name: len(data) for name, data in shared if isinstance(data, bytes)}
    return sum(sizes.values()) - max(sizes.values(), default=0) > MAX_BYTES


class RunnerHandle:
    def __init__(
        self,
        worker: WorkerServices,
        runner: int,
        spec: RunnerSpec,
        is_spare: bool = False,
    ) -> None:
        self._worker = worker
        self._now = worker.clock.now
        self._id = runner
        self.spec = spec
        self._is_spare = is_spare
        self._may_give_up = is_spare
        """Until it has taken a task, the exit of one that was started ahead is no failure."""
        self._is_mpi = bool(spec.rank and spec.rank.mpi)
        boot = protocol.Boot(worker.script, spec, worker.pe, worker.pes, worker.address, is_spare)
        self._process = RunnerProcess.start(worker.loop, boot)
        place = ",".join(spec.place.devices) or spec.place.host
        label = place if worker.label_output else None
        rank = spec.rank.rank if spec.rank else 0
        self._relay = ReportBatcher(
            runner, rank, worker.report, worker.tell_caller, worker.loop.call_later
        )
        log = self._relay.log
        self._outputs = {
            self._process.stdout: Output(lambda text: worker.write(text, False), label, log),
            self._process.stderr: Output(lambda text: worker.write(text, True), label, log),
        }
        self._steps: deque[_Step] = deque()
        self._sent: deque[Entry] = deque()
        """Tasks that the runner has, in order. The first is running, or about to."""
        self._began = self._now()
        self._is_loading = True
        self._timeout: float | None = None
        self._expected = self._return_after = 0.0
        self._alarm = math.inf
        self._killed_for: tuple[int | None, Failure] | None = None
        """Why we killed it, and in which task."""
        self._is_ending = self._has_ended = self._is_muted = self._flush_is_due = False
        self._message_bytes = 0
        self._awaits_caller = False
        self._process.listen(self._on_readable)
        worker.loop.watch(self._process.exit_report, self._on_exit)

    def send_order(self, order: protocol.Order) -> None:
        if not self._is_ending:
            self._process.send(order)

    def execute(self, command: m.RunnerCommand) -> None:
        if isinstance(command, m.StopRunner):
            self._stop(command.kill)
        elif isinstance(command, m.ResumeLogging):
            self._awaits_caller = False
            self._listen_again()
        elif self._is_ending:
            return  # Its exit will answer for all that it holds.
        elif isinstance(command, m.RunTasks):
            self._expected, self._return_after = command.expected, command.return_after
            self._feed(cast(Sequence[Entry], command.tasks))
        elif isinstance(command, m.LoadJob):
            self._assign(command)
        elif isinstance(command, m.ActivateSpare):
            self._is_spare = False
        elif isinstance(command, m.RecallTasks):
            self._return_all_but_first()
        elif isinstance(command, m.EvictTasks):
            self._evict(command.indices)
        elif isinstance(command, m.AnswerReport):
            self.send_order(cast(CallbackAnswer, command.answer))
        elif isinstance(command, m.JoinGroup):
            self.send_order(protocol.Meet(cast(list[protocol.Offer], command.offers)))

    def _assign(self, command: m.LoadJob) -> None:
        program = cast(Program, command.program)
        self._timeout, self._is_loading = program.timeout, True

        def send(_: object, payloads: list[Payload]) -> None:
            local = replace(program, function=payloads[0], setup=program.setup and payloads[1])
            self.send_order(protocol.Load(command.job, local, command.cores, self._is_spare))

        self._enqueue(_Step(send), [program.function, program.setup or b""])

    def _feed(self, tasks: Sequence[Entry]) -> None:
        self._enqueue(_Step(self._send_batch, tasks), list(map(_PAYLOAD, tasks)))

    def _send_batch(self, tasks: Sequence[Entry], payloads: list[Payload]) -> None:
        if not self._sent:
            self._began = self._now()
        self._sent += tasks
        columns = list(map(_INDEX, tasks)), list(map(_ATTEMPT, tasks)), payloads
        self.send_order(protocol.TaskBatch(self._process.issue_tickets(len(tasks)), *columns))

    def _enqueue(self, step: _Step, payloads: list[Payload]) -> None:
        def on_local(local: list[Payload]) -> None:
            step.payloads = local
            step.is_bulky = bool(step.tasks) and local is not payloads and _is_bulky(local)
            self._send_ready_steps()

        self._steps.append(step)
        self._worker.localize(payloads, on_local, bool(step.tasks) and not self.spec.rank)

    def _send_ready_steps(self) -> None:
        while self._steps and self._steps[0].payloads is not None and not self._is_ending:
            step = self._steps[0]
            if step.is_bulky and len(self._sent) > 1:
                break
            tasks, payloads = step.tasks, step.payloads or []
            if step.is_bulky and len(tasks) > 1:
                step.tasks, step.payloads = tasks[1:], payloads[1:]
                step.send(tasks[:1], payloads[:1])
            else:
                self._steps.popleft().send(tasks, payloads)
        self._set_alarm()

    def _take_back(self) -> list[Entry]:
        """Every task that has not started. Afterwards `_sent` holds at most the running one."""
        unstarted = [self._sent.pop() for _ in range(self._process.revoke_tickets())][::-1]
        unstarted += [task for step in self._steps for task in step.tasks]
        self._steps = deque(step for step in self._steps if not step.tasks)
        self._collect()
        return unstarted

    def _return_all_but_first(self) -> None:
        unstarted = self._take_back()
        if unstarted and not self._sent:
            began = self._began
            self._feed([unstarted.pop(0)])
            self._began = began  # Or a runner that never takes its task would never time out.
        self._worker.report(m.TasksReturned(self._id, [task[0] for task in unstarted]))

    def _evict(self, indices: frozenset[int]) -> None:
        unstarted = self._take_back()
        if self._sent and self._sent[0][0] in indices:
            self._stop(kill=True)
        else:
            self._worker.report(m.TasksReturned(self._id, [task[0] for task in unstarted]))

    def _stop(self, kill: bool) -> None:
        if self._has_ended:
            return
        self._take_back()
        self._is_ending = True
        self._is_muted = self._is_mpi  # mpiexec would complain of how its process ended.
        if kill:
            self._kill()
        else:
            self._process.ask_to_exit()
            self._worker.loop.call_later(GRACE, lambda: self._stop(kill=True))

    def _kill(self, dump_stack: bool = False) -> None:
        self._is_ending = True
        self._process.kill(dump_stack)
        limit = _TIMEOUTS_TO_DIE * self._worker.host_timeout
        deadline = self._now() + limit

        def check() -> None:
            if self._has_ended:
                return
            if self._now() < deadline:
                self._worker.loop.call_later(1, check)
            else:
                self._worker.give_up(
                    f"its runner has outlived SIGKILL by {format_duration(limit)}, so it is stuck "
                    "in the GPU driver or a file system"
                )

        check()

    def _deadlines(self) -> tuple[float, float]:
        """When the tasks behind the running one go back, and when that one times out."""
        if not self._sent or self._is_ending:
            return math.inf, math.inf
        limit = self._timeout or math.inf
        if self._is_loading:
            limit = max(10 * limit, LEAST_SETUP_TIME)
        holds_up = len(self._sent) > 1 or any(step.tasks for step in self._steps)
        return self._began + self._return_after if holds_up else math.inf, self._began + limit

    def _set_alarm(self) -> None:
        due = min(self._deadlines())
        if due < self._alarm:
            self._alarm = due
            self._worker.loop.call_later(due - self._now(), lambda: self._on_alarm(due))

    def _on_alarm(self, due: float) -> None:
        if due != self._alarm or self._is_ending:
            return
        self._alarm = math.inf
        self._collect()
        if self._now() >= min(self._deadlines()):
            self._return_all_but_first()
        if self._now() >= self._deadlines()[1]:
            spent = format_duration(self._now() - self._began)
            what = "its start-up and initializer" if self._is_loading else "it"
            message = f"{what} was killed after {spent} (timeout={self._timeout:g})"
            self._killed_for = self._sent[0][0], Failure(Cause.TIMEOUT, message)
            self._kill(dump_stack=True)
        self._send_ready_steps()

    def _on_readable(self) -> None:
        """Collect, then stop listening while the runner has plenty to do, to wake once for many."""
        self._collect()
        self._send_ready_steps()
        pause = min(len(self._sent) * (self._expected + _OVERHEAD) / 3, _LONGEST_PAUSE)
        if len(self._sent) > 1 and pause > 1e-4 and self._expected < HORIZON:
            self._process.listen(None)
            self._worker.loop.call_later(pause, self._listen_again)

    def _listen_again(self) -> None:
        if not self._has_ended and not self._awaits_caller:
            self._process.listen(self._on_readable)
            self._on_readable()

    def _collect(self) -> None:
        """Report what the runner has replied and printed."""
        # The signal that dumps a timed-out stack can cut a system call short, and the task may
        # then return something that only looks like its result.
        replies = [] if self._killed_for else self._process.replies()
        if replies and max(map(_KIND, replies)) >= protocol.MESSAGE:
            self._forward_messages([data for kind, data, *_ in replies if kind == protocol.MESSAGE])
            for kind, data, *_ in replies:
                if kind == protocol.REPORT:
                    self._relay.report(pickle.loads(data))
            replies = [reply for reply in replies if reply[0] < protocol.MESSAGE]
        self._forward_output()  # Second, so that it covers every task that has replied.
        for kind, alike in groupby(replies, _KIND):
            self._relay.end_reports()
            if kind in (protocol.VALUE, protocol.VALUE_IN_FILE):
                self._report_finished(*list(zip(*alike, strict=True))[1:])
            else:
                for reply in alike:
                    self._on_other_reply(*reply)
        if replies:
            self._began = self._now()
            if not self._sent:
                for output in self._outputs.values():
                    output.end_line()

    def _forward_messages(self, messages: list[bytes]) -> None:
        """While nobody reads its replies, a runner that logs on soon blocks."""
        size = protocol.LENGTH.size
        for job, of_job in groupby(messages, lambda data: protocol.LENGTH.unpack_from(data)[0]):
            pickles = [data[size:] for data in of_job]
            self._relay.log_records(pickles)
            self._message_bytes += sum(map(len, pickles))
            must_wait = self._message_bytes >= MESSAGE_WINDOW and not self._awaits_caller
            if must_wait:
                self._message_bytes, self._awaits_caller = 0, True
                self._process.listen(None)
            self._worker.tell_caller(job, FromRunner(pickles, self._id if must_wait else None))

    def _report_finished(
        self, values: Sequence[Any], starts: Sequence[float], ends: Sequence[float]
    ) -> None:
        if are_kept := not values[0] or max(map(len, values)) > INLINE_BYTES:
            keep, receive = self._worker.keep, self._process.receive_file
            values = [
                data if 0 < len(data) <= INLINE_BYTES else keep([data] if data else receive())
                for data in values
            ]
        indices = [self._sent.popleft()[0] for _ in values]
        self._worker.report(m.TasksFinished(self._id, indices, values, starts, ends, are_kept))

    def _on_other_reply(self, kind: int, data: bytes, start: float, end: float) -> None:
        if kind == protocol.LOADED:
            self._is_loading = self._may_give_up = False
        elif kind == protocol.READY:
            self._worker.report(m.RunnerReady(self._id, *pickle.loads(data)))
        elif kind == protocol.OFFER:
            self._worker.report(m.RankReady(self._id, pickle.loads(data)))
        elif self._sent:
            failure = pickle.loads(data)
            self._relay.flush()
            self._worker.report(
                m.TaskFailed(self._id, self._sent.popleft()[0], failure, start, end)
            )
        else:
            self._killed_for = None, pickle.loads(data)  # A rank could not even make its offer.
            self._kill()

    def _forward_output(self) -> None:
        for descriptor, output in self._outputs.items():
            if (data := self._process.read(descriptor)) and not self._is_muted:
                output.feed(data)
                self._flush_soon(output)

    def _flush_soon(self, output: Output) -> None:
        if output.holds_text and not self._flush_is_due:
            self._flush_is_due = True
            self._worker.loop.call_later(_PARTIAL_LINE_DELAY, self._flush_output)

    def _flush_output(self) -> None:
        self._flush_is_due = False
        for output in self._outputs.values():
            output.flush()
            self._flush_soon(output)

    def _on_exit(self) -> None:
        if not self._process.has_exited():
            return
        code = self._process.exit_code()
        was_asked, self._is_ending, self._has_ended = self._is_ending, True, True
        self._take_back()
        for output in self._outputs.values():
            output.end_line()
        self._relay.flush()
        running = self._sent[0][0] if self._sent else None
        evidence = self._process.stack()
        failure = None
        if self._killed_for:
            running, failure = self._killed_for  # Also a task that the runner never got to take.
            failure = replace(failure, traceback=failure.traceback or evidence)
        elif self._may_give_up and running is None:
            pass
        elif not was_asked or (code and running is not None and not self._is_mpi):
            boot_text = self._outputs[self._process.stderr].boot_text if self._is_loading else ""
            failure = failures.from_exit(
                -signal.SIGTERM if code is None else code, evidence or boot_text
            )
        self._process.close()
        end = time.time()
        start = end - (self._now() - self._began)
        self._worker.report(m.RunnerExited(self._id, running, failure, start, end))
