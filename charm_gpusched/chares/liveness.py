"""Decides that another host is lost. The scheduler and the agents watch each other."""

import errno
import select
import socket
import time
from collections.abc import Callable, Sequence

from ..runner.loop import Loop
from .messages import Peer
from .router import Router

_CHECK_SECONDS = 0.25
_ANSWERS = 0, errno.ECONNREFUSED


def watch_hosts(
    loop: Loop,
    router: Router,
    peers: Sequence[Peer],
    timeout: float,
    on_lost: Callable[[str], None],
    must_answer: Callable[[], bool] = lambda: False,
) -> None:
    """`must_answer` says whether silence is enough, even from a host that can be reached."""
    hosts = [(peer, _Liveness(peer, timeout)) for peer in peers]

    def check() -> None:
        is_strict = must_answer()
        for peer, liveness in hosts:
            if liveness.is_lost(sum(router.received[pe] for pe in peer.pes), is_strict):
                on_lost(peer.name)

    if peers:
        loop.every(_CHECK_SECONDS, check)


class _Liveness:
    """Silence alone proves little, since a PE whose user keeps the GIL says nothing either.

    So a silent host is asked for a TCP connection on a port where nothing listens. A live kernel
    refuses at once, whatever its processes do. Where a firewall swallows the very first attempt,
    that test is not used.
    """

    def __init__(self, peer: Peer, timeout: float) -> None:
        self._endpoint = peer.endpoint
        self._timeout = timeout
        self._checked = time.monotonic()
        self._messages = 0
        self._silence = self._unreachable = 0.0
        self._can_probe = False
        self._probe = self._start_probe()

    def is_lost(self, messages: int, must_answer: bool) -> bool:
        """`messages` counts all that have come from it."""
        now = time.monotonic()
        # While this PE was itself held up it could not have heard anything.
        elapsed, self._checked = min(now - self._checked, 1), now
        self._silence += elapsed
        self._unreachable += elapsed
        if messages != self._messages:
            self._messages, self._silence, self._unreachable = messages, 0, 0
        if self._probe and _is_settled(self._probe):
            self._note_outcome(self._probe.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
            self._probe.close()
            self._probe = None
        if self._can_probe and not self._probe and self._unreachable > self._timeout / 4:
            self._probe = self._start_probe()
        if must_answer and self._silence > self._timeout:
            return True
        return self._can_probe and self._unreachable > self._timeout

    def _start_probe(self) -> socket.socket | None:
        if self._endpoint is None:
            return None
        probe = socket.socket()
        probe.setblocking(False)
        outcome = probe.connect_ex(self._endpoint)
        if outcome == errno.EINPROGRESS:
            return probe
        probe.close()
        self._note_outcome(outcome)
        return None

    def _note_outcome(self, outcome: int) -> None:
        if outcome in _ANSWERS:
            self._can_probe, self._unreachable = True, 0


def _is_settled(probe: socket.socket) -> bool:
    poll = select.poll()
    poll.register(probe, select.POLLOUT)
    return bool(poll.poll(0))
