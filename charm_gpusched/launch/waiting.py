"""Waiting for pipes and conditions in asyncio, for the launcher and the starter.

asyncio's own subprocesses do not suit them: `wait()` also waits for pipes that ssh's ControlPersist
keeps open, and a starter must collect its children's exit codes itself.
"""

import asyncio
import contextlib
import math
import os
from collections.abc import AsyncIterator, Callable

from ..base.clock import RunningClock

_POLL_SECONDS = 0.005


async def read_pipe(descriptor: int) -> AsyncIterator[bytes]:
    """Yield what arrives on a pipe or socket, until its end."""
    loop = asyncio.get_running_loop()
    with contextlib.suppress(ConnectionError):
        while True:
            is_readable = asyncio.Event()
            loop.add_reader(descriptor, is_readable.set)
            try:
                await is_readable.wait()
            finally:
                loop.remove_reader(descriptor)
            if not (data := os.read(descriptor, 65536)):
                return
            yield data


async def wait_until(condition: Callable[[], object], seconds: float = math.inf) -> None:
    """Wait until the condition holds, or for that many seconds. Stopped time does not count."""
    clock = RunningClock()
    while not condition() and clock.now() < seconds:
        await asyncio.sleep(_POLL_SECONDS)
