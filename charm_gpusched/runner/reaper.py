"""Stands between a worker and its runner, so that no descendant of a task outlives it.

Run as a file, with only the standard library: reaper.py PARENT_PID REPORT_FD COMMAND...
It ends the whole tree when the runner exits, when it is told to, or when the worker dies. Then it
writes the runner's exit code to REPORT_FD, or nothing if the runner ended by its hand.
"""

import contextlib
import ctypes
import os
import signal
import sys
import time

KILL = signal.SIGTERM
DUMP_STACK_AND_KILL = signal.SIGUSR2

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_AWAITED = {KILL, DUMP_STACK_AND_KILL, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD}


def supervise(parent: int, report: int, command: list[str]) -> None:
    prctl = ctypes.CDLL(None).prctl
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    prctl(_PR_SET_PDEATHSIG, KILL)
    prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans come to us, even those that left the session.
    if os.getppid() != parent:
        return
    os.set_inheritable(report, False)
    if (runner := os.fork()) == 0:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        # When memory runs out the kernel should take a runner: a PE's death ends the whole job.
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
            score.write("900")
        os.execv(command[0], command)

    codes: dict[int, int] = {}
    while runner not in codes and (received := signal.sigwait(_AWAITED)) == signal.SIGCHLD:
        _reap(codes)
    if received == DUMP_STACK_AND_KILL:
        os.kill(runner, DUMP_STACK_AND_KILL)
        time.sleep(0.05)
    _reap(codes)
    died_by_itself = runner in codes
    while _reap(codes):
        for pid in _descendants():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        signal.sigtimedwait({signal.SIGCHLD}, 0.02)
    if died_by_itself or codes[runner] != -signal.SIGKILL:
        with contextlib.suppress(OSError):
            os.write(report, str(codes[runner]).encode())


def _reap(codes: dict[int, int]) -> bool:
    """Collect the children that have ended. True while there are others."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        return False
    return True


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            children.setdefault(int(stat.read().rpartition(b")")[2].split()[1]), []).append(
                int(name)
            )
    family = [os.getpid()]
    for pid in family:
        family += children.pop(pid, [])
    return family[1:]


if __name__ == "__main__":
    supervise(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
    os._exit(0)
