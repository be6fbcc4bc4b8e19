"""One store under many calls: what they cost, what they see, and what they never wait for."""

import contextlib
import errno
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import pytest

from charm_gpusched.base.errors import CheckpointError
from charm_gpusched.checkpoint import segments, syncer
from support.checkpoints import add, claim, fill, read
from support.conditions import wait_until


def call(store, folder, item, value=None, function=abs):
    """What was saved for the item. If nothing was, `value` is."""
    with contextlib.closing(store.open(folder, function)) as checkpoint:
        found = checkpoint.load(key := checkpoint.key(item))
        if found is None:
            checkpoint.claim([key])
            if value is not None:
                checkpoint.save([(key, value)])
    return found


@pytest.fixture
def operations(monkeypatch):
    """A list that grows with each file opened or examined, name listed and record read."""
    done = []

    def count(owner, name, weigh=lambda *_: 1):
        real = getattr(owner, name)

        def counted(*args, **keywords):
            done.append(weigh(*args))
            return real(*args, **keywords)

        monkeypatch.setattr(owner, name, counted)

    def names(folder, listdir=os.listdir):
        return 1 + len(listdir(folder))

    count(os, "listdir", names)
    count(Path, "glob", lambda folder, _: names(folder))
    for owner, name in (os, "open"), (os, "access"), (Path, "stat"), (segments, "_seal"):
        count(owner, name)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(syncer, "SYNC_SECONDS", 600)
    return done


@pytest.mark.parametrize("together", [False, True], ids=["in turn", "all open"])
@pytest.mark.parametrize("own_partial", [False, True], ids=["one function", "own partial"])
def test_calls_and_their_rerun_cost_in_proportion(
    tmp_path, new_store, operations, together, own_partial
):
    def cost(calls, is_rerun):
        operations.clear()
        threads, descriptors = threading.active_count(), psutil.Process().num_fds()
        store, folder, still_open = new_store(), tmp_path / str(calls), []
        for number in range(calls):
            checkpoint = store.open(folder, partial(add, number if own_partial else 0))
            key = checkpoint.key(number)
            assert checkpoint.load(key) == (b"%d" % number if is_rerun else None)
            if not is_rerun:
                checkpoint.claim([key])
                checkpoint.save([(key, b"%d" % number)])
            still_open.append(checkpoint) if together else checkpoint.close()
        assert threading.active_count() <= threads + 2
        assert psutil.Process().num_fds() <= descriptors + together
        assert len(os.listdir(folder / ".live")) == together
        store.close()
        assert threading.active_count() <= threads
        assert psutil.Process().num_fds() <= descriptors
        return sum(operations)

    for is_rerun in False, True:
        assert cost(300, is_rerun) < 11 * cost(30, is_rerun)


def test_a_rerun_over_a_segment_for_each_call_costs_in_proportion(
    tmp_path, new_store, operations, monkeypatch
):
    """Release 0.1.0 wrote those."""
    monkeypatch.setattr(segments, "_REST_PER_SEGMENT", 600)

    def cost(calls):
        folder, store = tmp_path / str(calls), new_store()
        fill(folder, {0: b"old"})
        (segment,) = folder.rglob("*.results")
        for number in range(calls):
            shutil.copy(segment, segment.with_stem(str(number)))
        operations.clear()
        found = [call(store, folder, number, b"new") for number in range(calls)]
        assert found == [b"old", *[None] * (calls - 1)]
        return sum(operations)

    assert cost(400) < 11 * cost(40)


def test_among_many_segments_news_is_seen_after_a_rest_and_a_deletion_at_once(
    folder, new_store, monkeypatch
):
    for number in range(40):
        fill(folder, {number: b"old"})
    store = new_store()
    assert call(store, folder, "new") is None
    fill(folder, {"new": b"theirs"})
    wait_until(lambda: call(store, folder, "new") == b"theirs")
    monkeypatch.setattr(segments, "_REST_PER_SEGMENT", 600)
    store = new_store()
    call(store, folder, "own", b"own")
    shutil.rmtree(folder)
    assert [call(store, folder, 0, b"afresh") for _ in range(2)] == [None, b"afresh"]


@pytest.mark.parametrize("earlier_runs", [0, 12])
def test_each_call_sees_what_other_runs_have_saved(folder, new_store, earlier_runs):
    for number in range(earlier_runs):
        fill(folder, {-1 - number: b""})
    ours, theirs = new_store(), new_store()
    writer = new_store().open(folder, abs)
    for number in range(5):
        assert [call(ours, folder, number) for _ in range(2)] == [None, None]
        writer.save([(writer.key(number), b"in the same file")])
        assert call(ours, folder, number) == b"in the same file"
        call(theirs, folder, str(number), b"theirs")
        assert call(ours, folder, str(number)) == b"theirs"


def test_a_record_that_was_half_written_is_seen_when_it_is_whole(folder, new_store):
    fill(folder, {0: b"zero", 1: b"one"})
    (segment,) = folder.rglob("*.results")
    whole, store = segment.read_bytes(), new_store()
    for size in range(len(whole) + 1):
        segment.write_bytes(whole[:size])
        assert call(store, folder, 1) == (b"one" if size == len(whole) else None)
    assert store.notes == []


@pytest.mark.parametrize("pattern", ["../my*", "abs", "abs/*"])
@pytest.mark.parametrize("another_is_open", [False, True])
def test_a_call_after_a_deletion_starts_afresh(folder, new_store, pattern, another_is_open):
    store = new_store()
    call(store, folder, 1, b"old")
    if another_is_open:
        store.open(folder, abs)
    shutil.rmtree(*folder.glob(pattern))
    assert call(store, folder, 1, b"new") is None
    assert call(store, folder, 1) == b"new"
    store.close()
    assert read(folder, [1]) == [b"new"] and store.notes == []


