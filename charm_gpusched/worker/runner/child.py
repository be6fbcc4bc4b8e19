"""The runner process: runs the script up to `charm.start`, then tasks until it is told to stop."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import ctypes
import faulthandler
import gc
import importlib
import io
import os
import pickle
import select
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from ...base.model.attempts import Cause, Failure
from ...base.processes import environment, reaper
from ...base.program import rerun, script
from ...caller_state.log_forwarding import LogEntry
from ...caller_state.mirror import Mirror, TaskNotice
from ...caller_state.process_state import ProcessState, watch_calls
from ...hosts.cuda import has_cuda_context
from ...runs.trials.context import Context, running_attempt
from ...runs.trials.reports import CallbackAnswer, Progress, Reporter
from ...values.blobs import file_holding, write_all
from ...values.serialize import Packed, unpack
from .. import failures, protocol
from ..execution import Executor
from ..protocol import (
    REPLY,
    TICKET,
    Boot,
    Descriptors,
    Forget,
    Load,
    Order,
    TaskBatch,
    UpdateGlobal,
)
from . import gpu_binding, spawning

if TYPE_CHECKING:
    from ..groups.group import Member

_JOIN_SECONDS = 120
_LINE_BUFFERED = 1
_SHORT_REPLY = select.PIPE_BUF - REPLY.size
"""No signal can cut such a write in two."""


def main(*descriptors: int) -> NoReturn:
    Child(Descriptors(*descriptors)).boot()


class Child:
    def __init__(self, descriptors: Descriptors) -> None:
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        self._descriptors = descriptors
        self._socket = socket.socket(fileno=descriptors.orders)
        self._orders = self._socket.makefile("rb")
        self._outputs = os.dup(1), os.dup(2)  # A task may redirect the originals.
        self._reading = threading.RLock()
        self._held_orders: deque[Order] = deque()
        """Those that came while a task waited for the answer to its report."""
        self._boot: Boot = self._next_order()
        spec = self._boot.spec
        place = spec.place
        base = Context(place.host, self._boot.pe, list(place.gpu_ids), list(spec.gpu_uuids))
        self._executor = Executor(base, spec.gpu_fraction)
        self._executor.reporter = Reporter(self._report)
        self._member: Member | None = None
        if spec.rank:
            from ..groups import group

            self._member = group.Member(spec.rank, self._boot.address)
        self._job = 0
        self._to_load: Load | None = None
        self._ticket = b""
        """One that has been read, and not yet used."""
        self._trouble: Failure | None = None
        """A failure outside any task, which the next one reports."""
        self._cores: tuple[int, ...] = ()
        self._is_forked = False
        self._guard = contextlib.ExitStack()
        self._state: ProcessState | None = None
        """The process as the job's setup left it."""
        self._early_orders: list[Order] = []
        self._is_ready = False
        self._start_seconds = 0.0
        self._replying = threading.RLock()
        """Any thread of a task may log."""

    def boot(self) -> NoReturn:
        self._began = time.monotonic()
        faulthandler.enable(self._descriptors.stack)
        faulthandler.register(reaper.DUMP_STACK_AND_KILL, self._descriptors.stack)
        os.register_at_fork(after_in_child=lambda: setattr(self, "_is_forked", True))
        libc = ctypes.CDLL(None)
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _LINE_BUFFERED, 0)
        self._pin(self._boot.spec.cores)
        watch_calls()
        os.environ.update(self._boot.hidden_variables)
        # A top level that sets CUDA_VISIBLE_DEVICES has thereby chosen the pool's GPUs: no warning.
        self._guard.enter_context(gpu_binding.kept(lambda _: None))
        time.sleep(self._boot.spec.delay)
        if self._member and self._member.joins_first:
            self._join_first(self._member)
        script.instead_of_start = self._serve
        script.position = self._boot.pe, self._boot.pes
        if self._boot.script:
            rerun.mark_runner(self._boot.script.path, self._descriptors.stack)
            with self._noting_trouble("the script's top level failed in a runner: "):
                self._boot.script.run()
        else:
            sys.modules["__main__"] = ModuleType("__main__")  # Without the names that started us.
            vars(sys.modules["__main__"])["__builtins__"] = builtins
            spawning.pass_globals_on(self._executor.parcels_of_globals)
        self._serve()

    def _serve(self) -> NoReturn:
        """Called from inside `charm.start`, so whatever the script holds open there stays open."""
        self._start_seconds = time.monotonic() - self._began
        self._exit_if_unfit_to_wait()
        self._guard.close()
        self._guard.enter_context(gpu_binding.kept(self._warn))
        if self._boot.script:
            script.mark_top_level()
        # As in a PE. The script's handlers may tidy up what other runners still use.
        atexit._clear()
        self._executor.mirror = self._mirror = Mirror(
            self._tell_caller,
            running_attempt,
            lambda path: rerun.mark_runner(path, self._descriptors.stack),
        )
        self._mirror.own_variables |= environment.fixed_for(self._boot.spec)
        if self._member and not self._member.joins_first:
            self._offer(self._member)
        for order in self._early_orders:
            self._execute(order)
        while True:
            self._execute(self._next_order())

    def _offer(self, member: Member) -> None:
        offer = None
        with self._noting_trouble(""):
            offer = member.offer()
        self._exit_if_unfit_to_wait()
        # The other ranks would wait in MPI for one that is in trouble, so it says so at once.
        kind = protocol.FAILURE if self._trouble else protocol.OFFER
        self._reply(kind, pickle.dumps(self._trouble or offer))

    def _join_first(self, member: Member) -> None:
        self._offer(member)
        while not isinstance(order := self._next_order(), protocol.Meet):
            self._early_orders.append(order)
        self._execute(order)

    def _execute(self, order: Order) -> None:
        if isinstance(order, TaskBatch):
            self._run(order)
        elif isinstance(order, Load):
            if self._state and not self._state.is_restored:
                self._undo_changes()
            self._job, self._to_load = order.job, order
            self._pin(order.cores)
            if order.is_ahead:
                self._label(b"%d.setup" % self._job)
                self._load_function(order)
                self._exit_if_unfit_to_wait()
        elif isinstance(order, Forget):
            self._executor.forget(order.blob)
        elif isinstance(order, UpdateGlobal):
            self._update_global(order)
        elif isinstance(order, protocol.Meet) and self._member and (rank := self._boot.spec.rank):
            with self._noting_trouble("the group could not be joined: "):
                # MPI waits for ever for a rank that it cannot reach. This makes that a crash.
                faulthandler.dump_traceback_later(
                    _JOIN_SECONDS, file=self._descriptors.stack, exit=True
                )
                comm, base = self._member.join(order.offers), self._executor.base
                faulthandler.cancel_dump_traceback_later()
                self._executor.base = replace(
                    base, rank=rank.rank, world_size=rank.world_size, comm=comm
                )

    def _update_global(self, order: UpdateGlobal) -> None:
        """What cannot be loaded here, such as a proxy, goes: a stale value would mislead."""
        module = sys.modules.get(order.module)
        try:
            setattr(importlib.import_module(order.module), order.name, unpack(order.value))
            self._mirror.globals.note_update(order.module, order.name)
        except Exception as error:
            if module:
                vars(module).pop(order.name, None)
            self._label(b"%d.setup" % self._job)
            print(f"updateGlobals: {order.name} does not reach runners: {error}", file=sys.stderr)

    def _run(self, batch: TaskBatch) -> None:
        """Spelled out, as each call of a method here would cost a short task 2% of its time."""
        (out, err), replies, lock = self._outputs, self._descriptors.replies, self._replying
        ticket, run, now, write = batch.ticket, self._executor.run, time.time, os.write
        label = b"%s%d.%%d.%%d%s" % (protocol.LABEL_START, self._job, protocol.LABEL_END)
        for index, attempt, payload in zip(*batch[1:], strict=True):
            try:
                self._ticket = self._ticket or os.read(self._descriptors.tickets, TICKET.size)
            except BlockingIOError:
                break  # The worker has taken the task back.
            if self._ticket != ticket:
                break  # Likewise, and this ticket belongs to a later batch.
            self._ticket = b""
            if self._to_load:
                self._load(self._to_load, index, attempt)
            write(out, marker := label % (index, attempt))
            write(err, marker)
            start = now()
            outcome = self._trouble or run(index, attempt, payload)
            if self._is_forked:
                os._exit(0)  # A child that the task forked has wandered back here.
            if type(outcome) is bytes and len(outcome) < _SHORT_REPLY:
                with lock:
                    write(replies, REPLY.pack(protocol.VALUE, len(outcome), start, now()) + outcome)
            else:
                self._reply_with(outcome, start)
            if self._state and self._state.needs_restoring():
                self._undo_changes()

    def _reply_with(self, outcome: bytes | Packed | Failure, start: float) -> None:
        if isinstance(outcome, bytes):
            self._reply(protocol.VALUE, outcome, start)
        elif isinstance(outcome, Packed):
            self._reply_large(outcome, start)
        else:
            self._reply(protocol.FAILURE, pickle.dumps(outcome), start)
            if outcome.cause.spoils_runner:
                threading.Event().wait()  # Start nothing more: the kill is on its way.

    def _load(self, order: Load, index: int, attempt: int) -> None:
        if self._member:
            self._member.release_port()
        if not self._trouble:
            self._label(b"%d.%d.%d.setup" % (self._job, index, attempt))
            self._load_function(order)
            if not self._is_ready and not self._trouble:
                self._is_ready = True
                start = self._start_seconds, _own_memory(), has_cuda_context()
                self._reply(protocol.READY, pickle.dumps(start))
            self._trouble = self._trouble or self._executor.initialize(order.job, order.program)
            self._reply(protocol.LOADED)
        self._to_load, self._state = None, None if self._member else ProcessState()

    def _load_function(self, order: Load) -> None:
        began = time.monotonic()
        self._trouble = self._trouble or self._executor.load_function(order.job, order.program)
        self._start_seconds += time.monotonic() - began

    def _exit_if_unfit_to_wait(self) -> None:
        """A spare's trouble may come from its early start. Its replacement will show."""
        if self._boot.is_spare and (self._trouble or has_cuda_context()):
            os._exit(0)

    def _undo_changes(self) -> None:
        if self._state and (lasting := self._state.restore()):
            self._warn(f"A task has changed {lasting} for good, so its runner is replaced.")
            _exit_gently()

    def _warn(self, text: str) -> None:
        self._tell_caller(TaskNotice(text))

    def _label(self, label: bytes) -> None:
        marker = protocol.LABEL_START + label + protocol.LABEL_END
        for output in self._outputs:
            os.write(output, marker)

    def _reply(self, kind: int, data: bytes = b"", start: float = 0) -> None:
        header = REPLY.pack(kind, len(data), start, time.time())
        with self._replying:
            write_all(self._descriptors.replies, header + data)

    def _tell_caller(self, message: LogEntry | TaskNotice) -> None:
        if not self._is_forked:
            self._reply(protocol.MESSAGE, protocol.LENGTH.pack(self._job) + pickle.dumps(message))
        elif isinstance(message, LogEntry):  # Its writes could land inside the runner's.
            print(message.record["msg"], file=sys.stderr)

    def _report(self, progress: Progress) -> CallbackAnswer | None:
        if progress.question is None:
            self._reply(protocol.REPORT, pickle.dumps(progress))
            return None
        with self._reading:
            self._reply(protocol.REPORT, pickle.dumps(progress))
            while True:
                if not isinstance(order := self._read_order(), CallbackAnswer):
                    self._held_orders.append(order)
                elif order.question == progress.question:  # An earlier wait may have been cut off.
                    return order

    def _reply_large(self, packed: Packed, start: float) -> None:
        file = file_holding(packed.parts)
        if file is None:
            self._reply(protocol.VALUE, b"".join(packed.parts), start)
            return
        socket.send_fds(self._socket, [b"."], [file])
        os.close(file)
        self._reply(protocol.VALUE_IN_FILE, start=start)

    def _next_order(self) -> Any:
        with self._reading:
            return self._held_orders.popleft() if self._held_orders else self._read_order()

    def _read_order(self) -> Any:
        header = self._orders.read(protocol.LENGTH.size)
        if not header:
            _exit_gently()
        return pickle.loads(self._orders.read(*protocol.LENGTH.unpack(header)))

    def _pin(self, cores: tuple[int, ...]) -> None:
        if cores != self._cores:
            self._cores = cores
            for thread in os.listdir("/proc/self/task"):
                with contextlib.suppress(OSError):  # A cpuset may forbid the other PEs' cores.
                    os.sched_setaffinity(int(thread), cores)

    @contextlib.contextmanager
    def _noting_trouble(self, doing: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._trouble = self._trouble or failures.from_exception(error, Cause.SETUP, doing)


def _own_memory() -> int:
    """Resident bytes, without the files that other processes map too."""
    with open("/proc/self/statm") as file:
        _, resident, shared, *_ = map(int, file.read().split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def _exit_gently() -> NoReturn:
    """Run the exit handlers that tasks registered, and flush the files that they left open."""
    atexit._run_exitfuncs()
    for candidate in (sys.stdout, sys.stderr, *gc.get_objects()):
        if type(candidate) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                candidate.flush()
    os._exit(0)
