"""Calls, through ctypes, the parts of the Charm++ library that Charm4py does not expose."""

import ctypes
import functools
import mmap
import os
import signal
import socket
from collections.abc import Callable
from typing import Any

import charm4py

from . import elf

# Conditions of Converse's scheduler, from converse.h of Charm++ 8.
BEGIN_IDLE, STILL_IDLE = 2, 3

PATH = os.path.join(os.path.dirname(charm4py.__file__), ".libs", "libcharm.so")

# Static variables of netlrts/machine.C, which other builds lack, and their types.
DATA_SOCKET, CHARMRUN_SOCKET = "_ZL7dataskt", "_ZL15Cmi_charmrun_fd"
NODES, NODE_COUNT, OWN_NODE = "_ZL5nodes", "_ZL13Lrts_numNodes", "_ZL11Lrts_myNode"
SECONDS_BETWEEN_PINGS = "_ZL15Cmi_check_delay"
_VARIABLES: dict[str, Any] = {
    **dict.fromkeys([DATA_SOCKET, CHARMRUN_SOCKET, NODE_COUNT, OWN_NODE], ctypes.c_int),
    NODES: ctypes.c_void_p,
    SECONDS_BETWEEN_PINGS: ctypes.c_double,
}

AFTER_NODE_TABLE = "_Z20CmiCommunicationInitPPc"
"""Charm++ calls this function when it has every PE's address, and has read no datagram yet."""
_INT, _POINTER, _SIZE = ctypes.c_int, ctypes.c_void_p, ctypes.c_ssize_t
_INTERCEPTED = {
    AFTER_NODE_TABLE: ctypes.CFUNCTYPE(None, _POINTER),
    "connect": ctypes.CFUNCTYPE(_INT, _INT, _POINTER, _INT),
    "sendto": ctypes.CFUNCTYPE(_SIZE, _INT, _POINTER, _SIZE, _INT, _POINTER, _INT),
}
_EXPORTED_VARIABLE = "_Cmi_mype"

_CALLBACK = ctypes.CFUNCTYPE(None)
_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_HEADER_BYTES = 128  # More than Converse's header takes in any build.
_kept: list[object] = []  # Callbacks that C holds, which Python must not collect.


@functools.cache
def _library() -> ctypes.PyDLL:
    """PyDLL keeps the GIL during a call, which is what lets several threads use the library."""
    return ctypes.PyDLL(PATH)


@functools.cache
def _offsets() -> elf.ElfOffsets:
    return elf.read_offsets(PATH, [_EXPORTED_VARIABLE, *_VARIABLES, *_INTERCEPTED])


def _address(offset: int) -> int:
    known = ctypes.addressof(ctypes.c_char.in_dll(_library(), _EXPORTED_VARIABLE))
    return known - _offsets().symbols[_EXPORTED_VARIABLE] + offset


def variable(name: str) -> Any:
    """Return a static variable as a ctypes object, or None if this build does not show it."""
    offset = _offsets().symbols.get(name)
    return _VARIABLES[name].from_address(_address(offset)) if offset else None


def copy_of_socket(name: str) -> socket.socket | None:
    """Return the socket in a static variable. A lone PE, and an MPI or OFI build, have none."""
    descriptor = variable(name)
    is_open = descriptor is not None and descriptor.value >= 0
    return socket.socket(fileno=os.dup(descriptor.value)) if is_open else None


def uses_charmrun() -> bool:
    """Return False for a build on MPI or OFI, which has no sockets of its own."""
    return hasattr(_library(), AFTER_NODE_TABLE)


def intercept(name: str, function: Callable[..., object]) -> Callable[[], None] | None:
    """Have the library call `function` in place of a C function. Return what undoes that.

    Returns None if this build does not make that call through the linker's table.
    """
    if not (offset := _offsets().slots.get(name)):
        return None
    slot = ctypes.c_void_p.from_address(address := _address(offset))
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    # A library that is linked with `-z now` keeps the table read-only.
    ctypes.CDLL(None).mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE)
    _kept.append(callback := _INTERCEPTED[name](function))
    before, slot.value = slot.value, ctypes.cast(callback, ctypes.c_void_p).value
    return lambda: setattr(slot, "value", before)


def original(name: str) -> Any:
    """Return a C function that may have been intercepted."""
    return _INTERCEPTED[name]((name, _library()))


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
