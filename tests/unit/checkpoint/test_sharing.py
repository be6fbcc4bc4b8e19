"""Several runs, live and dead, on one checkpoint."""

import contextlib
import errno
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from charm_gpusched.base import files, lease
from charm_gpusched.base.errors import CheckpointError
from charm_gpusched.checkpoint import claim_log, claims
from support.checkpoints import add, claim, fill, opened, read, refusal

HOLD = """
    import sys
    from charm_gpusched.base import lease
    from charm_gpusched.checkpoint.store import CheckpointStore

    if "elsewhere" in sys.argv:
        lease._kernel = lambda: "of another host"
    checkpoint = CheckpointStore("0-holder").open(sys.argv[1], abs)
    checkpoint.claim(keys := [checkpoint.key(item) for item in range(1, 100)])
    checkpoint.save([(keys[0], b"held")])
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


def test_a_live_run_keeps_only_its_unfinished_items(folder, background):
    holder = background(HOLD, folder)
    assert f"in use by run 0-holder (process {holder.pid} on " in refusal(folder, items=[2])
    fill(folder, {100: b"beside it"})
    fill(folder, {2: b"of another function"}, add)
    fill(folder, {3: b"of the same run"}, run="0-holder")
    assert read(folder, [1, 3, 100]) == [b"held", b"of the same run", b"beside it"]
    kill(holder)
    assert read(folder, range(1, 100))[:3] == [b"held", None, b"of the same run"]
    assert not list(folder.glob(".*/*"))


def test_an_item_is_free_once_every_call_that_wants_it_has_closed(folder, new_store):
    ours, theirs = new_store(), new_store().open(folder, abs)
    calls = [ours.open(folder, abs) for _ in range(2)]
    (key,) = {claim(checkpoint, 1)[0] for checkpoint in calls}
    for checkpoint in calls:
        with pytest.raises(CheckpointError, match="in use by run"):
            claim(theirs, 1)
        checkpoint.close()
    assert claim(theirs, 1) == [key]


def test_an_item_is_free_once_it_is_saved(folder, new_store):
    ours, theirs = (new_store().open(folder, abs) for _ in range(2))
    ours.save([(claim(ours, 1, 2)[0], b"one")])
    claim(theirs, 1)
    with pytest.raises(CheckpointError, match="in use by run"):
        claim(theirs, 2)


def test_a_refused_batch_holds_nothing_and_counts_no_occurrence(folder, new_store):
    holder, refused = (new_store().open(folder, abs) for _ in range(2))
    claim(holder, 2)
    with pytest.raises(CheckpointError, match="in use by run"):
        claim(refused, 1, 1, 2, 3)
    assert read(folder, [1, 1, 3]) == [None] * 3
    holder.close()
    assert [key[-2:] for key in claim(refused, 1, 1, 2, 3)] == ["-0", "-1", "-0", "-0"]


def test_a_batch_costs_the_disk_no_more_than_one_item(folder, new_store, monkeypatch):
    checkpoint, opens, real = new_store().open(folder, abs), [], os.open
    claim(new_store().open(folder, abs), "another run's")
    monkeypatch.setattr(
        os, "open", lambda path, *rest: opens.append(str(path)) or real(path, *rest)
    )

    def cost(items):
        opens.clear()
        checkpoint.save((key, b"") for key in claim(checkpoint, *items))
        return sum(".claims" in path for path in opens)

    assert 0 < cost([0]) == cost(range(1, 1000))


def test_calls_in_turn_read_another_runs_claims_once(folder, new_store, monkeypatch):
    claim(new_store().open(folder, abs), -1)
    store, lines, follow = new_store(), [], claim_log._ClaimReader._apply_line
    monkeypatch.setattr(
        claim_log._ClaimReader, "_apply_line", lambda *args: lines.append(follow(*args))
    )
    for item in range(5):
        with contextlib.closing(store.open(folder, abs)) as checkpoint:
            claim(checkpoint, item)
    assert len(lines) == 2


@pytest.mark.parametrize("after_a_kill", [False, True])
def test_of_runs_that_start_together_one_gets_each_item(
    folder, new_store, background, after_a_kill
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
                claim(checkpoint, item)
                won.append(item)
        return won

    with ThreadPoolExecutor(4) as threads:
        shares = threads.map(claimed, [new_store() for _ in range(4)])
    assert sorted(item for share in shares for item in share) == list(range(2, 100))


def test_in_a_tie_the_older_run_wins(folder, monkeypatch):
    announced, want = threading.Barrier(2), claim_log.ClaimWriter.want
    monkeypatch.setattr(
        claim_log.ClaimWriter, "want", lambda *args: (want(*args), announced.wait(30))
    )
    monkeypatch.setattr(claims, "_DECISION_SECONDS", 30)
    with (
        opened(folder, run="1-older") as older,
        opened(folder, run="2-younger") as younger,
        ThreadPoolExecutor(1) as thread,
    ):
        won = thread.submit(claim, older, 1, 2)
        with pytest.raises(CheckpointError, match="in use by run 1-older"):
            claim(younger, 2, 3)
        assert len(won.result()) == 2


@pytest.mark.parametrize("has_decided", [True, False])
def test_an_older_run_takes_nothing_from_a_younger(folder, monkeypatch, has_decided):
    if has_decided:
        monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("there is nothing to wait for"))
    else:
        monkeypatch.setattr(claim_log.ClaimWriter, "note_decided", lambda _: None)
        monkeypatch.setattr(claims, "_DECISION_SECONDS", 0.05)
    with opened(folder, run="2-younger") as younger:
        claim(younger, 1)
        assert "in use by run 2-younger" in refusal(folder, items=[1], run="1-older")


@pytest.mark.parametrize("arrived", [lambda line: line[:30], lambda line: bytes(30) + line[30:]])
def test_a_line_that_has_arrived_in_part_is_read_when_it_is_whole(folder, new_store, arrived):
    claim(new_store().open(folder, abs), 1)
    (path,) = (folder / ".claims").iterdir()
    whole, theirs = path.read_bytes(), new_store().open(folder, abs)
    path.write_bytes(arrived(whole))
    claim(theirs, 2)
    path.write_bytes(whole)
    with pytest.raises(CheckpointError, match="in use by run"):
        claim(theirs, 1)


def test_without_flock_the_heartbeat_decides(folder, background, without_flock, short_watch):
    holder = background(HOLD, folder)
    assert "in use by run 0-holder" in refusal(folder, items=[2])
    kill(holder)
    short_watch()
    (stale,) = (folder / ".live").iterdir()
    os.utime(stale, (2**32, 2**32))  # Its host's clock was far ahead.
    assert read(folder, [1, 2]) == [b"held", None]


def test_one_watch_serves_for_all_dead_runs(folder, new_store, without_flock, monkeypatch):
    monkeypatch.setattr(lease.FileLease, "_beat", lambda _: None)
    monkeypatch.setattr(lease, "WATCH_SECONDS", 0.2)
    for item in range(4):
        claim(new_store().open(folder, abs), item)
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
    keys = claim(ousted, 0, 1, 2)
    next((folder / ".live").iterdir()).unlink()
    claim(new_store().open(folder, abs), 2)
    for key in keys[:2]:
        ousted.save([(key, b"kept")])
    store.close()
    assert len(store.notes) == 1 and "took it for dead" in store.notes[0]
    assert read(folder, [0, 1]) == [b"kept", b"kept"]
    assert "in use by run" in refusal(folder, items=[2])


def test_claims_that_were_copied_hold_nothing(folder, background, tmp_path):
    background(HOLD, folder)
    copy = Path(shutil.copytree(folder, tmp_path / "copy"))
    assert read(copy, [1, 2]) == [b"held", None]
    assert not list(copy.glob(".*/*"))


def test_a_disk_too_full_for_claims_ends_no_call_and_takes_no_item(folder, new_store, monkeypatch):
    def tear(file, data):
        file.write(data[:30])
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    store = new_store()
    checkpoint = store.open(folder, abs)
    claim(checkpoint, "before")
    claim(new_store().open(folder, abs), "another run's")
    with monkeypatch.context() as patch:
        patch.setattr(files, "write_all", tear)
        assert len({claim(checkpoint, item)[0] for item in range(3)}) == 3
    with pytest.raises(CheckpointError, match="in use by run"):
        claim(checkpoint, "another run's")
    assert "in use by run" in refusal(folder, items=["before"])
    assert len(store.notes) == 1 and "cannot be claimed" in store.notes[0]
