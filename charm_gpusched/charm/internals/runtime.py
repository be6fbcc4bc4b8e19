"""Keeps the pool's loop turning on a PE, whatever the user's code does there.

Left alone, an idle PE spins and holds the GIL. Here its idle time turns our loop instead, which
sleeps until a runner replies, a timer is due or a datagram arrives. When the main thread stays in
the user's code, a standby thread takes the loop over, until the main thread is back.

Charm++ is only ever entered with the GIL held, and keeps nothing for each thread. So any thread may
call it while the main thread runs Python code, just as that code itself could.
"""

import heapq
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable

from ...base.loop import Callback, Loop
from ...base.processes.ulimits import naming_limits
from . import hooks, libcharm
from .hooks import guarded
from .network import CharmNetwork

_LONGEST_SLEEP = 0.02
"""Charm++ acknowledges and resends datagrams on timers of about this length."""
_LONGEST_SLEEP_WITHOUT_SOCKET = 0.001  # Builds on MPI or OFI have no UDP socket to wait on.
_BUSY_PERIOD = 0.005
"""How often the loop turns on a PE that users' messages never leave idle."""
_STANDBY_AFTER = 0.03
"""How long the main thread may stay away before the standby thread takes the loop."""
_SWITCH_INTERVAL = 0.0002
"""After each system call the standby thread waits this long for the GIL. Python's own is 5 ms."""


class Runtime:
    """Turns the loop on the main thread or the standby thread, and runs callbacks on the first."""

    def __init__(self, loop: Loop, network: CharmNetwork, receive: Callable[[bytes], None]) -> None:
        self._loop = loop
        self._network = network
        self._receive = receive
        self._longest_sleep = _LONGEST_SLEEP if network.datagrams else _LONGEST_SLEEP_WITHOUT_SOCKET
        self._loop_lock = threading.Lock()
        """Held by the thread that turns the loop. It owns the state of all that runs there."""
        self._for_main: deque[Callback] = deque()
        self._main_id = threading.main_thread().ident
        self.main_is_in_loop = False
        self.last_main_turn = time.monotonic()
        self._may_sleep = False
        self._charm_timers: list[float] = []

    @naming_limits()
    def start(self) -> None:
        """Begin to turn the loop. Any thread may call this."""
        if self._network.datagrams:
            self._loop.watch(self._network.datagrams.fileno(), libcharm.drive_network)
        hooks.wrap("scheduleCallableAfter", self._note_charm_timer)
        libcharm.call_on(libcharm.BEGIN_IDLE, guarded(self._on_begin_idle))
        libcharm.call_on(libcharm.STILL_IDLE, guarded(self._on_still_idle))
        libcharm.call_every(_BUSY_PERIOD, guarded(self._on_period))
        threading.Thread(target=self._stand_by, name="gpusched-standby", daemon=True).start()

    def call_on_main(self, callback: Callback) -> None:
        """Have the main thread run a callback, as Charm4py is not thread-safe. Any thread may."""
        self._for_main.append(callback)
        if threading.get_ident() != self._main_id:
            self._loop.wake()

    def flush(self) -> None:
        """Send now, rather than at the next turn. Other threads have woken the loop already."""
        # Not on a user's thread: PR_SET_PDEATHSIG would kill a runner when that thread ends.
        if threading.get_ident() == self._main_id and self._loop_lock.acquire(blocking=False):
            self.main_is_in_loop = True
            try:
                self._loop.run_soon_callbacks()
            finally:
                self.main_is_in_loop = False
                self._loop_lock.release()

    def _on_begin_idle(self) -> None:
        self._may_sleep = False
        if self._for_main or self._network.has_arrivals:
            self._turn_on_main(0)

    def _on_still_idle(self) -> None:
        # Sleep only in every second round: by then Charm++ has seen whatever the first one queued.
        if self._for_main or self._network.has_arrivals:
            self._may_sleep = False
            self._turn_on_main(0)
        elif not self._may_sleep:
            self._may_sleep = True
        else:
            self._may_sleep = False
            self._sleep_on_main()

    def _on_period(self) -> None:
        if time.monotonic() - self.last_main_turn > _BUSY_PERIOD:
            self._turn_on_main(0)

    def _sleep_on_main(self) -> None:
        sleep, timers = self._longest_sleep, self._charm_timers
        if timers:
            sleep = max(0, min(sleep, timers[0] - time.monotonic()))
        self._turn_on_main(sleep)
        if timers and timers[0] <= (now := time.monotonic()):
            while timers and timers[0] <= now:
                heapq.heappop(timers)
            libcharm.fire_timers()

    def _turn_on_main(self, sleep: float) -> None:
        self.main_is_in_loop = True
        if not self._loop_lock.acquire(blocking=False):
            self._loop.wake()
            self._loop_lock.acquire()
            sleep = 0  # The standby thread may have put users' messages into Charm++'s queue.
        try:
            self._turn(0 if self._for_main else sleep)
        finally:
            self._loop_lock.release()
            self.last_main_turn = time.monotonic()
            self.main_is_in_loop = False
        for _ in range(len(self._for_main)):
            if self._for_main:  # An exit inside a callback starts a scheduler that runs the rest.
                self._for_main.popleft()()

    def _turn(self, sleep: float) -> None:
        # Work drives the network, which may have taken more off the socket that we sleep on.
        self._loop.turn(0 if self._do_work() else sleep)
        if self._do_work():
            self._loop.run_soon_callbacks()  # Answers leave before Charm++ has its next round.

    def _do_work(self) -> bool:
        """Handle arrivals and due callbacks. Return True if there were any."""
        arrivals = self._network.take_arrivals()
        for data in arrivals:
            self._receive(data)
        return self._loop.run_soon_callbacks() or bool(arrivals)

    def _stand_by(self) -> None:
        try:
            while True:
                time.sleep(_STANDBY_AFTER)
                if self._main_is_away():
                    self._take_over()
        except BaseException:
            traceback.print_exc()
            os._exit(1)  # The pool itself has failed, and cannot be trusted to end the program.

    def _main_is_away(self) -> bool:
        return not self.main_is_in_loop and time.monotonic() - self.last_main_turn > _STANDBY_AFTER

    def _take_over(self) -> None:
        users_interval = sys.getswitchinterval()
        sys.setswitchinterval(min(users_interval, _SWITCH_INTERVAL))
        ours = sys.getswitchinterval()
        while self._main_is_away():
            with self._loop_lock:
                libcharm.drive_network()
                self._turn(self._longest_sleep)
        if sys.getswitchinterval() == ours:
            sys.setswitchinterval(users_interval)

    def _note_charm_timer(
        self, schedule: Callable[..., None], callable_obj: object, secs: float, args: object = ()
    ) -> None:
        """Remember when a timer of Charm++ is due, or our sleep would make `charm.sleep` late."""
        schedule(callable_obj, secs, args)
        heapq.heappush(self._charm_timers, time.monotonic() + secs)
