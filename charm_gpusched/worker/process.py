"""Starts a runner under its reaper, and holds the pipes that lead to it."""

import contextlib
import fcntl
import itertools
import mmap
import os
import pickle
import select
import shutil
import signal
import socket
import subprocess
import sys

from ..base.framing import FrameReader, frame
from ..base.loop import Callback, Loop
from ..base.processes import descriptors, environment, reaper
from ..base.processes.sessions import kill_session
from ..values.blobs import new_file
from . import protocol
from .groups import group, open_mpi
from .runner.stacks import StackReader, without_own_thread

_GIL_SECONDS_BEFORE_KILL = 0.1
_PIPE_BYTES = 1 << 20
_read_buffer = memoryview(mmap.mmap(-1, _PIPE_BYTES, mmap.MAP_PRIVATE))
"""Room for all that a pipe can hold. `os.read` would allocate this much for every read."""


class RunnerProcess:
    """Starts one runner under its reaper, and owns its pipes.

    No method blocks, as a worker that waits for its runner could not enforce a timeout.
    """

    def __init__(self, loop: Loop, boot: protocol.Boot) -> None:
        descriptors.require_room_for_runner()
        self._loop = loop
        self._unsent = bytearray()
        self._last_stack = ""
        self._reply_frames = FrameReader()
        self._batch_numbers = itertools.count()
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:

            def pipe(writer: contextlib.ExitStack = ours) -> tuple[int, int]:
                read_end, write_end = os.pipe()
                ours.callback(os.close, read_end)
                writer.callback(os.close, write_end)
                os.set_blocking(read_end, False)
                return read_end, write_end

            self._orders, far_end = socket.socketpair()
            ours.enter_context(self._orders).setblocking(False)
            theirs.enter_context(far_end)
            self._stack = new_file()
            ours.callback(os.close, self._stack)
            # We keep the write ends too, so that only the reaper's pipe ever reads as ended.
            self._tickets, self._new_tickets = pipe()
            self._replies, replies = pipe()
            self.stdout, stdout = pipe()
            self.stderr, stderr = pipe()
            self.exit_report, exit_report = pipe(writer=theirs)
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._replies, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            # Last, so that those which still wait for a stack at its closing find the pipes open.
            self.stacks = ours.enter_context(contextlib.closing(StackReader(loop)))
            outputs = stdout, stderr, self.stdout, self.stderr
            for_stacks = self._stack, self.stacks.runners_end.fileno()
            inherited = protocol.RunnerDescriptors(
                far_end.fileno(), self._tickets, replies, *outputs, *for_stacks
            )
            command = _runner_command(inherited)
            variables = environment.for_runner(os.environ, boot.spec)
            if boot.spec.rank and boot.spec.rank.mpi:
                command = group.mpi_launcher() + command
                # With these, mpiexec would start the runner through srun.
                hidden = {name: variables.pop(name) for name in list(variables) if "SLURM" in name}
                boot = boot._replace(hidden_variables=hidden, mpi_folder=open_mpi.new_folder_name())
                ours.callback(shutil.rmtree, boot.mpi_folder, ignore_errors=True)
            reap = [sys.executable, "-I", "-S", reaper.__file__, str(os.getpid()), str(exit_report)]
            self._reaper = subprocess.Popen(
                reap + command,
                env=variables,
                cwd=None if environment.directory() else "/",  # Many imports fail in a deleted one.
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=(*inherited, exit_report),
                start_new_session=True,
            )
            self._resources = ours.pop_all()
        self.pid = self._reaper.pid
        self.send(boot)

    def listen(self, callback: Callback, to_replies: bool, to_output: bool) -> None:
        """Choose the pipes for which the loop calls `callback` when they can be read."""
        pipes = {self._replies: to_replies, self.stdout: to_output, self.stderr: to_output}
        for pipe, is_wanted in pipes.items():
            if is_wanted:
                self._loop.watch(pipe, callback)
            else:
                self._loop.unwatch(pipe)

    def send(self, order: object) -> None:
        self._unsent += frame(pickle.dumps(order, 5))
        self._send_more()

    def issue_tickets(self, count: int) -> bytes:
        """Allow the `count` tasks of a new batch to start, and return that batch's ticket."""
        ticket = protocol.TICKET.pack(next(self._batch_numbers) & 0xFFFFFFFF)
        os.write(self._new_tickets, ticket * count)
        return ticket

    def revoke_tickets(self) -> int:
        """Keep the tasks that have not started from ever starting, and return their number."""
        return len(self.read(self._tickets)) // protocol.TICKET.size

    def pipes_with_output(self) -> list[int]:
        return _readable(self.stdout, self.stderr)

    def read(self, pipe: int) -> bytes:
        """Return all that a pipe holds now."""
        try:
            return bytes(_read_buffer[: os.readv(pipe, [_read_buffer])])
        except BlockingIOError:
            return b""

    def read_replies(self) -> list[object]:
        return list(map(pickle.loads, self._reply_frames.feed(self.read(self._replies))))

    def receive_file(self) -> int:
        """Return the descriptor of the file that the runner has sent before its latest reply."""
        _, (descriptor,), _, _ = socket.recv_fds(self._orders, 1, 1)
        os.set_inheritable(descriptor, False)
        return descriptor

    def read_stack(self) -> str:
        """Return the Python stack with which the runner has crashed or was killed, if any."""
        crash = os.pread(self._stack, 1 << 15, 0).decode(errors="replace")
        return without_own_thread(crash) or self._last_stack

    def ask_to_exit(self) -> None:
        """End the stream of orders, upon which the runner closes its files and exits."""
        self._unsent.clear()
        self._loop.unwatch(self._orders.fileno())
        with contextlib.suppress(OSError):
            self._orders.shutdown(socket.SHUT_WR)

    def kill(self, dump_stack: bool = False) -> None:
        """Have the reaper kill the runner and all its descendants."""

        def kill_with(stack: str) -> None:
            self._last_stack = self._last_stack or stack
            self.kill()

        if self.has_exited():  # Popen must not reap it before `exit_code` has tidied up.
            return
        if dump_stack:
            self.stacks.ask(kill_with, _GIL_SECONDS_BEFORE_KILL)
        else:
            self._reaper.send_signal(reaper.KILL)
        self._reaper.send_signal(signal.SIGCONT)  # In case a task has stopped itself or its parent.

    def has_exited(self) -> bool:
        return bool(_readable(self.exit_report))

    def exit_code(self) -> int | None:
        """Return the runner's exit code, or None if we killed it. Call this once it has exited."""
        if report := self.read(self.exit_report):
            self._reaper.wait()
            return int(report) if report != reaper.KILLED else None
        kill_session(self._reaper)  # Somebody has killed the reaper, which may have left children.
        return self._reaper.wait() or None

    def close(self) -> None:
        watched = self._replies, self.stdout, self.stderr, self.exit_report, self._orders.fileno()
        for descriptor in watched:
            self._loop.unwatch(descriptor)
        self._resources.close()

    def _send_more(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: self._orders.send(self._unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            self._loop.watch(self._orders.fileno(), self._send_more, select.POLLOUT)
            return
        except OSError:
            self._unsent.clear()  # The runner has died, which its reaper will report.
        self._loop.unwatch(self._orders.fileno())


def _runner_command(inherited: protocol.RunnerDescriptors) -> list[str]:
    # `-c` puts the working directory on the path, so nothing is imported until that is replaced.
    code = (
        f"import sys; sys.path[:] = {list(map(str, sys.path))!a}; "
        f"from charm_gpusched.worker.runner.child import main; main{tuple(inherited)}"
    )
    return [sys.executable, *environment.interpreter_flags(), "-c", code]


def _readable(*pipes: int) -> list[int]:
    poll = select.poll()
    for pipe in pipes:
        poll.register(pipe, select.POLLIN)
    return [pipe for pipe, _ in poll.poll(0)]
