"""Waiting for pipes and conditions in asyncio, for the launcher and the starter.

asyncio's own subprocesses do not suit them: `wait()` also waits for pipes that ssh's ControlPersist
keeps open, and a starter must collect its children's exit codes itself.
"""

import asyncio
import math
import os
from collections.abc import Callable

from ..base.clock import RunningClock

_POLL_SECONDS = 0.005


def read_pipe(descriptor: int, receive: Callable[[bytes], object]) -> asyncio.Event:
    """Pass on what arrives on a pipe or socket. Return an event that is set at its end."""
    loop, has_ended = asyncio.get_running_loop(), asyncio.Event()

    def read() -> None:
        try:
            data = os.read(descriptor, 65536)
        except ConnectionError:
            data = b""
        if data:
            receive(data)
        else:
            loop.remove_reader(descriptor)
            has_ended.set()

    loop.add_reader(descriptor, read)
    return has_ended


async def wait_until(condition: Callable[[], object], seconds: float = math.inf) -> None:
    """Wait until the condition holds, or for that many seconds. Stopped time does not count."""
    clock = RunningClock()
    while not condition() and clock.now() < seconds:
        await asyncio.sleep(_POLL_SECONDS)
