"""The digest by which the scheduler tells whether a task has saved anything."""

import os

from charm_gpusched.charm.scheduler_pe.task_directories import read_directory
from charm_gpusched.scheduler.messages import ReadDirectory
from charm_gpusched.values.serialize import Parcel


def digest(payload):
    return read_directory(ReadDirectory(1, 0, payload)).digest


def test_no_checkpoint_no_folder_and_an_empty_folder_all_mean_nothing_saved(tmp_path):
    folders = None, str(tmp_path / "missing"), str(tmp_path)
    assert {digest(b"item"), *(digest(Parcel(b"", directory=each)) for each in folders)} == {""}


def test_a_file_that_is_saved_again_at_the_same_size_changes_the_digest(tmp_path):
    parcel, weights = Parcel(b"", directory=str(tmp_path)), tmp_path / "last" / "weights"
    weights.parent.mkdir()
    weights.write_text("1")
    os.utime(weights, (0, 0))
    first = digest(parcel)
    assert first and digest(parcel) == first
    weights.write_text("2")
    assert digest(parcel) != first
