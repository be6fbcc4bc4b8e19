"""The runner process. It runs the script up to `charm.start`, and then tasks until it is stopped.

In the plain form there is no script to run, and the runner goes straight to its tasks.
"""

from __future__ import annotations

import atexit
import builtins
import contextlib
import ctypes
import faulthandler
import gc
import io
import os
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

from ...base.model.attempts import Cause, Failure
from ...base.model.cluster import node_of
from ...base.processes import environment
from ...base.program import rerun, script
from ...caller_state.mirror import Mirror, TaskNotice
from ...caller_state.surroundings.log_forwarding import LogEntry
from ...caller_state.surroundings.process_state import ProcessState
from ...hosts.cuda import has_cuda_context
from ...runs.trials.context import Context, running_attempt
from ...runs.trials.reports import Reporter
from ...values.serialize import Payload
from .. import failures, protocol
from ..execution import TaskExecutor
from ..protocol import RunnerStep
from . import gpu_binding, spawning, stacks
from .worker_link import WorkerLink

if TYPE_CHECKING:
    from ..groups.group import GroupMember

_JOIN_SECONDS = 120
_LINE_BUFFERED = 1


def main(*descriptors: int) -> NoReturn:
    ChildRunner(protocol.RunnerDescriptors(*descriptors)).boot()


