"""Stops a task that runs the user's script again, as Lightning does to use several GPUs.

Only the new process can tell, when it reaches `charm.start`, as the script may have a harmless
branch for such calls. By then the runner may be waiting for it in native code. So it leaves a note
in the runner's file for stack dumps, and kills the runner.
"""

import contextlib
import json
import os
import sys

RECIPE = (
    "The script was started again by one of its own processes, and main() would have run a second "
    "time. Lightning's Trainer(devices=2) does this, for one. To use several GPUs together, give "
    "the task a group, resources=PlacementGroup([Resources(gpus=1)] * 2), and in it use "
    "Trainer(devices=1, num_nodes=context().world_size, strategy='ddp'). For any other "
    "subprocess, put what it should run into a file of its own."
)

_VARIABLE = "_CHARM_GPUSCHED_PARENT"
"""The variable that tells a subprocess which script its runner or PE is running."""


def mark_runner(script: str, stack_file: int) -> None:
    """Let this runner's subprocesses know that they must not run `script` again."""
    _mark(script, runner=os.getpid(), stack_file=stack_file)


def mark_pe() -> None:
    """Let this PE's subprocesses know that they must not run its script again."""
    # A subprocess with the same NETSTART would pass for this PE. Another run's PE has its own.
    if netstart := os.environ.get("NETSTART"):
        _mark(_main_file(), netstart=netstart)


def exit_if_rerun() -> None:
    """Exit with an explanation if this script was started by one of its own tasks or PEs."""
    parent = json.loads(os.environ.get(_VARIABLE, "{}"))
    if parent.get("script") != _main_file():
        return
    if "runner" in parent:
        _fail_task(parent["runner"], parent["stack_file"])
    elif parent["netstart"] != os.environ.get("NETSTART"):
        return
    print(f"charm_gpusched: {RECIPE}", file=sys.stderr, flush=True)
    os._exit(1)


def _fail_task(runner: int, stack_file: int) -> None:
    """If the runner is among this process's ancestors, leave it the note, kill it, and exit."""
    import psutil  # Every runner imports this file, and would start later.

    with contextlib.suppress(OSError, psutil.Error):
        ancestor = psutil.Process().parent()
        while ancestor and ancestor.pid != runner:
            ancestor = ancestor.parent()
        if ancestor:
            with open(f"/proc/{runner}/fd/{stack_file}", "a") as file:
                file.write(RECIPE)
            ancestor.kill()
            os._exit(1)


def _mark(script: str, **details: object) -> None:
    if script:
        os.environ[_VARIABLE] = json.dumps({"script": os.path.realpath(script), **details})


def _main_file() -> str:
    path = getattr(sys.modules["__main__"], "__file__", None)
    return os.path.realpath(path) if path else ""
