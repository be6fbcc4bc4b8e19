"""A runner as its worker's operating system sees it: a process tree and some descriptors."""

import contextlib
import fcntl
import itertools
import json
import mmap
import os
import pickle
import select
import shutil
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Mapping, Sequence

from ..base.loop import Callback, Loop
from ..base.processes import descriptors, reaper
from ..base.processes.environment import directory, for_runner
from ..values.blobs import new_file
from . import protocol
from .groups import group, open_mpi

_PIPE_BYTES = 1 << 20
_buffer = memoryview(mmap.mmap(-1, _PIPE_BYTES, mmap.MAP_PRIVATE))
"""For all reads in the loop. `os.read` would allocate this much for each."""
_ENTRY = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from charm_gpusched.worker.runner.child import main; main(*map(int, sys.argv[2:]))"
)


class RunnerProcess:
    """Never blocks: a PE that waits for its runner cannot enforce a timeout."""

    def __init__(self, loop: Loop, environment: Mapping[str, str], launcher: Sequence[str]) -> None:
        descriptors.require_room_for_runner()
        self.loop = loop
        self._unsent: deque[memoryview] = deque()
        self._unparsed = bytearray()
        self._batches = itertools.count()
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:

            def pipe(reader: contextlib.ExitStack, writer: contextlib.ExitStack) -> tuple[int, int]:
                read_end, write_end = os.pipe()
                reader.callback(os.close, read_end)
                writer.callback(os.close, write_end)
                os.set_blocking(read_end, False)
                return read_end, write_end

            self._orders, far_end = socket.socketpair()
            ours.enter_context(self._orders).setblocking(False)
            theirs.enter_context(far_end)
            self._stack = new_file()
            ours.callback(os.close, self._stack)
            self._tickets, self._new_tickets = pipe(ours, ours)
            # We keep the write ends as well, so that only the reaper's pipe ever reads as ended.
            (self._replies, replies), (self.stdout, out), (self.stderr, err) = (
                pipe(ours, ours) for _ in range(3)
            )
            self.exit_report, report = pipe(ours, theirs)
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._replies, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            inherited = protocol.Descriptors(far_end.fileno(), self._tickets, replies, self._stack)
            scratch = open_mpi.new_folder_name()
            ours.callback(shutil.rmtree, scratch, ignore_errors=True)
            flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            runner = [sys.executable, *flags, "-c", _ENTRY, json.dumps(list(map(str, sys.path)))]
            reap = [sys.executable, "-I", "-S", reaper.__file__, str(os.getpid()), str(report)]
            self._reaper = subprocess.Popen(
                [*reap, *launcher, *runner, *map(str, inherited)],
                env={**environment, open_mpi.FOLDER_VARIABLE: scratch},
                cwd=None if directory() else "/",  # Many imports fail in a deleted one.
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                pass_fds=(*inherited, report),
                start_new_session=True,
            )
            self._resources = ours.pop_all()

    @classmethod
    def start(cls, loop: Loop, boot: protocol.Boot) -> "RunnerProcess":
        variables, rank = for_runner(os.environ, boot.spec), boot.spec.rank
        is_mpi = rank and rank.mpi
        # With these, mpiexec would start the runner through srun.
        hidden = {k: variables.pop(k) for k in list(variables) if is_mpi and "SLURM" in k}
        process = cls(loop, variables, group.mpi_launcher() if is_mpi else [])
        process.send(boot._replace(hidden_variables=hidden))
        return process

    def listen(self, callback: Callback | None) -> None:
        """Have the loop call this when there are replies or output. None stops that."""
        for descriptor in self._replies, self.stdout, self.stderr:
            if callback:
                self.loop.watch(descriptor, callback)
            else:
                self.loop.unwatch(descriptor)

    def send(self, order: protocol.Order) -> None:
        data = pickle.dumps(order, 5)
        self._unsent.append(memoryview(protocol.LENGTH.pack(len(data)) + data))
        self._send_more()

    def issue_tickets(self, count: int) -> bytes:
        """For one batch. Gives what they look like."""
        ticket = protocol.TICKET.pack(next(self._batches) & 0xFFFFFFFF)
        os.write(self._new_tickets, ticket * count)
        return ticket

    def revoke_tickets(self) -> int:
        """How many of the last tasks had not started. Now they never will."""
        return len(self.read(self._tickets)) // protocol.TICKET.size

    def read(self, descriptor: int) -> bytes:
        try:
            return bytes(_buffer[: os.readv(descriptor, [_buffer])])
        except BlockingIOError:
            return b""

    def replies(self) -> list[tuple[int, bytes, float, float]]:
        """Each whole reply that has arrived: its kind, its data, and the task's start and end."""
        self._unparsed += self.read(self._replies)
        at, found = 0, []
        header_size, read_header = protocol.REPLY.size, protocol.REPLY.unpack_from
        size = len(self._unparsed)
        if size < header_size or header_size + read_header(self._unparsed)[1] > size:
            return []  # Without a copy, as a long reply comes in many reads.
        data = bytes(self._unparsed)
        while (data_at := at + header_size) <= size:
            kind, length, start, end = read_header(data, at)
            if data_at + length > size:
                break
            at = data_at + length
            found.append((kind, data[data_at:at], start, end))
        del self._unparsed[:at]
        return found

    def receive_file(self) -> int:
        (descriptor,) = socket.recv_fds(self._orders, 1, 1)[1]
        os.set_inheritable(descriptor, False)
        return descriptor

    def ask_to_exit(self) -> None:
        self._unsent.clear()
        self.loop.unwatch(self._orders.fileno())
        with contextlib.suppress(OSError):
            self._orders.shutdown(socket.SHUT_WR)

    def kill(self, dump_stack: bool = False) -> None:
        self._reaper.send_signal(reaper.DUMP_STACK_AND_KILL if dump_stack else reaper.KILL)
        self._reaper.send_signal(signal.SIGCONT)  # In case a task has stopped its parent.

    def has_exited(self) -> bool:
        poll = select.poll()
        poll.register(self.exit_report)
        return bool(poll.poll(0))

    def exit_code(self) -> int | None:
        """Once it has exited: how the runner ended, or None if it was by our hand."""
        report = self.read(self.exit_report)
        reaper_code = self._reaper.wait()
        if reaper_code:  # Somebody killed the reaper itself, which may have left children.
            for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
                with contextlib.suppress(OSError):
                    if os.getsid(pid) == self._reaper.pid:
                        os.kill(pid, signal.SIGKILL)
        return int(report) if report else reaper_code or None

    def stack(self) -> str:
        return os.pread(self._stack, 1 << 15, 0).decode(errors="replace")

    def close(self) -> None:
        self.listen(None)
        self.loop.unwatch(self.exit_report)
        self.loop.unwatch(self._orders.fileno())
        self._resources.close()

    def _send_more(self) -> None:
        try:
            while self._unsent:
                sent = self._orders.send(self._unsent[0], socket.MSG_NOSIGNAL)
                if rest := self._unsent.popleft()[sent:]:
                    self._unsent.appendleft(rest)
        except BlockingIOError:
            self.loop.watch(self._orders.fileno(), self._send_more, select.POLLOUT)
            return
        except OSError:
            self._unsent.clear()  # The runner has died, which its reaper will report.
        self.loop.unwatch(self._orders.fileno())
