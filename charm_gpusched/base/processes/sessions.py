"""Finds and kills what a child process has left behind in the session that it led.

A session's id is the pid of its leader. That pid cannot pass to a stranger until the leader has
been reaped, so call these functions before `poll` or `wait` has returned the child's exit code.
"""

import contextlib
import os
import signal
import subprocess

import psutil


def session_members(leader: "subprocess.Popen[bytes]") -> list[psutil.Process]:
    """Return the live processes of the leader's session."""
    members = []
    for pid in psutil.pids() if leader.returncode is None else ():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(pid) == leader.pid:
                process = psutil.Process(pid)
                # The pid may have changed hands before psutil noted whose it is.
                if os.getsid(pid) == leader.pid and process.status() != psutil.STATUS_ZOMBIE:
                    members.append(process)
    return members


def kill_session(leader: "subprocess.Popen[bytes]") -> None:
    """Kill every process of the leader's session, also those that are forked meanwhile."""
    seen: set[psutil.Process] = set()
    while members := set(session_members(leader)) - seen:
        seen |= members
        for process in members:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
