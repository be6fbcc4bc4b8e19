"""Saved results, read from outside. tests/e2e/test_resume.py reads those of a real run."""

import pickle
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest

from charm_gpusched import CheckpointError, read_checkpoint
from support.checkpoints import add, fill, opened


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return tmp_path / "sweep"


def packed(**results):
    return {item: pickle.dumps(result) for item, result in results.items()}


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def test_it_reads_beside_a_live_run_and_changes_nothing(folder, monkeypatch):
    with opened(folder) as run:
        keys = [run.key(item) for item in "abac"]
        assert (read_checkpoint(folder), read_checkpoint(folder, "ab")) == ([], {})
        run.save([(keys[3], pickle.dumps(None)), (keys[2], pickle.dumps("second a"))])
        before = files_in(folder)
        with monkeypatch.context() as patch:
            patch.delattr("fcntl.flock")
            assert read_checkpoint(folder) == [None, "second a"]
            assert read_checkpoint(str(folder), iter("caxa")) == {0: None, 3: "second a"}
        assert files_in(folder) == before


def test_a_torn_or_damaged_record_is_left_out(folder, capsys):
    fill(folder, packed(a="one", b="two", c="three"))
    (segment,) = folder.rglob("*.results")
    segment.write_bytes(segment.read_bytes().replace(b"one", b"eno")[:-1])
    assert read_checkpoint(folder, "abc") == {1: "two"}
    assert "damaged record" in capsys.readouterr().err


def test_a_result_that_two_runs_have_saved_counts_once(folder):
    fill(folder, packed(a=1))
    fill(folder, packed(a=1, b=2))
    assert read_checkpoint(folder) == [1, 2]


def test_the_results_of_different_calls_are_never_mixed(folder):
    fill(folder, packed(a="abs"))
    fill(folder, packed(a="plus 1"), partial(add, 1), run="one")
    with pytest.raises(CheckpointError, match="nothing of that function"):
        read_checkpoint(folder, function=partial(add, 2))
    assert read_checkpoint(folder, function=add) == ["plus 1"]
    fill(folder, packed(a="plus 2"), partial(add, 2), run="one")
    fill(folder, packed(a="labelled"), partial(add, 3), version=7)

    assert read_checkpoint(folder, "a", "abs") == read_checkpoint(folder, "a", abs) == {0: "abs"}
    assert read_checkpoint(folder, function=partial(add, 2)) == ["plus 2"]
    assert read_checkpoint(folder, version=7) == ["labelled"]
    for function in None, add, "add", "ad":
        with pytest.raises(CheckpointError, match='function="add", version="7"'):
            read_checkpoint(folder, "a", function)


def test_of_two_functions_with_one_name_the_given_one_is_read(folder):
    first, second = lambda x: x, lambda x: -x
    fill(folder, packed(a=1), first, run="one")
    fill(folder, packed(a=-1), second, run="one")
    assert [read_checkpoint(folder, function=one) for one in (first, second)] == [[1], [-1]]


def test_the_items_of_starmap_and_apply_are_their_arguments(folder):
    with opened(folder, add, star=True) as run:
        stored = [(1, 2), ((3, 4), {}), (("only",), {}), ((5,), {"b": 6})]
        run.save((run.key(item), pickle.dumps(n)) for n, item in enumerate(stored))
    items = [[1, 2], (3, 4), "only", ((5,), {"b": 6})]
    assert read_checkpoint(folder, items) == {0: 0, 1: 1, 2: 2, 3: 3}


def test_what_cannot_be_read_is_an_error_that_says_why(folder, monkeypatch):
    for wrong in folder, folder.parent:
        with pytest.raises(CheckpointError, match="There is no checkpoint in"):
            read_checkpoint(wrong)
    assert not folder.exists()
    fill(folder, {1: b"c__main__\nResult\n."})
    with pytest.raises(CheckpointError, match=r"'Result'.*from app import"):
        read_checkpoint(folder)
    folder.chmod(0o770)
    with pytest.raises(CheckpointError, match="trusted_folders"):
        read_checkpoint(folder, [2])
    monkeypatch.setenv("CHARM_GPUSCHED_TRUSTED_FOLDERS", str(folder))
    assert read_checkpoint(folder, [2]) == {}
    (folder / "checkpoint-format.json").write_text('{"format": 99}')
    with pytest.raises(CheckpointError, match="has format 99"):
        read_checkpoint(folder)


def test_the_sample_of_format_1(folder):
    shutil.copytree(Path(__file__).parents[2] / "data/checkpoint-format-1", folder)
    subprocess.run(["chmod", "-R", "go-w", folder], check=True, timeout=30)
    assert read_checkpoint(folder) == [{"result": number} for number in range(13)]
    found = read_checkpoint(folder, [None, 1, 2, 1, 1], "train")
    assert found == {0: {"result": 4}, 1: {"result": 0}, 3: {"result": 1}}
