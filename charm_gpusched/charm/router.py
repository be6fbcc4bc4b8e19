"""Takes the pool's messages to their PE, in batches, and hands those that arrive to handlers."""

import pickle
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

from ..base.loop import Callback, Loop

SCHEDULER_PE = 0
_PES_PER_ALLOCATION = 100_000
_MOST_ROUNDS = 8
"""Handlers may send in turn. A flush takes that many rounds, and then lets the loop go on."""

Handler = Callable[[Any], None]
Transmit = Callable[[dict[int, bytes]], None]


def first_pe(allocation: int) -> int:
    """Return where an allocation's PEs start in the pool's numbering. The scheduler's own is 0."""
    return allocation * _PES_PER_ALLOCATION


def _leader_of(pe: int) -> int:
    return pe - pe % _PES_PER_ALLOCATION


class Forwarded(NamedTuple):
    """A message on its way between two Charm++ jobs, which passes the first PE of each."""

    sender: int
    receiver: int
    message: object


class Router:
    """Batches messages by PE, keeps their order, and calls each one's handler.

    Any thread may call `send`. All else, and every handler, runs in the loop.
    """

    def __init__(self, pe: int, loop: Loop, transmit: Transmit) -> None:
        self.pe = pe
        self.leader = _leader_of(pe)
        """The first PE of this Charm++ job, which starts and watches the others."""
        self.sockets: dict[int, Callable[[bytes], None]] = {}
        """The way to each other job's leader that this PE is connected to."""
        self.sender = pe
        """The PE that sent the message being handled."""
        self.received: Counter[int] = Counter()
        """How many batches have come from each PE."""
        self.lost: set[int] = set()
        """The lost PEs. Nothing goes to them, and whatever still comes from them is ignored."""
        self._loop = loop
        self._transmit = transmit
        self._handlers: dict[type, Handler] = {Forwarded: self._on_forwarded}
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
        if not 0 <= pe - self.leader < _PES_PER_ALLOCATION:
            pe, message = self._next_hop(pe), Forwarded(self.pe, pe, message)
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
            packed = {pe: self._pack(pe, by_pe[pe]) for pe in by_pe if pe not in self.lost}
            for pe in packed.keys() & self.sockets.keys():
                self.sockets[pe](packed.pop(pe))
            if packed:  # These first: GPUs may be waiting for them.
                self._transmit(packed)
            self._dispatch(self.pe, own)
        self._flush_is_due = False
        if self._outgoing or self._deferred:
            self._flush_soon()

    def _next_hop(self, pe: int) -> int:
        """Return the PE to which a message for `pe` goes first. All sockets end at PE 0."""
        if _leader_of(pe) == self.leader:
            return pe
        if self.pe != self.leader:
            return self.leader
        return _leader_of(pe) if self.pe == SCHEDULER_PE else SCHEDULER_PE

    def _on_forwarded(self, forwarded: Forwarded) -> None:
        if forwarded.receiver != self.pe:
            self._outgoing.append((self._next_hop(forwarded.receiver), forwarded))
            self._flush_soon()
            return
        last_hop, self.sender = self.sender, forwarded.sender
        self._handlers[type(forwarded.message)](forwarded.message)
        self.sender = last_hop

    def _pack(self, pe: int, messages: list[object]) -> bytes:
        self._sent[pe] += 1
        return pickle.dumps((self.pe, self._sent[pe] - 1, messages), 5)

    def _dispatch(self, sender: int, messages: list[object]) -> None:
        self.sender = sender
        for message in messages:
            self._handlers[type(message)](message)
