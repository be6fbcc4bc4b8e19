"""The launcher process of a plain `Pool`.

It has a session of its own, so that the caller's signals and terminal stay the caller's. It reads a
pickled `LaunchRequest` from its input. To standard output it writes frames, each a pickled notice
or `SlurmNews`. What it writes to standard error becomes the caller's exception if the pool fails.
"""

import contextlib
import os
import pickle
import signal
import sys
import threading
import time

from ..base.errors import GpuSchedError
from ..base.framing import frame
from ..base.model.slurm_jobs import SlurmNews
from .messages import write_unless_gone
from .request import LaunchRequest
from .sequence import launch
from .supervisor import Console

_POLL_SECONDS = 0.1
_ORDERLY_EXIT_SECONDS = 1
"""After the caller's death, time for PE 0 to notice it too and close the run's record."""


def main() -> int:
    request: LaunchRequest = pickle.load(sys.stdin.buffer)
    caller = request.caller
    assert caller is not None
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, request.cores)
    threading.Thread(target=_end_with_caller, args=[caller.pid], daemon=True).start()
    try:
        report = _send if request.allocation else None
        return launch(
            request, Console(lambda _, data: write_unless_gone(2, data), _tell, report=report)
        )
    except GpuSchedError as error:
        write_unless_gone(2, f"{error}\n".encode(errors="replace"))
        return 1


def _end_with_caller(pid: int) -> None:
    # A pipe would not tell of its death, as its forked children would keep that open.
    while os.getppid() == pid:
        time.sleep(_POLL_SECONDS)
    time.sleep(_ORDERLY_EXIT_SECONDS)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _tell(text: str) -> None:
    _send(f"charm_gpusched: {text}\n")


def _send(message: str | SlurmNews) -> None:
    write_unless_gone(1, frame(pickle.dumps(message)))
