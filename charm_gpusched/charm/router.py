"""Takes the pool's messages to their PE, in batches, and hands those that arrive to handlers."""

import pickle
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import Any

from ..base.loop import Callback, Loop

SCHEDULER_PE = 0
_MOST_ROUNDS = 8
"""Handlers may send in turn. A flush takes that many rounds, and then lets the loop go on."""

Handler = Callable[[Any], None]
Transmit = Callable[[dict[int, bytes]], None]


class Router:
    """Batches messages by PE, keeps their order, and calls each one's handler.

    Any thread may call `send`. All else, and every handler, runs in the loop.
    """

    def __init__(self, pe: int, loop: Loop, transmit: Transmit) -> None:
        self.pe = pe
        self.sender = pe
        """The PE that sent the message being handled."""
        self.received: Counter[int] = Counter()
        """How many batches have come from each PE."""
        self.lost: set[int] = set()
        """The lost PEs. Nothing goes to them, and whatever still comes from them is ignored."""
        self._loop = loop
        self._transmit = transmit
        self._handlers: dict[type, Handler] = {}
        self._outgoing: deque[tuple[int, object]] = deque()
        self._deferred: deque[Callback] = deque()
        self._flush_is_due = False
        # Charm++ does not promise to keep the order of messages, and the pool relies on it.
        self._sent: Counter[int] = Counter()
        self._early: dict[tuple[int, int], list[object]] = {}

    def on(self, handlers: dict[type, Handler]) -> None:
        """Set the handler for each of these types of message."""
        self._handlers.update(handlers)

    def send(self, pe: int, message: object) -> None:
        self._outgoing.append((pe, message))
        self._flush_soon()

    def defer(self, callback: Callback) -> None:
        """Call this at the next flush, when all the messages at hand have been handled."""
        self._deferred.append(callback)
        self._flush_soon()

    def receive(self, data: bytes) -> None:
        """Take a batch from another PE, and handle it once all its earlier ones have come."""
        sender, number, messages = pickle.loads(data)
        if sender in self.lost:
            return
        self._early[sender, number] = messages
        while messages := self._early.pop((sender, self.received[sender]), None):
            self.received[sender] += 1
            self._dispatch(sender, messages)

    def _flush_soon(self) -> None:
        if not self._flush_is_due:
            self._flush_is_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        for _ in range(_MOST_ROUNDS):
            while self._deferred:
                self._deferred.popleft()()
            if not self._outgoing:
                break
            by_pe: defaultdict[int, list[object]] = defaultdict(list)
            for _ in range(len(self._outgoing)):
                pe, message = self._outgoing.popleft()
                by_pe[pe].append(message)
            own = by_pe.pop(self.pe, [])
            for pe in self.lost:
                by_pe.pop(pe, None)
            if by_pe:  # These first: GPUs may be waiting for them.
                self._transmit({pe: self._pack(pe, batch) for pe, batch in by_pe.items()})
            self._dispatch(self.pe, own)
        self._flush_is_due = False
        if self._outgoing or self._deferred:
            self._flush_soon()

    def _pack(self, pe: int, messages: list[object]) -> bytes:
        self._sent[pe] += 1
        return pickle.dumps((self.pe, self._sent[pe] - 1, messages), 5)

    def _dispatch(self, sender: int, messages: list[object]) -> None:
        self.sender = sender
        for message in messages:
            self._handlers[type(message)](message)
