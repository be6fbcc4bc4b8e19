"""The pool's presence on every PE: it carries messages, and wakes coroutines that wait."""

import gc
import os
import pickle
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from charm4py import Chare, charm

from ..runner.script import Script
from . import libcharm, runtime

SCHEDULER_PE = 0
_FAILED_EXIT_SECONDS = 5
_BREATH = 0.005
"""Seconds after which a caller that keeps the PE lets its messages in."""

Handler = Callable[[Any], None]


class PoolMailbox(Chare):  # type: ignore[misc]
    """A group. Everything that the pool's parts say to each other arrives here."""

    def __init__(self) -> None:
        Node.on_creation(self)

    def thaw(self) -> None:
        """As a message, this arrives when Charm4py has finished starting."""
        gc.unfreeze()

    def deliver(self, sender: int, number: int, letters: bytes) -> None:
        assert Node.here is not None
        Node.here.receive(sender, number, letters)


class Node:
    """Dormant until the pool is first used, so that a stock program runs as it always did."""

    here: "Node | None" = None
    on_creation: Callable[[PoolMailbox], object]

    def __init__(self, mailbox: PoolMailbox, script: Script | None, old_sockets: set[int]) -> None:
        Node.here = self
        self.pe: int = charm.myPe()
        self.pes: int = charm.numPes()
        self.script = script
        self.runtime = runtime.Runtime(mailbox, old_sockets)
        self.loop = self.runtime.loop
        self.is_awake = False
        self.sender = self.pe
        """Of the message that is being handled."""
        self.before_flush: Callable[[], None] = lambda: None
        self._proxy = mailbox.thisProxy
        self._handlers: dict[type, Handler] = {}
        self._outboxes: defaultdict[int, list[object]] = defaultdict(list)
        self._to_self: deque[object] = deque()
        self._flush_is_due = self._is_flushing = False
        self._last_breath = 0.0
        # Charm++ does not promise to keep the order of messages, and the pool relies on it.
        self._sent: defaultdict[int, int] = defaultdict(int)
        self._received: defaultdict[int, int] = defaultdict(int)
        self._early: dict[tuple[int, int], bytes] = {}

    def on(self, handlers: dict[type, Handler]) -> None:
        self._handlers |= handlers

    def send(self, pe: int, message: object) -> None:
        """Messages to one PE travel together, at the next flush."""
        (self._to_self if pe == self.pe else self._outboxes[pe]).append(message)
        self.flush_soon()

    def flush_soon(self) -> None:
        if not self._flush_is_due:
            self._flush_is_due = True
            self._wake_up()
            self.loop.call_soon(self.flush)

    def flush(self) -> None:
        """Get everything on its way. Needed before users' code runs, as that may take long."""
        if not self._flush_is_due or self._is_flushing:
            return
        self._is_flushing = True
        try:
            self.before_flush()
            while self._to_self:
                self._transmit()  # GPUs first: unpickling results can wait.
                while self._to_self:
                    self._dispatch(self.pe, self._to_self.popleft())
                self.before_flush()
            self._transmit()
        finally:
            self._flush_is_due = self._is_flushing = False

    def receive(self, sender: int, number: int, letters: bytes) -> None:
        self._wake_up()
        self._early[sender, number] = letters
        while data := self._early.pop((sender, self._received[sender]), None):
            self._received[sender] += 1
            for message in pickle.loads(data):
                self._dispatch(sender, message)

    def resume_soon(self, coroutine: object) -> None:
        def resume() -> None:
            self.flush()
            self._last_breath = time.monotonic()
            self.runtime.resume(coroutine)

        self.loop.call_soon(resume)

    def breathe(self) -> None:
        """Let messages in, if the calling coroutine has kept the PE for a while."""
        self.flush()
        if time.monotonic() - self._last_breath > _BREATH and runtime.in_coroutine():
            coroutine = runtime.current_coroutine()
            # Twice over, so that the scheduler reads the network before the coroutine goes on.
            self.loop.call_soon(lambda: self.resume_soon(coroutine))
            runtime.pause()

    def exit_now(self, code: int) -> None:
        """Charm4py's own exit. It waits for every PE, so after a failure it gets a deadline."""
        if code and self.is_awake:
            self.loop.call_later(_FAILED_EXIT_SECONDS, lambda: os._exit(code))
        type(charm).exit(charm, code)

    def _dispatch(self, sender: int, message: object) -> None:
        self.sender = sender
        self._handlers[type(message)](message)

    def _transmit(self) -> None:
        if not self._outboxes:
            return
        for pe, messages in self._outboxes.items():
            self._proxy[pe].deliver(self.pe, self._sent[pe], pickle.dumps(messages, 5))
            self._sent[pe] += 1
        self._outboxes.clear()
        libcharm.flush_network()

    def _wake_up(self) -> None:
        if not self.is_awake:
            self.is_awake = True
            self.runtime.take_over_idle_time()


def say(text: str) -> None:
    print(f"charm_gpusched: {text}", file=sys.stderr, flush=True)
