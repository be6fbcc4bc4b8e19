"""Notices that another host has gone silent."""

import errno
import select
import socket
import time

from .messages import Endpoint


class Liveness:
    """Silence alone proves little, since a PE that computes says nothing either.

    So a silent host is asked for a TCP connection on a port where nothing listens. A live kernel
    refuses at once, whatever its processes do. Where a firewall swallows the very first attempt,
    that test is not used.
    """

    def __init__(self, host: str, endpoint: Endpoint, timeout: float) -> None:
        self.host = host
        self._endpoint = endpoint
        self._timeout = timeout
        self._checked = time.monotonic()
        self._silence = self._unreachable = 0.0
        self._can_probe = False
        self._probe = self._start_probe()

    def heard(self) -> None:
        self._silence = self._unreachable = 0

    def is_lost(self, must_answer: bool) -> bool:
        """Call a few times a second. `must_answer`: its PEs have no excuse for keeping quiet."""
        now = time.monotonic()
        # While this PE was itself busy it could not have heard anything.
        elapsed, self._checked = min(now - self._checked, 1), now
        self._silence += elapsed
        self._unreachable += elapsed
        if self._probe and _is_settled(self._probe):
            if self._probe.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) in (
                0,
                errno.ECONNREFUSED,
            ):
                self._can_probe, self._unreachable = True, 0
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
        if outcome in (0, errno.ECONNREFUSED):
            self._can_probe, self._unreachable = True, 0
        return None


def _is_settled(probe: socket.socket) -> bool:
    poll = select.poll()
    poll.register(probe, select.POLLOUT)
    return bool(poll.poll(0))
