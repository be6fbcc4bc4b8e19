"""The caps on logs, and reading them as they grow."""

import errno
import os
import random

import pytest

from charm_gpusched.base import files
from charm_gpusched.runs.records import task_logs
from charm_gpusched.runs.records.log_text import LogText
from charm_gpusched.runs.records.task_logs import LogWriter, TaskLog

PIECE = 100


@pytest.fixture
def writer(monkeypatch):
    monkeypatch.setattr(task_logs, "PIECE_BYTES", PIECE)
    return LogWriter()


@pytest.mark.parametrize("seed", range(10))
def test_a_log_keeps_both_ends_and_a_follower_knows_what_it_missed(writer, tmp_path, seed):
    chance, whole, followed = random.Random(seed), b"", []
    follower = TaskLog(tmp_path / "1.0")
    for _ in range(60):
        whole += (data := chance.randbytes(chance.randrange(1, 2 * PIECE)))
        writer.add([LogText("1.0", 0, 0, data)])
        if chance.random() < 0.5:
            writer.write_to(tmp_path)
        if chance.random() < 0.3:
            followed += follower.read()
    writer.write_to(tmp_path)
    kept = list(TaskLog(tmp_path / "1.0").read())
    for texts in kept, [*followed, *follower.read()]:
        at = 0
        for text in texts:
            at += text.skipped + len(text.data)
            assert whole[:at].endswith(text.data)
        assert at == len(whole)
    data = b"".join(text.data for text in kept)
    assert data.startswith(whole[:PIECE]) and data.endswith(whole[-PIECE:])
    assert len(data) <= 3 * PIECE


@pytest.mark.parametrize(("cap", "value"), [("MAX_RUN_TASKS", 20), ("MAX_RUN_BYTES", 200)])
def test_a_run_keeps_its_first_last_failed_and_running_logs(
    writer, tmp_path, monkeypatch, cap, value
):
    monkeypatch.setattr(task_logs, cap, value)
    writer.running = {"1.30"}
    for index in range(100):
        writer.add([LogText(f"1.{index}", 0, 0, b"ten bytes\n")])
        writer.note_failure("1.50")
        writer.write_to(tmp_path)
    kept = set(os.listdir(tmp_path))
    assert len(kept) <= 20 and kept > {"1.0", "1.30", "1.50", "1.99"}


def test_what_a_full_disk_refuses_is_written_later(writer, tmp_path, monkeypatch):
    def write_part(file, data):
        file.write(data[:2])
        raise OSError(errno.ENOSPC, "No space left on device")

    writer.add([LogText("1.0", 0, 0, b"one\n")])
    with monkeypatch.context() as full, pytest.raises(OSError, match="No space"):
        full.setattr(files, "write_all", write_part)
        writer.write_to(tmp_path)
    writer.write_to(tmp_path)
    assert TaskLog(tmp_path / "1.0").end() == "one"


def test_the_end_is_of_the_last_attempt_and_names_ranks(writer, tmp_path):
    texts = [(0, 0, b"old\n"), (1, 0, b"a\nb\nc\n"), (1, 1, b"d\n")]
    writer.add(LogText("1.0", *text) for text in texts)
    writer.write_to(tmp_path)
    log = TaskLog(tmp_path / "1.0")
    assert log.end(2) == "[rank 0] b\n[rank 0] c\n[rank 1] d"
    assert log.end(attempt=0) == "old"
