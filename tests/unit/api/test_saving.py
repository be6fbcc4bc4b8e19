"""Calls with a checkpoint, over a connection in memory."""

import errno
import threading
from pathlib import Path

import numpy as np
import pytest

from charm_gpusched import CheckpointError, context
from charm_gpusched.checkpoint.segments import Segments
from charm_gpusched.checkpoint.store import Checkpoint
from charm_gpusched.scheduler import messages as m
from support.checkpoints import claim, fill, opened
from support.conditions import wait_until


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "saved"


def own_directory(item):
    return item, context().directory


def test_each_kind_of_item_arrives_whole_and_has_the_directory_of_its_key(pool, connection, folder):
    items = [1, 1, None, 10**900, "D/a/b", b"/" * 5000, b"/" * 100_000]
    with opened(folder, own_directory) as other:
        expected = [(item, Path(other.tasks_folder, other.key(item))) for item in items]
    for _ in "computed", "restored":
        assert pool.map(own_directory, items, checkpoint=folder) == expected
    assert len(connection.ran) == len(items)
    array, directory = pool.apply(own_directory, [np.arange(3)], checkpoint=folder / "other")
    assert array.tolist() == [0, 1, 2] and directory.is_relative_to(folder / "other")


def test_an_item_that_changes_after_it_was_read_keeps_its_key(pool, connection, folder):
    def reused():
        item = []
        for number in range(3):
            item[:] = [number]
            yield item

    assert list(pool.imap(sum, reused(), checkpoint=folder)) == [0, 1, 2]
    assert pool.map(sum, [[2], [0], [1]], checkpoint=folder) == [2, 0, 1]
    assert len(connection.ran) == 3


def test_no_item_of_another_run_is_sent_and_its_data_is_freed(pool, connection, folder):
    items = [bytes(100_000), b"taken"]
    with opened(folder, len) as other:
        claim(other, b"taken")
        with pytest.raises(CheckpointError, match="in use by run"):
            pool.map(len, items, checkpoint=folder)
    sent = [message for message in connection.sent if isinstance(message, m.TasksSubmitted)]
    assert not any(1 in message.indices for message in sent)
    wait_until(lambda: not connection.kept and not list(folder.glob(".*/*")))
    assert pool.map(len, items, checkpoint=folder) == [100_000, 5]


@pytest.mark.parametrize("spoilt", ["damaged", "not a pickle"])
def test_an_item_whose_saved_result_is_of_no_use_is_claimed(pool, connection, folder, spoilt):
    fill(folder, {1: b"one"})
    if spoilt == "damaged":
        (segment,) = folder.rglob("*.results")
        segment.write_bytes(segment.read_bytes().replace(b"one", b"two"))
    connection.holds = lambda *_: True
    future = pool.map_async(abs, [1], checkpoint=folder)
    with opened(folder) as other, pytest.raises(CheckpointError, match="in use by run"):
        claim(other, 1)
    connection.holds = lambda *_: False
    assert future.get() == [1]


def test_what_arrives_during_a_write_is_saved_in_the_next(pool, connection, folder, monkeypatch):
    disk, save, writes = threading.Event(), Checkpoint.save, []
    monkeypatch.setattr(
        Checkpoint, "save", lambda *args: disk.wait() and writes.append(save(*args))
    )
    try:
        future = pool.map_async(abs, range(200), checkpoint=folder)
        wait_until(lambda: not future._call.unfinished)
    finally:
        disk.set()
    assert future.get() == list(range(200)) and len(writes) <= 2


def test_a_full_disk_is_one_message_and_costs_no_result(pool, folder, monkeypatch, capfd):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Segments, "append", refuse)
    assert pool.map(abs, range(100), checkpoint=folder) == list(range(100))
    assert "".join(capfd.readouterr()).count("No space left on device") == 1


def test_a_stuck_claim_holds_up_no_task_that_was_sent(pool, connection, folder, monkeypatch):
    connection.holds = lambda *_: True
    future = pool.map_async(abs, range(50))

    def stick(*_):
        connection.holds = lambda *_: False
        wait_until(future.ready)

    monkeypatch.setattr(Checkpoint, "claim", stick)
    assert pool.map(abs, [-1], checkpoint=folder) == [1]
