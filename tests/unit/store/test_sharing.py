"""Several runs, live and dead, on one checkpoint."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from charm_gpusched.core.errors import CheckpointError
from charm_gpusched.store import lease
from support.checkpoints import add, fill, opened, read, refusal

HOLD = """
    import sys
    from charm_gpusched.store import lease
    from charm_gpusched.store.checkpoint import CheckpointStore

    if "elsewhere" in sys.argv:
        lease._kernel = lambda: "of another host"
    checkpoint = CheckpointStore("0-holder").open(sys.argv[1], abs)
    checkpoint.save([(checkpoint.key(1), b"held")])
    for item in range(2, 100):
        checkpoint.key(item)
"""


def kill(process):
    process.kill()
    process.wait(30)


def silence(process, folder, seconds):
    """Its lock stays, as that of a dead host does under NFSv3."""
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    (path,) = (folder / ".live").iterdir()
    os.utime(path, (time.time() - seconds,) * 2)


@pytest.fixture(params=["hard links", "none"])
def links(request, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if request.param == "none":
        monkeypatch.setattr(os, "link", refuse)


def test_a_live_run_keeps_only_its_unfinished_items(folder, background):
    holder = background(HOLD, folder)
    assert f"in use by run 0-holder (process {holder.pid} on " in refusal(folder, items=[2])
    fill(folder, {100: b"beside it"})
    fill(folder, {2: b"of another function"}, add)
    fill(folder, {3: b"of the same run"}, run="0-holder")
    assert read(folder, [1, 3, 100]) == [b"held", b"of the same run", b"beside it"]
    kill(holder)
    assert read(folder, range(1, 100))[:3] == [b"held", None, b"of the same run"]
    assert not list((folder / ".live").iterdir())
    assert len(list((folder / ".claims").iterdir())) <= 1


def test_an_item_is_free_once_every_call_that_wants_it_has_closed(folder, new_store, links):
    ours, theirs = new_store(), new_store().open(folder, abs)
    calls = [ours.open(folder, abs) for _ in range(2)]
    (key,) = {checkpoint.key(1) for checkpoint in calls}
    for checkpoint in calls:
        with pytest.raises(CheckpointError, match="in use by run"):
            theirs.key(1)
        checkpoint.close()
    assert theirs.key(1) == key


def test_an_item_whose_result_is_damaged_is_claimed_too(folder):
    fill(folder, {1: b"one"})
    (segment,) = folder.rglob("*.results")
    segment.write_bytes(segment.read_bytes().replace(b"one", b"two"))
    with opened(folder) as checkpoint:
        assert checkpoint.load(checkpoint.key(1)) is None
        assert "in use by run" in refusal(folder, items=[1])


@pytest.mark.parametrize("after_a_kill", [False, True])
def test_of_runs_that_start_together_one_gets_each_item(
    folder, new_store, background, links, after_a_kill
):
    if after_a_kill:
        kill(background(HOLD, folder))
    start = threading.Barrier(4)

    def claimed(store):
        start.wait(30)
        checkpoint, won = store.open(folder, abs), []
        for item in range(2, 100):
            start.wait(30)
            with contextlib.suppress(CheckpointError):
                checkpoint.key(item)
                won.append(item)
        return won

    with ThreadPoolExecutor(4) as threads:
        shares = threads.map(claimed, [new_store() for _ in range(4)])
    assert sorted(item for share in shares for item in share) == list(range(2, 100))


def test_without_flock_the_heartbeat_decides(folder, background, without_flock, short_watch):
    holder = background(HOLD, folder)
    assert "in use by run 0-holder" in refusal(folder, items=[2])
    kill(holder)
    short_watch()
    (stale,) = (folder / ".live").iterdir()
    os.utime(stale, (2**32, 2**32))  # Its host's clock was far ahead.
    assert read(folder, [1, 2]) == [b"held", None]


def test_one_watch_serves_for_all_dead_runs(folder, new_store, without_flock, monkeypatch):
    monkeypatch.setattr(lease.Lease, "touch", lambda _: None)
    monkeypatch.setattr(lease, "WATCH_SECONDS", 0.2)
    for item in range(4):
        new_store().open(folder, abs).key(item)
    watches, living = [], lease.living
    monkeypatch.setattr(lease, "living", lambda paths: watches.append(paths) or living(paths))
    assert read(folder, range(3)) == [None] * 3
    assert len(list(filter(None, watches))) == 1
    assert len(list((folder / ".live").iterdir())) == 1, "one that is not in the way stays"


def test_a_dead_hosts_lock_is_taken_over_once_its_heartbeat_is_old(folder, background, short_watch):
    holder, notes = background(HOLD, folder, "elsewhere"), []
    short_watch()
    silence(holder, folder, 30)
    assert "in use by run 0-holder" in refusal(folder, items=[2])
    (path,) = (folder / ".live").iterdir()
    os.utime(path, (time.time() - 600,) * 2)
    assert read(folder, [1, 2, 3], notify=notes.append) == [b"held", None, None]
    assert len(notes) == 1 and "Taking over from run 0-holder" in notes[0]


def test_a_stopped_run_on_this_host_is_never_taken_over(folder, background, short_watch):
    silence(background(HOLD, folder), folder, 10**6)
    short_watch()
    assert "in use by run 0-holder" in refusal(folder, items=[2])


def test_a_run_that_was_taken_for_dead_says_so_and_leaves_the_others_claims(folder, new_store):
    store = new_store()
    ousted = store.open(folder, abs)
    keys = [ousted.key(item) for item in range(3)]
    next((folder / ".live").iterdir()).unlink()
    new_store().open(folder, abs).key(2)
    for key in keys[:2]:
        ousted.save([(key, b"kept")])
    store.close()
    assert len(store.notes) == 1 and "took it for dead" in store.notes[0]
    assert read(folder, [0, 1]) == [b"kept", b"kept"]
    assert "in use by run" in refusal(folder, items=[2])


def test_claims_that_were_copied_or_left_blank_hold_nothing(folder, background, tmp_path):
    kill(background(HOLD, folder))
    copy = Path(shutil.copytree(folder, tmp_path / "copy"))
    assert read(copy, [1, 2]) == [b"held", None]
    for claim in (copy / ".claims").iterdir():
        claim.write_bytes(b"")
        os.utime(claim, (0, 0))
    assert read(copy, [3, 4]) == [None, None]


def test_a_disk_too_full_for_claims_ends_no_call(folder, new_store, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    store = new_store()
    checkpoint = store.open(folder, abs)
    with monkeypatch.context() as patch:
        patch.setattr(os, "link", refuse)
        patch.setattr(os, "open", refuse)
        assert len({checkpoint.key(item) for item in range(3)}) == 3
    assert len(store.notes) == 1 and "cannot be claimed" in store.notes[0]


def test_a_run_of_release_0_1_0_has_the_directory_to_itself(folder):
    """It holds a lease such as this one, and gives way to any other that is locked."""
    with opened(folder):
        (ours,) = (folder / ".live").iterdir()
        assert not ours.name.startswith(".") and lease.is_locked(ours)
    path = folder / ".live/0-released.864d56b7"
    path.write_text(json.dumps({"host": "hosta", "pid": 7, "locked_on": lease._kernel()}))
    path.chmod(0o600)
    with path.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "in use by run 0-released (process 7 on hosta)" in refusal(folder)
    assert read(folder, [1]) == [None] and not path.exists()
