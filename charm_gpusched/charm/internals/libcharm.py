"""Calls, through ctypes, the parts of the Charm++ library that Charm4py does not expose."""

import ctypes
import functools
import os
import signal
from collections.abc import Callable

import charm4py

# Conditions of Converse's scheduler, from converse.h of Charm++ 8.
BEGIN_IDLE, STILL_IDLE = 2, 3

PATH = os.path.join(os.path.dirname(charm4py.__file__), ".libs", "libcharm.so")

_CALLBACK = ctypes.CFUNCTYPE(None)
_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_HEADER_BYTES = 128  # More than Converse's header takes in any build.
_kept: list[object] = []  # Callbacks that C holds, which Python must not collect.


@functools.cache
def _library() -> ctypes.PyDLL:
    """PyDLL keeps the GIL during a call, which is what lets several threads use the library."""
    return ctypes.PyDLL(PATH)


def address_of(variable: str) -> int:
    return ctypes.addressof(ctypes.c_char.in_dll(_library(), variable))


def remove_crash_handlers() -> None:
    """Let this PE crash alone. Charm++'s handlers would have charmrun end the whole job."""
    for number in signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL:
        ctypes.CDLL(None).signal(number, None)  # signal.signal needs the main thread.


def call_on(condition: int, function: Callable[[], None]) -> None:
    _kept.append(callback := _CALLBACK(function))
    _library().CcdCallOnConditionKeep(condition, callback, None)


def call_every(seconds: float, function: Callable[[], None]) -> None:
    """Call a function periodically between messages, also on a PE that is never idle."""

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
    """Register a Converse handler. It gets the address of each message, which it must `free`."""
    _kept.append(handler := _HANDLER(function))
    _library().CmiNumberHandler(number, handler)


def header_for(handler: int) -> bytes:
    """Return a header that addresses a message to this handler."""
    header = ctypes.create_string_buffer(_HEADER_BYTES)
    # The layout differs between builds, and this is the only setter that is not a macro.
    _library()._Z16CldSwitchHandlerPci(header, handler)
    return header.raw


def send(pe: int, message: bytes) -> None:
    _library().CmiSyncSendFn(pe, len(message), message)


def take_content(message: int) -> bytes:
    """Return what follows a message's header, and free the message."""
    size = _library().CmiSize(ctypes.c_void_p(message))
    content = ctypes.string_at(message + _HEADER_BYTES, size - _HEADER_BYTES)
    free(message)
    return content


def free(message: int) -> None:
    _library().CmiFree(ctypes.c_void_p(message))


def drive_network() -> None:
    """Send and receive datagrams, which otherwise happens only in Charm++'s scheduler."""
    _library().CmiMachineProgressImpl()


def schedule_for_ever() -> None:
    _library().CsdScheduler(-1)


def exit_alone(code: int) -> None:
    """Report this PE's end to charmrun, wait for charmrun to hang up, and exit."""
    _library()._Z8LrtsExiti(code)


def hold_quiescence(hold: bool) -> None:
    """Count one message as in flight, which holds quiescence back, or count it as arrived."""
    (_library()._Z8QdCreatei if hold else _library()._Z9QdProcessi)(1)


def print_at_charmrun(text: bytes, is_error: bool) -> None:
    (_library().CmiError if is_error else _library().CmiPrintf)(b"%s", text)
