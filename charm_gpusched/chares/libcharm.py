"""The parts of the Charm++ library that Charm4py does not expose, reached through ctypes."""

import contextlib
import ctypes
import functools
import io
import os
import socket
from collections.abc import Callable
from typing import Any

import charm4py

# Conditions of Converse's scheduler, from converse.h of Charm++ 8.
BEGIN_IDLE, STILL_IDLE = 2, 3

_CALLBACK = ctypes.CFUNCTYPE(None)
_PRINT_BYTES = 8000  # CmiPrintf formats into a buffer of 16 KiB.
_callbacks: list[object] = []  # C holds no reference to them.


@functools.cache
def _library() -> ctypes.PyDLL:
    return ctypes.PyDLL(os.path.join(os.path.dirname(charm4py.__file__), ".libs", "libcharm.so"))


def call_on(condition: int, function: Callable[[], None]) -> None:
    _callbacks.append(_CALLBACK(function))
    _library().CcdCallOnConditionKeep(condition, _callbacks[-1], None)


def call_every(seconds: float, function: Callable[[], None]) -> None:
    """Runs between messages, also on a PE that is never idle."""

    def arm() -> None:
        _library().CcdCallFnAfter(callback, None, ctypes.c_double(1000 * seconds))

    def repeat() -> None:
        arm()
        function()

    callback = _CALLBACK(repeat)
    _callbacks.append(callback)
    arm()


def fire_timers() -> None:
    _library().CcdCallBacks()


def flush_network() -> None:
    """A sent message otherwise leaves only when the PE is back in the scheduler."""
    _library().CmiMachineProgressImpl()


def schedule_for_ever() -> None:
    _library().CsdScheduler(-1)


def hold_quiescence(hold: bool) -> None:
    """Count one message as in flight, or as arrived: QdCreate(1) and QdProcess(1)."""
    _library()["_Z8QdCreatei" if hold else "_Z9QdProcessi"](1)


class Stream(io.RawIOBase):
    """Writes straight to charmrun.

    A PE's own stdout is a socket that only the PE drains, so a long print blocks for good and a
    short one is not seen while the PE computes.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._pid = os.getpid()
        self._print = _library().CmiError if descriptor == 2 else _library().CmiPrintf

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        if os.getpid() != self._pid:  # A forked child must keep off the PE's connection.
            return os.write(self._descriptor, data)
        text = bytes(data).replace(b"\0", b"\\0")
        at = 0
        while at < len(text):
            # Cut at line ends, or other PEs' lines could land in the middle of one.
            end = text.rfind(b"\n", at, at + _PRINT_BYTES) + 1 or at + _PRINT_BYTES
            self._print(b"%s", text[at:end])
            at = end
        return len(data)


def internet_sockets() -> set[int]:
    """The descriptors of this process's IPv4 sockets."""
    found = set()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            probe = socket.socket(fileno=descriptor)
            if probe.family == socket.AF_INET:
                found.add(descriptor)
            probe.detach()
    return found
