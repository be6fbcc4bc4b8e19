"""Worker PEs that do not run the script, since all of their tasks run in runners.

That saves each a copy of the script's imports. They are forked from one process, which has run no
code of the user's and has not touched CUDA. Each starts a runner at once, and then waits until the
host's first PE has reached `charm.start`.
"""

import os
import pickle
import sys
import time

from charm4py import charm

from ..core.caller import Caller
from ..hardware.limits import Cgroups
from ..launch.pes import BOOTSTRAP, FORK_PLAN, Forked, ForkPlan
from ..runner import descriptors, reaper, rerun
from ..runner.early import EarlyRunner
from ..runner.protocol import Boot
from ..runner.script import Script
from . import handover, late_script, plugin


def main() -> None:
    with open(int(os.environ.pop(FORK_PLAN)), "rb") as file:
        plan: ForkPlan = pickle.load(file)
    starter = os.getppid()
    plugin.freeze_objects()
    for pe in plan.pes:
        if (pid := os.fork()) == 0:
            _become(pe, plan, starter)
            _run(pe, plan)
        os.write(pe.news, b"%d\n" % pid)
    os._exit(0)


def _become(pe: Forked, plan: ForkPlan, starter: int) -> None:
    """Make this process what it would be if the starter had started it."""
    forker = os.getppid()
    os.dup2(pe.log, 1)
    os.dup2(pe.log, 2)
    if pe is not plan.pes[0]:
        os.dup2(pe.news, plan.pes[0].news, inheritable=False)  # The one that bootstrap.py knows.
    for other in plan.pes:
        os.close(other.log)
    for other in plan.pes[1:]:
        os.close(other.news)
    os.environ.update(pe.variables)
    reaper.set_name(f"python-pe{pe.number}")
    while os.getppid() == forker != starter:  # The starter adopts orphans.
        time.sleep(0.005)
    reaper.die_with_parent()
    if os.getppid() != starter:
        os._exit(1)


def _run(pe: Forked, plan: ForkPlan) -> None:
    descriptors.raise_limit()
    early = _start_runner(pe, plan)
    os.read(plan.wake_up, 1)
    given = handover.find(plan.handover)
    os.close(plan.wake_up)
    os.close(plan.handover)
    if given is None:
        if early:
            early.discard()
        os.set_inheritable(news := plan.pes[0].news, True)
        os.execv(sys.executable, [sys.executable, "-u", BOOTSTRAP, str(news), sys.orig_argv[-1]])
    os.environ.clear()
    os.environ.update(given.variables | pe.variables)
    rerun.mark_pe(given.script.path if given.script else "")
    os.chdir(given.directory or ".")
    os.sched_setaffinity(0, given.cores)
    sys.path[:], sys.argv = given.path, given.argv
    if early:
        early.discard_unless_it_runs(given.script)
    late_script.defer(given.script)
    plugin.plug_in(given.script, given.caller, early)
    type(charm).start(charm, lambda args: None)


def _start_runner(pe: Forked, plan: ForkPlan) -> EarlyRunner | None:
    if pe.runner is None:
        return None
    try:
        boot = Boot(_expected_script(), pe.runner, pe.number, plan.total, "", is_spare=True)
        cgroups = Cgroups()
        return EarlyRunner(boot, lambda: any(reading.short for reading in cgroups.memory()))
    except OSError:
        return None  # The first PE, or the start that follows, will say why.


def _expected_script() -> Script | None:
    if Caller.VARIABLE in os.environ:
        return None
    with open(path := os.path.abspath(sys.argv[0]), "rb") as file:
        return Script(path, file.read(), None, list(sys.argv), os.getcwd())
