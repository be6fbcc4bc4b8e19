"""Stands between a worker and its runner, so that no descendant of a task outlives it.

It is run as a file, with only the standard library: reaper.py PARENT_PID REPORT_FD COMMAND...
It ends the whole tree when the runner exits, when it is told to, or when the worker dies. Then it
writes the runner's exit code to REPORT_FD, or `KILLED` if it had to kill the runner.

It signals only children that it has not reaped, whose pids cannot have passed to strangers.
The launcher's starter does the same for a host's PEs, with the functions here.
"""

import contextlib
import ctypes
import os
import signal
import sys
import time

KILL = signal.SIGTERM
KILLED = b"killed"
WATCHDOG_NAME = "charm-watchdog"

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_ENDING = {KILL, signal.SIGINT, signal.SIGHUP}
_AWAITED = {*_ENDING, signal.SIGCHLD, signal.SIGCONT}

_prctl = ctypes.CDLL(None).prctl


def supervise(parent: int, report: int, command: list[str]) -> None:
    """Run the command as the runner, and return once it and all its descendants have gone."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Were it ignored, the kernel would reap for us.
    _die_with_parent(KILL)
    adopt_orphans()
    set_name(name_for(parent))
    if os.getppid() != parent:
        return
    os.set_inheritable(report, False)
    if (runner := os.fork()) == 0:
        _die_with_parent()
        os.setpgid(0, 0)  # A task that stops or kills its own group must not take us along.
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        # When memory runs out the kernel should take a runner, which unlike a PE is replaced.
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
            score.write("900")
        os.execv(command[0], command)

    codes: dict[int, int] = {}
    while runner not in codes and (number := signal.sigwait(_AWAITED)) not in _ENDING:
        if number == signal.SIGCONT:  # A runner that is stopped could not tell its stack.
            os.kill(runner, signal.SIGCONT)
        reap(codes)
    reap(codes)
    if must_kill := runner not in codes:
        with contextlib.suppress(OSError):  # Its children need not wait until it has gone.
            os.killpg(runner, signal.SIGKILL)
    end_descendants(codes)
    was_killed = must_kill and codes[runner] == -signal.SIGKILL
    with contextlib.suppress(OSError):
        os.write(report, KILLED if was_killed else str(codes[runner]).encode())


def name_for(worker: int) -> str:
    """Return the process name of a worker's reapers, by which the watchdog finds them."""
    return f"reaper-{worker}"


def set_name(name: str) -> None:
    _prctl(_PR_SET_NAME, name.encode())


def _die_with_parent(number: int = signal.SIGKILL) -> None:
    """Have the kernel send this process a signal when its parent dies."""
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent dies."""
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def end_descendants(
    codes: dict[int, int], kill_after: float = 0, give_up_after: float = float("inf")
) -> None:
    """Wait until no descendant is left, and kill those that take over `kill_after` seconds.

    Each round kills one generation, whose children `adopt_orphans` then makes ours.
    """
    start = time.monotonic()
    while reap(codes) and (waited := time.monotonic() - start) < give_up_after:
        if waited >= kill_after:
            for pid in _children():
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
        signal.sigtimedwait({signal.SIGCHLD}, 0.02)


def reap(codes: dict[int, int]) -> bool:
    """Put the exit codes of ended children into `codes`, by pid. Return True if any are left."""
    try:
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return True
            codes.setdefault(pid, os.waitstatus_to_exitcode(status))  # A pid may come again.
    except ChildProcessError:
        return False


def _children() -> list[int]:
    children = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as stat:
            _state, parent, *_ = stat.read().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                children.append(int(pid))
    return children


if __name__ == "__main__":
    supervise(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
    os._exit(0)