@pytest.mark.parametrize("pattern", ["../my*", "abs/*"])
@pytest.mark.parametrize("saved_before", [False, True])
def test_a_deletion_in_mid_call_is_told_once(folder, new_store, pattern, saved_before):
    store, errors = new_store(), []
    calls = [store.open(folder, abs) for _ in range(3)]
    if saved_before:
        calls[0].save([(calls[0].key("early"), b"")])
    shutil.rmtree(*folder.glob(pattern))
    os.makedirs(f"{calls[0].tasks_folder}/of a running task")
    for number, checkpoint in enumerate(calls * 2):
        (key,) = claim(checkpoint, number)
        assert checkpoint.load(key) is None
        try:
            checkpoint.save([(key, b"")])
        except CheckpointError as error:
            errors.append(str(error))
    store.close()
    assert len(errors) == 1 and "was deleted or moved while in use" in errors[0]
    assert store.notes == []


def test_a_call_after_a_torn_write_saves_readably(folder, new_store, monkeypatch):
    def tear(file, *args, write=segments._write_records):
        write(file, *args)
        file.truncate(file.tell() - 900)
        raise OSError(errno.ENOSPC, "No space left on device")

    store = new_store()
    call(store, folder, 0, b"before")
    checkpoint = store.open(folder, abs)
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="No space"):
        patch.setattr(segments, "_write_records", tear)
        checkpoint.save([(checkpoint.key(1), bytes(1000))])
    checkpoint.close()
    call(store, folder, 2, b"after")
    expected, notes = [b"before", None, b"after"], []
    assert [call(store, folder, item) for item in range(3)] == expected
    assert read(folder, range(3), notify=notes.append) == expected and notes == store.notes == []


@pytest.mark.parametrize(("owner", "name"), [(segments, "_write_records"), (os, "fsync")])
def test_a_stuck_disk_holds_up_no_open_load_or_claim(folder, new_store, monkeypatch, owner, name):
    monkeypatch.setattr(syncer, "SYNC_SECONDS", 0.01)
    store, real = new_store(), getattr(owner, name)
    call(store, folder, 0, b"zero")
    stuck, freed = threading.Event(), threading.Event()

    def stick(*args):
        stuck.set()
        freed.wait(60)
        return real(*args)

    def meanwhile():
        assert stuck.wait(30)
        return [call(store, folder, 0), call(store, folder, 2), call(store, folder, 0, None, add)]

    monkeypatch.setattr(owner, name, stick)
    with ThreadPoolExecutor(2) as threads:
        try:
            saving = threads.submit(call, store, folder, 1, b"one")
            assert threads.submit(meanwhile).result(30) == [b"zero", None, None]
        finally:
            freed.set()
    assert saving.result() is None and read(folder, [1]) == [b"one"]


def test_only_the_stores_thread_syncs_and_it_rests_in_between(folder, new_store, monkeypatch):
    synced = []

    def fsync(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith(".results"):
            synced.append(time.monotonic())
        threads.add(threading.current_thread().name)

    threads, store = set(), new_store()
    monkeypatch.setattr(syncer, "SYNC_SECONDS", 0.1)
    monkeypatch.setattr(os, "fsync", fsync)
    call(store, folder, "first", b"")
    wait_until(lambda: synced)
    while len(synced) < 3:
        call(store, folder, os.urandom(8), b"")
    assert threads == {"gpusched-sync"}
    assert synced[2] - synced[1] >= 0.1


def test_closing_the_store_syncs_and_releases_everything(folder, new_store, monkeypatch):
    synced, store = [], new_store()
    monkeypatch.setattr(syncer, "SYNC_SECONDS", 600)
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.readlink(f"/proc/self/fd/{fd}")))
    checkpoint = store.open(folder, abs)
    checkpoint.save([(checkpoint.key(1), b"one")])
    claim(checkpoint, 2)
    assert synced == []
    store.close()
    store.close()
    checkpoint.close()
    (segment,) = folder.rglob("*.results")
    needed = [segment, segment.parent, *folder.rglob("*.json")]
    assert sorted(synced) == sorted(map(str, needed))
    assert not list(folder.glob(".*/*"))
    with pytest.raises(CheckpointError, match="has closed"):
        store.open(folder, abs)


def test_a_failed_sync_is_told_once(folder, new_store, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fail)
    store = new_store()
    for number in range(3):
        call(store, folder, 0, b"", partial(add, number))
    store.close()
    assert len(store.notes) == 1 and "could not be synced to the disk: Input/" in store.notes[0]


def test_threads_open_and_load_while_another_saves_and_closes(folder, new_store):
    store, occurrences = new_store(), {}

    def submit(number):
        checkpoint = store.open(folder, abs, occurrences=occurrences)
        keys = claim(checkpoint, number, "the same")
        assert list(map(checkpoint.load, keys)) == [None, None]
        saved = writer.submit(checkpoint.save, [(key, key.encode()) for key in keys])
        closed = writer.submit(checkpoint.close)
        saved.result()
        assert checkpoint.load(keys[0]) == keys[0].encode()
        closed.result()
        return keys

    with ThreadPoolExecutor(1) as writer, ThreadPoolExecutor(4) as callers:
        keys = [key.encode() for pair in callers.map(submit, range(200)) for key in pair]
    assert not list(folder.glob(".*/*")) and store.notes == []
    assert len(set(keys)) == 400
    assert sorted(read(folder, [*range(200), *["the same"] * 200])) == sorted(keys)
