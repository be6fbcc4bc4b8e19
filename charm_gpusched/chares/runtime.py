"""Lives inside Charm++'s scheduler: an event loop that sleeps, and coroutines that wait on it.

Left alone, an idle PE spins and holds the GIL. Here its idle time turns our loop instead, which
sleeps until a runner replies, a timer is due or a Charm++ datagram arrives.
"""

import contextlib
import heapq
import io
import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from charm4py import charm
from greenlet import getcurrent, greenlet

from ..runner.loop import Loop
from . import libcharm, watchdog

_LONGEST_SLEEP = 0.02
"""Charm++ acknowledges and resends datagrams on timers of about this length."""
_LONGEST_SLEEP_WITHOUT_SOCKET = 0.001
_BUSY_PERIOD = 0.005


class Runtime:
    def __init__(self, owner: object, sockets_before_start: set[int]) -> None:
        """`owner` is the chare in whose name coroutines are started."""
        self.loop = Loop()
        self._owner = owner
        self._quiet_rounds = 0
        self._charm_timers: list[float] = []
        self._replaced_streams: list[object] = []
        self._datagrams: socket.socket | None = None
        self._charmrun: socket.socket | None = None
        charmrun_port = os.environ.get("NETSTART", "").split()[2:3]
        for descriptor in libcharm.internet_sockets() - sockets_before_start:
            found = socket.socket(fileno=os.dup(descriptor))
            with contextlib.suppress(OSError):
                if found.type != socket.SOCK_DGRAM:
                    if [str(found.getpeername()[1])] == charmrun_port:
                        self._charmrun = found
                elif not _is_parents(descriptor):
                    self._datagrams = found
            if found not in (self._datagrams, self._charmrun):
                found.close()

    @property
    def endpoint(self) -> tuple[str, int] | None:
        """This host's address as the others know it, and a TCP port where nothing listens."""
        return self._charmrun.getsockname() if self._charmrun else None

    def take_over_idle_time(self) -> None:
        libcharm.call_on(libcharm.BEGIN_IDLE, _guarded(self._on_begin_idle))
        libcharm.call_on(libcharm.STILL_IDLE, _guarded(self._on_still_idle))
        libcharm.call_every(_BUSY_PERIOD, _guarded(self._on_period))
        self._note_charm_timers()
        if self._datagrams:
            self.loop.watch(self._datagrams.fileno(), lambda: None)
        if self._charmrun:
            self._replace_streams()

    def post_watchdog(
        self, peers: dict[str, str], timeout: float, charmrun_pid: int | None
    ) -> None:
        if self._charmrun:
            connection = self._charmrun.fileno()
            arguments = json.dumps([os.getpid(), connection, peers, timeout, charmrun_pid])
            self._watchdog = subprocess.Popen(
                [sys.executable, "-I", "-S", watchdog.__file__, arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[connection],
            )
            with contextlib.suppress(OSError):  # Its start should not slow the first runners' down.
                os.setpriority(os.PRIO_PROCESS, self._watchdog.pid, 10)

    def spawn(self, function: Callable[[], None]) -> None:
        """Run a function as a coroutine, now, until it first waits."""
        coroutine = greenlet(function)
        coroutine.obj, coroutine.notify = self._owner, False
        coroutine.switch()

    def resume(self, coroutine: Any) -> None:
        owner = coroutine.obj
        charm.threadMgr.resumeThread(coroutine, None)
        if charm.options.auto_flush_wait_queues and owner._cond_next is not None:
            owner.__flush_wait_queues__()  # The coroutine may have met a `@when` condition.

    def _on_begin_idle(self) -> None:
        self._quiet_rounds = 0
        self.loop.run_soon_callbacks()

    def _on_still_idle(self) -> None:
        # Sleep only in the second round: whatever the first one sent has left by then.
        self._quiet_rounds += 1
        if self._quiet_rounds < 2:
            return
        self._quiet_rounds = 0
        sleep = _LONGEST_SLEEP if self._datagrams else _LONGEST_SLEEP_WITHOUT_SOCKET
        timers = self._charm_timers
        if timers:
            sleep = max(0, min(sleep, timers[0] - time.monotonic()))
        self.loop.turn(sleep)
        if timers and timers[0] <= (now := time.monotonic()):
            while timers and timers[0] <= now:
                heapq.heappop(timers)
            libcharm.fire_timers()

    def _on_period(self) -> None:
        if time.monotonic() - self.loop.last_turn > 4 * _BUSY_PERIOD:
            self.loop.turn(0)

    def _note_charm_timers(self) -> None:
        """So that sleeping does not make `charm.sleep` late."""
        stock = charm.scheduleCallableAfter

        def schedule(callable_obj: object, secs: float, args: object = ()) -> None:
            stock(callable_obj, secs, args)
            heapq.heappush(self._charm_timers, time.monotonic() + secs)

        charm.scheduleCallableAfter = schedule

    def _replace_streams(self) -> None:
        for descriptor, name in (1, "stdout"), (2, "stderr"):
            stream = getattr(sys, name)
            if type(stream) is io.TextIOWrapper and stream.name == descriptor:
                stream.flush()
                self._replaced_streams.append(stream)  # Collected, it would close the descriptor.
                buffer = io.BufferedWriter(libcharm.Stream(descriptor))
                setattr(
                    sys, name, io.TextIOWrapper(buffer, "utf-8", "replace", line_buffering=True)
                )


def in_coroutine() -> bool:
    return hasattr(getcurrent(), "obj") and threading.current_thread() is threading.main_thread()


def current_coroutine() -> Any:
    return getcurrent()


def pause() -> None:
    """Until `Runtime.resume`. What `charm.iwait` is owed meanwhile is kept for it."""
    while (ready := charm.threadMgr.pauseThread()) is not None:
        _owed().append(ready)


def next_ready() -> Any:
    """The next future or channel that this coroutine has asked to hear of, by `waitReady`."""
    return _owed().pop(0) if _owed() else charm.threadMgr.pauseThread()


def _owed() -> list[object]:
    return vars(getcurrent()).setdefault("owed_to_iwait", [])  # type: ignore[no-any-return]


def park_for_ever() -> NoReturn:
    """Never return to the caller, but keep the PE working, as `charm.exit` does."""
    while True:
        pause() if in_coroutine() else libcharm.schedule_for_ever()


def _is_parents(descriptor: int) -> bool:
    """A forked PE still has the socket of the PE that it was forked from."""
    try:
        return os.path.samestat(
            os.stat(f"/proc/{os.getppid()}/fd/{descriptor}"), os.fstat(descriptor)
        )
    except OSError:
        return False


def _guarded(function: Callable[[], None]) -> Callable[[], None]:
    """ctypes would print an exception and carry on."""

    def guarded() -> None:
        try:
            function()
        except BaseException:
            charm.handleGeneralError()

    return guarded
