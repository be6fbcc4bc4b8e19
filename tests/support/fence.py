"""The one way in which tests, and the programs that they run, signal another process.

The tests often run as root, where a wrong pid can end anything on the machine. So a process gets
a signal only if it carries the test's mark, and only through a `psutil.Process`, which notices
when its pid has passed to another.
"""

import os
import signal
import time

import psutil

# Every process of a test inherits this variable, with a value that no other test has.
MARK = "GPUSCHED_TEST_MARK"


class NotOursError(Exception):
    """A signal was meant for a process that this test has not started."""


def send_signal(process: psutil.Process, number: int, mark: str | None = None) -> None:
    """Signal one of the test's processes. A test's program leaves `mark` out, as it has its own."""
    _check(process, mark)
    process.send_signal(number)


def kill(process: psutil.Process, mark: str | None = None) -> None:
    send_signal(process, signal.SIGKILL, mark)


def signal_group(leader: psutil.Process, number: int, mark: str | None = None) -> None:
    """Signal the process group that one of the test's processes leads, as a terminal does."""
    _check(leader, mark)
    if os.getpgid(leader.pid) != leader.pid:
        raise NotOursError(f"{leader} does not lead its process group.")
    os.killpg(leader.pid, number)


def marked(mark: str | None = None) -> list[psutil.Process]:
    """The test's living processes, as far as they can be seen from here."""
    mark, found = mark or os.environ[MARK], []
    for pid in psutil.pids():
        try:
            if (process := psutil.Process(pid)).environ().get(MARK) == mark:
                found.append(process)
        except (psutil.Error, OSError):  # It has ended, or belongs to another user.
            continue
    return found


def _check(process: psutil.Process, mark: str | None) -> None:
    if _mark_of(process) != (mark or os.environ[MARK]):
        raise NotOursError(f"{process} was not started by this test.")


def _mark_of(process: psutil.Process) -> str | None:
    deadline = time.monotonic() + 1
    while True:
        try:
            variables = process.environ()
        except psutil.AccessDenied:
            return None
        except ProcessLookupError:
            variables = {}
        if not process.is_running() or process.status() == psutil.STATUS_ZOMBIE:
            raise psutil.NoSuchProcess(process.pid)
        # A process shows no variables while it is in the middle of an exec or of its exit.
        if variables or time.monotonic() > deadline:
            return variables.get(MARK)
        time.sleep(0.005)
