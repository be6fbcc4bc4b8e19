"""Finding a run's processes by what they do, starting from one that a task has named.

Each function checks what it has found, so that a change in the package fails a test loudly, and
does not make it signal or wait for the wrong process.
"""

import contextlib

import psutil

_WATCHDOG = "charm-watchdog"


def worker_of(runner: psutil.Process) -> psutil.Process:
    """The PE that supervises a runner, through the reaper between them."""
    reaper = runner.parent()
    worker = reaper.parent()
    assert _is_reaper_of(reaper, worker), f"{reaper} is not a reaper of {worker}"
    return worker


def runners(processes: list[psutil.Process]) -> list[psutil.Process]:
    """Those of the processes that run tasks."""
    return _those(processes, lambda each: _is_reaper_of(each.parent(), each.parent().parent()))


def workers(processes: list[psutil.Process]) -> list[psutil.Process]:
    """Those of the processes that have a runner at this moment."""
    return _those(processes, lambda pe: any(_is_reaper_of(child, pe) for child in pe.children()))


def watchdogs(processes: list[psutil.Process]) -> list[psutil.Process]:
    return _those(processes, lambda each: each.name() == _WATCHDOG)


def agents(processes: list[psutil.Process]) -> list[psutil.Process]:
    """Those of the processes that are a host's reserved PE, which starts its watchdog."""
    return _those(processes, lambda pe: watchdogs(pe.children()))


def _is_reaper_of(reaper: psutil.Process, worker: psutil.Process) -> bool:
    return reaper.name() == f"reaper-{pid_on_its_host(worker)}"


def pid_on_its_host(process: psutil.Process) -> int:
    """The pid by which a process knows itself. On a test host, the test sees another."""
    with contextlib.suppress(OSError), open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[-1]) for line in status if line.startswith("NSpid:"))
    raise psutil.NoSuchProcess(process.pid)


def _those(processes, has_the_role):
    found = []
    for process in processes:
        # It or its parent has ended since it was listed. psutil then raises, or gives None.
        with contextlib.suppress(psutil.NoSuchProcess, AttributeError):
            if has_the_role(process):
                found.append(process)
    return found
