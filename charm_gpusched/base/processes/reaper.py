"""Stands between a worker and its runner, so that no descendant of a task outlives it.

Run as a file, with only the standard library: reaper.py PARENT_PID REPORT_FD COMMAND...
It ends the whole tree when the runner exits, when it is told to, or when the worker dies. Then it
writes the runner's exit code to REPORT_FD, or nothing if it had to kill the runner.

The launcher's starter does the same for a host's PEs, with the functions here.
"""

import contextlib
import ctypes
import os
import signal
import sys
import time

KILL = signal.SIGTERM
DUMP_STACK_AND_KILL = signal.SIGUSR2
WATCHDOG_NAME = "charm-watchdog"

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_AWAITED = {KILL, DUMP_STACK_AND_KILL, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD}

_prctl = ctypes.CDLL(None).prctl


def supervise(parent: int, report: int, command: list[str]) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    die_with_parent(KILL)
    adopt_orphans()
    set_name(name_for(parent))
    if os.getppid() != parent:
        return
    os.set_inheritable(report, False)
    if (runner := os.fork()) == 0:
        die_with_parent()
        os.setpgid(0, 0)  # Or a task that stops or kills its own group would take us along.
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        # When memory runs out the kernel should take a runner, which unlike a PE is replaced.
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
            score.write("900")
        os.execv(command[0], command)

    codes: dict[int, int] = {}
    while runner not in codes and (received := signal.sigwait(_AWAITED)) == signal.SIGCHLD:
        reap(codes)
    if received == DUMP_STACK_AND_KILL:
        os.kill(runner, DUMP_STACK_AND_KILL)
        os.kill(runner, signal.SIGCONT)
        time.sleep(0.05)
    reap(codes)
    died_by_itself = runner in codes
    end_descendants(codes)
    if died_by_itself or codes[runner] != -signal.SIGKILL:
        with contextlib.suppress(OSError):
            os.write(report, str(codes[runner]).encode())


def name_for(worker: int) -> str:
    """By this the watchdog finds the reapers of a worker that has died, and waits for them."""
    return f"reaper-{worker}"


def set_name(name: str) -> None:
    _prctl(_PR_SET_NAME, name.encode())


def die_with_parent(number: int = signal.SIGKILL) -> None:
    """Have the kernel send this signal when the parent dies. Fit for `preexec_fn`."""
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))


def adopt_orphans() -> None:
    """Keep every descendant a descendant, also one whose parent died or that left the session."""
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def end_descendants(
    codes: dict[int, int], kill_after: float = 0, give_up_after: float = float("inf")
) -> None:
    """Wait until no descendant is left, and kill those that take over `kill_after` seconds."""
    start = time.monotonic()
    while reap(codes) and (waited := time.monotonic() - start) < give_up_after:
        if waited >= kill_after:
            for pid in descendants():
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
        signal.sigtimedwait({signal.SIGCHLD}, 0.02)


def reap(codes: dict[int, int]) -> bool:
    """Put the exit codes of ended children into `codes`, by pid. True while there are others."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        return False
    return True


def descendants() -> list[int]:
    """Parents come before their children."""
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
