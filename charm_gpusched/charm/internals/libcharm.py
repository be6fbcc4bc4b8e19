"""The parts of the Charm++ library that Charm4py does not expose, reached through ctypes."""

import ctypes
import functools
import io
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

import charm4py

# Conditions of Converse's scheduler, from converse.h of Charm++ 8.
BEGIN_IDLE, STILL_IDLE = 2, 3

PATH = os.path.join(os.path.dirname(charm4py.__file__), ".libs", "libcharm.so")

_CALLBACK = ctypes.CFUNCTYPE(None)
_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_HEADER_BYTES = 128  # More than Converse's header takes in any build.
_PRINT_BYTES = 8000  # CmiPrintf formats into a buffer of 16 KiB.
_kept: list[object] = []  # What C still uses, without holding a reference.


@functools.cache
def _library() -> ctypes.PyDLL:
    """PyDLL keeps the GIL during a call, which is what lets several threads use the library."""
    return ctypes.PyDLL(PATH)


def address_of(variable: str) -> int:
    return ctypes.addressof(ctypes.c_char.in_dll(_library(), variable))


def crash_alone() -> None:
    """Charm++'s handlers of these signals have charmrun end the job. `charm.abort` still does."""
    for number in signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL:
        ctypes.CDLL(None).signal(number, None)  # Python's own works on the main thread only.


def call_on(condition: int, function: Callable[[], None]) -> None:
    _kept.append(callback := _CALLBACK(function))
    _library().CcdCallOnConditionKeep(condition, callback, None)


def call_every(seconds: float, function: Callable[[], None]) -> None:
    """Runs between messages, also on a PE that is never idle."""

    def arm() -> None:
        _library().CcdCallFnAfter(callback, None, ctypes.c_double(1000 * seconds))

    def repeat() -> None:
        arm()
        function()

    callback = _CALLBACK(repeat)
    _kept.append(callback)
    arm()


def fire_timers() -> None:
    _library().CcdCallBacks()


def set_handler(number: int, function: Callable[[int], None]) -> None:
    """It is called with the address of each message, which it must `free`."""
    _kept.append(handler := _HANDLER(function))
    _library().CmiNumberHandler(number, handler)


def header_for(handler: int) -> bytes:
    """The layout differs between builds, and CldSwitchHandler is the only setter not a macro."""
    header = ctypes.create_string_buffer(_HEADER_BYTES)
    _library()["_Z16CldSwitchHandlerPci"](header, handler)
    return header.raw


def send(pe: int, message: bytes) -> None:
    _library().CmiSyncSendFn(pe, len(message), message)


def free(message: int) -> None:
    _library().CmiFree(ctypes.c_void_p(message))


def drive_network() -> None:
    """Send and receive datagrams, which otherwise happens only in Charm++'s scheduler."""
    _library().CmiMachineProgressImpl()


def schedule_for_ever() -> None:
    _library().CsdScheduler(-1)


def exit_alone(code: int) -> None:
    """LrtsExit: report this PE's end to charmrun, and wait for that to hang up. Never returns."""
    _library()["_Z8LrtsExiti"](code)


def hold_quiescence(hold: bool) -> None:
    """Count one message as in flight, or as arrived: QdCreate(1) and QdProcess(1)."""
    getattr(_library(), "_Z8QdCreatei" if hold else "_Z9QdProcessi")(1)  # Unlike [], it caches.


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


def replace_streams() -> None:
    """Put a `Stream` under sys.stdout and sys.stderr, unless the user has redirected them."""
    for descriptor, name in (1, "stdout"), (2, "stderr"):
        stream = getattr(sys, name)
        if type(stream) is io.TextIOWrapper and stream.name == descriptor:
            stream.flush()
            _kept.append(stream)  # Collected, it would close the descriptor.
            buffer = io.BufferedWriter(Stream(descriptor))
            setattr(sys, name, io.TextIOWrapper(buffer, "utf-8", "replace", line_buffering=True))