class ChildRunner:
    """Carries out the worker's orders in the runner's main thread."""

    def __init__(self, descriptors: protocol.RunnerDescriptors) -> None:
        self._stack_file, self._stack_requests = descriptors.stack, descriptors.stack_requests
        self._link = WorkerLink(descriptors, on_end=self._exit)
        self._boot: protocol.Boot = self._link.next_order()
        spec = self._boot.spec
        base = Context(
            node_of(spec.place.host), self._boot.pe, [*spec.place.gpu_ids], [*spec.gpu_uuids]
        )
        self._executor = TaskExecutor(base, spec.gpu_fraction)
        self._executor.reporter = Reporter(self._link.send_report)
        self._executor.on_initialized = lambda took: self._link.send(protocol.InitializerCost(took))
        self._member: GroupMember | None = None
        if spec.rank:
            from ..groups import group  # Most runners start sooner without it.

            self._member = group.GroupMember(spec.rank, self._boot.address, self._boot.mpi_folder)
        self._to_load: protocol.LoadProgram | None = None
        self._setup_failure: Failure | None = None
        """A failure outside any task, with which the next task fails."""
        self._cores: tuple[int, ...] = ()
        self._is_forked = self._has_sent_startup_cost = False
        self._guards = contextlib.ExitStack()
        self._clean_state: ProcessState | None = None
        """The process as the job's setup has left it, and as each task should find it."""
        self._startup_seconds = 0.0
        self._scripts_threads = threading.enumerate()

    def boot(self) -> NoReturn:
        """Set the process up and run the script, whose `charm.start` leads to `_serve`."""
        self._began = time.monotonic()
        faulthandler.enable(self._stack_file)
        stacks.serve(self._stack_requests)
        os.register_at_fork(after_in_child=lambda: setattr(self, "_is_forked", True))
        libc = ctypes.CDLL(None)  # What native code prints must not wait in C's buffer.
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _LINE_BUFFERED, 0)
        self._pin_to_cores(self._boot.spec.cores)
        os.environ.update(self._boot.hidden_variables)
        # A top level that sets CUDA_VISIBLE_DEVICES has thereby chosen the pool's GPUs: no warning.
        self._guards.enter_context(gpu_binding.protected(warn=lambda _: None))
        time.sleep(self._boot.spec.delay)
        if self._member and self._member.joins_before_script:
            self._join_group(self._member)
        script.instead_of_start = self._serve
        script.position = self._boot.pe, self._boot.pes
        if self._boot.script:
            from ...base.program import repeats  # The plain form's runners start sooner without it.

            self._forbid_rerun(self._boot.script.path)
            self._guards.enter_context(repeats.sparing_files())
            with self._noting_failure("the script's top level failed in a runner: "):
                self._boot.script.run()
        else:
            sys.modules["__main__"] = ModuleType("__main__")  # Without the names that started us.
            vars(sys.modules["__main__"])["__builtins__"] = builtins
        self._serve()

    def _serve(self) -> NoReturn:
        """Carry out orders. This runs inside `charm.start`, so the script's files stay open."""
        self._startup_seconds = time.monotonic() - self._began
        self._exit_if_unfit_as_spare()
        self._guards.close()
        self._guards.enter_context(gpu_binding.protected(self._warn))
        if self._boot.script:
            script.mark_top_level()
        # The script's exit handlers may tidy up what other runners still use, and a PE does not
        # run them either. Python has no public way to drop handlers that others have registered.
        atexit._clear()
        self._scripts_threads = threading.enumerate()
        mirror = Mirror(self._tell_caller, running_attempt, self._forbid_rerun, is_replaceable=True)
        assert mirror.surroundings
        mirror.surroundings.own_variables |= environment.fixed_for(self._boot.spec)
        self._executor.mirror = mirror
        spawning.pass_globals_on(self._boot.script, lambda: self._executor.state)
        self._link.end_step(RunnerStep.TOP_LEVEL_RAN)
        if self._member and not self._member.joins_before_script:
            self._join_group(self._member)
        while True:
            match order := self._link.next_order():
                case protocol.TaskBatch():
                    self._run_batch(order)
                case protocol.LoadProgram():
                    self._to_load = order
                    self._pin_to_cores(order.cores)
                    if order.initializes_at_once:
                        self._load(order, index=-1, payload=b"")
                    elif order.loads_at_once:
                        self._load_function(order)
                        self._exit_if_unfit_as_spare()
                case protocol.ForgetShared():
                    self._executor.forget(order.blob)

    def _run_batch(self, batch: protocol.TaskBatch) -> None:
        ticket, indices, attempts, payloads = batch
        for index, attempt, payload in zip(indices, attempts, payloads, strict=True):
            if not self._link.take_ticket(ticket):
                break
            if self._to_load:
                self._load(self._to_load, index, payload)
            start = time.time()
            outcome = self._setup_failure or self._executor.run(index, attempt, payload)
            if self._is_forked:
                os._exit(0)  # A child that the task has forked has wandered back here.
            self._link.end_task(outcome, start, self._executor.summary)
            if isinstance(outcome, Failure) and outcome.cause.spoils_runner:
                threading.Event().wait()  # Start nothing more: the kill is on its way.
            if self._clean_state and (lasting := self._clean_state.restore()):
                self._warn(f"A task has changed {lasting} for good, so its runner is replaced.")
                self._exit()

    def _load(self, order: protocol.LoadProgram, index: int, payload: Payload) -> None:
        """Load the job's function and run its initializer, just before its first task."""
        self._to_load = None
        if self._member:
            self._member.release_port()
        if self._setup_failure:
            return
        self._load_function(order)
        if not self._has_sent_startup_cost and not self._setup_failure:
            self._has_sent_startup_cost = True
            cost = protocol.StartupCost(self._startup_seconds, _own_memory(), has_cuda_context())
            self._link.send(cost)
            if not order.program.setup_seeds:
                self._executor.on_initialized(0)
        if not self._setup_failure:
            self._setup_failure = self._executor.initialize(index, payload)
        self._link.end_step(RunnerStep.JOB_LOADED)
        self._clean_state = None if self._member else ProcessState()  # A rank has only one task.

    def _load_function(self, order: protocol.LoadProgram) -> None:
        began = time.monotonic()
        if not self._setup_failure:
            self._setup_failure = self._executor.load_function(order.job, order.program)
        self._startup_seconds += time.monotonic() - began

    def _join_group(self, member: GroupMember) -> None:
        """Tell the other ranks where this one is, wait for their addresses, and connect to them."""
        with self._noting_failure(""):
            address = member.listen()
        self._exit_if_unfit_as_spare()
        # The other ranks would wait in MPI for one that has failed, so it says so at once.
        reply = protocol.FailureReply(self._setup_failure) if self._setup_failure else address
        meeting: protocol.MeetRanks = self._link.ask(reply, protocol.MeetRanks)
        with self._noting_failure("the group could not be joined: "):
            # MPI waits for ever for a rank that it cannot reach. This makes that a crash.
            faulthandler.dump_traceback_later(_JOIN_SECONDS, file=self._stack_file, exit=True)
            comm = member.join(meeting.offers)
            faulthandler.cancel_dump_traceback_later()
            self._executor.base = replace(
                self._executor.base, rank=member.rank, world_size=member.world_size, comm=comm
            )

    def _exit_if_unfit_as_spare(self) -> None:
        """End a spare that holds GPU memory, or has failed, perhaps only by starting too early."""
        if self._boot.is_spare and (self._setup_failure or has_cuda_context()):
            os._exit(0)

    def _exit(self) -> NoReturn:
        """Wait for the threads that tasks have started, as Python would at its end, and exit."""

        def awaited() -> list[threading.Thread]:
            others = set(threading.enumerate()) - {
                *self._scripts_threads,
                threading.current_thread(),
            }
            return [thread for thread in others if not thread.daemon]

        if awaited():
            self._link.send(RunnerStep.AWAITING_THREADS)
            # These tell executors to finish. Python has no public way to call them.
            for finish in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
                finish()
            while threads := awaited():
                threads[0].join()
        _exit_gently()

    def _forbid_rerun(self, script_path: str) -> None:
        rerun.mark_runner(script_path, self._stack_file)

    def _warn(self, text: str) -> None:
        self._tell_caller(TaskNotice(text))

    def _tell_caller(self, message: LogEntry | TaskNotice) -> None:
        if not self._is_forked:
            self._link.send(message)
        elif isinstance(message, LogEntry):  # A fork's writes could land inside the runner's.
            print(message.record["msg"], file=sys.stderr)

    def _pin_to_cores(self, cores: tuple[int, ...]) -> None:
        if cores != self._cores:
            self._cores = cores
            for thread in os.listdir("/proc/self/task"):
                with contextlib.suppress(OSError):  # A cpuset may forbid the other PEs' cores.
                    os.sched_setaffinity(int(thread), cores)

    @contextlib.contextmanager
    def _noting_failure(self, doing: str) -> Iterator[None]:
        """Keep an exception as the failure of the next task, with `doing` before its message."""
        try:
            yield
        except BaseException as error:
            if not self._setup_failure:
                self._setup_failure = failures.from_exception(error, Cause.SETUP, doing)


def _own_memory() -> int:
    """Return this process's resident bytes, without the files that other processes map too."""
    with open("/proc/self/statm") as file:  # Importing psutil would slow the start of each runner.
        _, resident, shared, *_ = map(int, file.read().split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def _exit_gently() -> NoReturn:
    """Run the exit handlers that tasks have registered, flush their open files, and exit."""
    # The public way, SystemExit, would unwind the script and wait for tasks' threads.
    atexit._run_exitfuncs()
    for candidate in (sys.stdout, sys.stderr, *gc.get_objects()):
        if type(candidate) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                candidate.flush()
    os._exit(0)
