import errno
import fcntl
import subprocess
import sys
import textwrap

import pytest

from charm_gpusched.base import lease
from charm_gpusched.checkpoint.store import CheckpointStore
from charm_gpusched.runs.records.record import new_run_id
from support.conditions import wait_until


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "my results"


@pytest.fixture
def new_store():
    """Makes the stores of further runs. What each says is in its `notes`."""
    stores = []

    def make():
        notes = []
        stores.append(CheckpointStore(new_run_id(), notes.append))
        stores[-1].notes = notes
        return stores[-1]

    yield make
    for store in stores:
        store.close()


@pytest.fixture
def background(tmp_path):
    """Starts Python source, returns once it has run, and leaves its process alive."""
    processes = []

    def start(source, *args):
        ready = tmp_path / f"ready-{len(processes)}"
        source = f"{textwrap.dedent(source)}\nopen({str(ready)!r}, 'w').close()\ninput()"
        command = [sys.executable, "-c", source, *map(str, args)]
        process = subprocess.Popen(command, stdin=subprocess.PIPE)
        processes.append(process)
        wait_until(lambda: ready.exists() or process.poll() is not None)
        assert ready.exists()
        return process

    yield start
    for process in processes:
        process.kill()
        process.communicate(timeout=30)


@pytest.fixture
def without_flock(monkeypatch):
    """This process sees a file system that has no flock, so only heartbeats can be seen."""

    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)


@pytest.fixture
def short_watch(monkeypatch):
    """Call it once the owner is dead, to wait less for a heartbeat that cannot come."""
    return lambda: monkeypatch.setattr(lease, "WATCH_SECONDS", 0.2)
