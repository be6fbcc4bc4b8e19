"""Gets the Python stacks of a runner's threads, without disturbing its task.

A signal could cut a task's system call short, and stacks that are read while they change can crash
the reader. So a thread of the runner waits for requests on a socket, and dumps the stacks while it
holds the GIL. If it cannot get the GIL, native code has it and no stack changes. The worker then
has the socket send a signal to that one thread, whose handler needs no GIL.
"""

import _thread
import contextlib
import faulthandler
import fcntl
import functools
import os
import signal
import socket
import struct
import traceback
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING

from .. import execution

if TYPE_CHECKING:
    from ...base.loop import Loop, Timer

_SIGNAL = signal.SIGURG
"""A signal that does no harm if a task has removed its handler."""
_F_SETOWN_EX, _F_OWNER_TID = 15, 0
_END = b"\0"
_POLL_SECONDS = 0.05
_MOST_POLLS = 20


def serve(descriptor: int) -> None:
    """Answer the worker's requests from now on. Call this in the runner."""

    def answer() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {_SIGNAL})
        owner = struct.pack("ii", _F_OWNER_TID, _thread.get_native_id())
        with contextlib.suppress(OSError):  # A task may close every descriptor.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, _SIGNAL)
            fcntl.fcntl(descriptor, _F_SETOWN_EX, owner)
            while os.read(descriptor, 64):
                faulthandler.dump_traceback(descriptor)
                os.write(descriptor, _END)

    faulthandler.register(_SIGNAL, descriptor)
    _thread.start_new_thread(answer, ())  # Not a Thread, for which a task might wait.


def describe(frame: FrameType | None) -> str:
    """Write out one stack of this process, as faulthandler would."""
    lines = [
        f'  File "{outer.f_code.co_filename}", line {line} in {outer.f_code.co_name}\n'
        for outer, line in traceback.walk_stack(frame)
    ]
    return _tidied("".join(["Stack (most recent call first):\n", *lines]))


class StackReader:
    """The worker's end of the socket. All of it runs in the loop."""

    def __init__(self, loop: "Loop") -> None:
        self._loop = loop
        self._socket, self.runners_end = socket.socketpair()
        self._dump = b""
        self._waiting: list[Callable[[str], None]] = []
        self._timer: Timer | None = None
        loop.watch(self._socket.fileno(), self._read)

    def ask(self, then: Callable[[str], None], patience: float) -> None:
        """Call `then` with the stacks, or with "" if the runner is stopped, stuck or gone.

        The runner's thread gets `patience` seconds to take the GIL.
        """
        self._waiting.append(then)
        if not self._timer:
            self._dump = b""
            self._request()
            self._timer = self._loop.call_later(patience, self._request_by_signal)

    def close(self) -> None:
        self._finish()
        self._loop.unwatch(self._socket.fileno())
        self._socket.close()
        self.runners_end.close()

    def _request(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._socket.send(b"?", socket.MSG_DONTWAIT)

    def _request_by_signal(self) -> None:
        fcntl.fcntl(self.runners_end, fcntl.F_SETFL, os.O_ASYNC)
        self._request()
        fcntl.fcntl(self.runners_end, fcntl.F_SETFL, 0)
        self._await_silence(0, _MOST_POLLS)

    def _await_silence(self, earlier_size: int, polls: int) -> None:
        """Finish once the dump has stopped growing, since the signal's handler marks no end."""
        size = len(self._dump)
        if not polls or 0 < size == earlier_size:
            self._finish()
        else:
            again = functools.partial(self._await_silence, size, polls - 1)
            self._timer = self._loop.call_later(_POLL_SECONDS, again)

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._dump += self._socket.recv(1 << 16, socket.MSG_DONTWAIT)
        if _END in self._dump:
            self._finish()

    def _finish(self) -> None:
        if self._timer:
            self._timer.cancel()
        text = _tidied(self._dump.partition(_END)[0].decode(errors="replace"))
        waiting, self._waiting, self._timer, self._dump = self._waiting, [], None, b""
        for then in waiting:
            then(text)


def without_own_thread(dump: str) -> str:
    """Remove the thread that `serve` has started from what faulthandler has written."""
    return "\n\n".join(part for part in dump.split("\n\n") if f'"{__file__}"' not in part)


def _tidied(dump: str) -> str:
    """Put the main thread first, and leave out the pool's own thread and its outer frames."""
    threads = []
    for thread in reversed(without_own_thread(dump).strip().split("\n\n")):
        inner = thread.partition(f'\n  File "{execution.__file__}"')[0]
        threads.append(inner if "\n" in inner else thread)
    return "\n\n".join(threads)
