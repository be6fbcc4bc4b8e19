import os
import pickle
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
import threading
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from charm_gpusched.checkpoint.store import check_folder
from support.checkpoints import add, claim, fill, opened, read, refusal
from support.conditions import require


def script(source):
    namespace = {"__name__": "script"}
    exec(compile(source, "script.py", "exec"), namespace)
    return namespace


def version(number):
    return script(f"def train(x): return x * {number}")["train"]


def closure(factor):
    return lambda x: factor * x


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def follow(message, command):
    """Run the command that an error offers."""
    subprocess.run(shlex.split(re.search(f"{command} .*", message)[0]), check=True, timeout=30)


def only_segment(folder):
    (segment,) = folder.rglob("*.results")
    return segment


def test_a_rerun_finds_results_by_content_in_any_order(folder):
    large = os.urandom(3 * 2**20)
    fill(folder, {1: b"one", 2: memoryview(large), 3: b""})
    fill(folder, {4: memoryview(np.arange(2, dtype="<u2"))})
    assert read(folder, [4, 3, 1.0, 2, 1]) == [b"\0\0\1\0", b"", None, large, b"one"]


def test_equal_items_are_told_apart_by_occurrence(folder):
    with opened(folder) as checkpoint:
        keys = [checkpoint.key({"rate": 1}) for _ in range(3)]
        checkpoint.save([(keys[0], b"first"), (keys[2], b"third")])
        assert checkpoint.load(keys[2]) == b"third"
    assert read(folder, [{"rate": 1}] * 4) == [b"first", None, b"third", None]


def test_a_kill_at_any_byte_keeps_every_whole_record_and_says_nothing(folder):
    results = {0: b"zero", 1: b"", 2: b"the second"}
    fill(folder, results)
    segment, notes = only_segment(folder), []
    whole = segment.read_bytes()
    ends = [48, 92, 146]
    assert len(whole) == ends[-1]
    for size in range(len(whole) + 1):
        segment.write_bytes(whole[:size])
        expected = [value if ends[item] <= size else None for item, value in results.items()]
        assert read(folder, results, run="rerun", notify=notes.append) == expected
    segment.write_bytes(whole + bytes(4096))
    assert read(folder, results, notify=notes.append) == list(results.values())
    assert notes == []


def test_damage_to_any_byte_costs_one_record_and_is_reported(folder):
    fill(folder, {0: b"zero", 1: b"one", 2: b"two"})
    segment = only_segment(folder)
    whole = segment.read_bytes()
    for position in range(48, 48 + 47):
        damaged, notes = bytearray(whole), []
        damaged[position] ^= 0x40
        segment.write_bytes(damaged)
        assert read(folder, range(3), run="rerun", notify=notes.append) == [b"zero", None, b"two"]
        assert len(notes) == 1 and f"{segment} has a damaged record at byte 48" in notes[0]
    fill(folder, {1: b"again"})
    assert read(folder, range(3)) == [b"zero", b"again", b"two"]
    assert segment.read_bytes() == damaged


def test_records_inside_a_damaged_value_are_not_taken_for_results(folder, tmp_path):
    fill(tmp_path / "inner", {7: b"not a result"})
    fill(folder, {0: only_segment(tmp_path / "inner").read_bytes() + bytes(2**21), 1: b"one"})
    with only_segment(folder).open("r+b") as segment:
        segment.write(b"!")
    assert read(folder, [0, 7, 1]) == [None, None, b"one"]


@pytest.mark.parametrize(
    ("before", "after", "change"),
    [
        ({"function": version(1)}, {"function": version(2)}, "source"),
        ({"function": partial(add, 1)}, {"function": partial(add, 2)}, "bound arguments"),
        ({"function": closure(1)}, {"function": closure(2)}, "bound arguments"),
        ({"initializer": version(1)}, {"initializer": version(2)}, "initializer"),
        ({"initargs": (1,)}, {"initargs": (2,)}, "initargs"),
        ({}, {"star": True}, "way of taking items (map or starmap)"),
        ({"version": 'v "1"/..'}, {}, "checkpoint_version"),
        (
            {"function": partial(version(1), 1)},
            {"function": partial(version(2), 2)},
            "source and the bound arguments",
        ),
    ],
)
def test_a_change_is_refused_and_the_ways_out_work(folder, before, after, change):
    fill(folder, {1: b"old"}, **before)
    saved = contents(folder)
    message = refusal(folder, **after)
    assert message.startswith(f"The {change} of ")
    assert contents(folder) == saved

    follow(message, "touch")
    for run in "first", "first", "second":
        assert read(folder, [1], run=run, **after) == [b"old"]
    assert "changed" in refusal(folder, **after | {"initargs": ["a later change"]})
    if "version" not in before:
        assert refusal(folder, **before).startswith(f"The {change} of ")
    follow(message, "rm -r")
    assert read(folder, [1], **after) == [None]


def epochs_of(args, item=None):
    return args.epochs


@pytest.mark.parametrize(
    "call",
    [
        lambda args: {"function": partial(epochs_of, args)},
        lambda args: {"function": partial(epochs_of, args=args)},
        lambda args: {"function": lambda item: epochs_of(args, item)},
        lambda args: {"initializer": epochs_of, "initargs": [args]},
    ],
)
def test_of_a_bound_object_only_the_fields_that_are_read_count(folder, call):
    fill(folder, {1: b"old"}, **call(Namespace(epochs=1, n=3, lock=threading.Lock())))
    assert read(folder, [1], **call(Namespace(epochs=1, n=4))) == [b"old"]
    assert "field args.epochs" in refusal(folder, **call(Namespace(epochs=2, n=3)))


def test_a_change_in_the_class_of_an_item_is_refused(folder):
    def item(number):
        return script(f"class Job:\n def run(self): return {number}")["Job"]()

    assert read(folder, [item(0)]) == [None]
    fill(folder, {item(1): b"old"})
    assert read(folder, [item(1)]) == [b"old"]
    message = refusal(folder, items=[item(2)])
    assert message.startswith("The class script.Job, which abs uses, changed")
    label = only_segment(folder).parent.name
    assert read(folder, [item(2)], version=label) == [b"old"]
    follow(message, "touch")
    assert read(folder, [item(2)]) == [b"old"]
    assert "class script.Job" in refusal(folder, items=[item(3)])


def test_a_change_is_free_until_something_is_saved_even_by_a_task(folder):
    read(folder, [1], version(1))
    with opened(folder, version(2)) as checkpoint:
        own = Path(checkpoint.tasks_folder, checkpoint.key(1))
    assert own.is_absolute() and not own.exists()
    own.mkdir()
    assert "source" in refusal(folder, version(3))
    with opened(folder, version(2)) as checkpoint:
        assert Path(checkpoint.tasks_folder, checkpoint.key(1)) == own
        assert Path(checkpoint.tasks_folder, checkpoint.key(1)) != own


def test_one_program_may_map_several_versions_and_resume(folder):
    functions = [partial(add, 1), lambda x: x, abs, partial(add, 2), lambda x: -x]
    for number, function in enumerate(functions[:3]):
        fill(folder, {0: b"%d" % number}, function, run="killed")
    found = [read(folder, [0], function, run="resumed")[0] for function in functions]
    assert found == [b"0", b"1", b"2", None, None]


def test_of_several_versions_only_the_nearest_is_offered(folder):
    for bound in 1, 2, 3:
        fill(folder, {0: b"%d" % bound}, partial(version(1), bound), run="first")
    edited = partial(version(2), 2)
    message = refusal(folder, edited)
    (nearest,) = shlex.split(re.search("rm -r (.*)", message)[1])
    assert read(folder, [0], edited, version=Path(nearest).name) == [b"2"]
    assert all(variant.name in message for variant in (folder / "train").iterdir())


def test_one_acceptance_serves_every_version_that_a_loop_has_made(folder):
    for bound in 1, 2, 3:
        fill(folder, {0: b"%d" % bound}, partial(version(1), bound), run="first")
    follow(refusal(folder, partial(version(2), 1)), "touch")
    found = [read(folder, [0], partial(version(2), bound), run="second") for bound in (1, 2, 3, 4)]
    assert found == [[b"1"], [b"2"], [b"3"], [None]]


def test_a_new_label_starts_afresh_beside_the_old_results(folder):
    fill(folder, {1: b"old"}, version="1")
    notes = []
    fill(folder, {1: b"new"}, version=2, notify=notes.append)
    assert read(folder, [1], version=1, notify=notes.append) == [b"old"]
    assert read(folder, [1], version="2", notify=notes.append) == [b"new"]
    assert len(notes) == 1 and 'checkpoint_version="2" is new for abs' in notes[0]


def test_one_label_for_two_calls_in_a_run_is_refused(folder):
    options = {"run": "one", "version": "v", "initargs": [threading.Lock()]}
    fill(folder, {1: b"2"}, partial(add, 1), **options)
    assert "its own label" in refusal(folder, partial(add, 2), **options)


def test_a_label_stands_in_for_what_cannot_be_identified(folder):
    function = partial(add, threading.Lock())
    assert "vouch for the bound arguments of add" in refusal(folder, function)
    fill(folder, {1: b"one"}, function, version="1")
    assert read(folder, [1], function, version="1") == [b"one"]


def test_everything_is_private_whatever_the_umask(folder):
    previous = os.umask(0)
    try:
        fill(folder, {1: b"one"})
    finally:
        os.umask(previous)
    assert {path.stat().st_mode & 0o777 for path in [folder, *folder.rglob("*")]} == {0o600, 0o700}


@pytest.mark.parametrize("pattern", ["../my*", "abs", "abs/*", "abs/*/tasks", "abs/*/*.results"])
def test_what_others_can_write_is_refused_with_the_cure(folder, pattern):
    fill(folder, {1: b"one"})
    (path,) = folder.glob(pattern)
    path.chmod(0o775)
    cure = re.search(r"run: (chmod .*)\)", refusal(folder))[1]
    subprocess.run(shlex.split(cure), check=True, timeout=30)
    assert read(folder, [1]) == [b"one"]


def test_another_users_file_is_refused(folder):
    require(os.geteuid() == 0, "only root can give a file away")
    fill(folder, {1: b"one"})
    os.chown(only_segment(folder), 12345, -1)
    assert "belongs to another user (uid 12345)" in refusal(folder)


def test_a_newer_format_is_refused_untouched(folder):
    fill(folder, {1: b"one"})
    (folder / "checkpoint-format.json").write_text('{"format": 3}')
    saved = contents(folder)
    assert "has format 3" in refusal(folder)
    assert contents(folder) == saved


def test_a_file_in_the_directorys_place_is_explained(folder):
    folder.write_text("mine")
    assert "File exists" in refusal(folder)


def test_a_full_disk_is_reported_once_and_loses_nothing_saved(folder):
    unshare = ["unshare", "--mount", "--map-root-user"]
    mounted = [*unshare, "sh", "-c", 'mount -t tmpfs -o size=256k,mode=700 none "$0" && exec "$@"']
    folder.mkdir()
    probe = subprocess.run([*mounted, folder, "true"], capture_output=True, timeout=30)
    require(probe.returncode == 0, "cannot mount a tmpfs")
    source = """
        import os, sys
        from charm_gpusched.base.errors import CheckpointError
        from charm_gpusched.checkpoint.store import CheckpointStore

        with open(f"{sys.argv[1]}/ballast", "wb") as ballast:
            ballast.write(bytes(50_000))
        checkpoint, failures = CheckpointStore("first").open(sys.argv[1], abs), []
        for item in range(100):
            try:
                checkpoint.claim([key := checkpoint.key(item)])
                checkpoint.save([(key, bytes([item]) * 10_000)])
            except CheckpointError as error:
                failures.append(item)
                print(error)
        checkpoint.close()
        os.remove(ballast.name)

        (saved,) = failures
        checkpoint = CheckpointStore("second").open(sys.argv[1], abs)
        for item in range(100):
            expected = bytes([item]) * 10_000 if item < saved else None
            assert checkpoint.load(checkpoint.key(item)) == expected
        assert saved > 10
    """
    command = [*mounted, folder, sys.executable, "-c", textwrap.dedent(source), folder]
    message, of_claims = subprocess.check_output(command, text=True, timeout=60).splitlines()
    assert of_claims.startswith("Items cannot be claimed")
    assert "No space left on device. Those saved so far are intact" in message


@pytest.mark.parametrize("blank", [b"", bytes(20)])
def test_notes_that_a_power_cut_left_blank_are_written_again(folder, blank):
    item = script("class Job: pass")["Job"]()
    fill(folder, {item: b"one"}, run="cut")
    saved = contents(folder)
    for path in saved.keys() - {only_segment(folder)}:
        path.write_bytes(blank)
    assert read(folder, [item], run="cut") == [b"one"]
    assert contents(folder) == saved


def give_away(folder):
    require(os.geteuid() == 0, "only root can give a file away")
    os.chown(folder, 12345, -1)


@pytest.mark.parametrize("listed", ["~/my results", "~", "~/link/"])
@pytest.mark.parametrize(
    "spoil", [lambda folder: folder.chmod(0o2770), lambda folder: folder.chmod(0o777), give_away]
)
def test_a_shared_folder_works_once_it_is_trusted(folder, tmp_path, monkeypatch, spoil, listed):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "link").symlink_to(folder)
    (tmp_path / "my").mkdir()
    folder.mkdir()
    spoil(folder)
    others = ["", "~/my", "~/my results/below"]
    for message in refusal(folder, trusted=others), check_folder(folder, others):
        assert "trusted_folders" in message
        assert shlex.split(message.partition("TRUSTED_FOLDERS=")[2]) == [str(folder)]
    assert check_folder(folder, [listed]) is None and not list(folder.iterdir())
    fill(folder, {1: b"one"}, trusted=[listed])
    assert read(folder, [1], trusted=[listed]) == [b"one"]


def test_a_link_that_leads_out_of_a_trusted_folder_is_not_trusted(folder, tmp_path):
    folder.mkdir()
    folder.chmod(0o777)
    (tmp_path / "trusted").mkdir()
    (tmp_path / "trusted/link").symlink_to(folder)
    assert "trusted_folders" in refusal(tmp_path / "trusted/link", trusted=[f"{tmp_path}/trusted"])


def test_a_file_system_that_ignores_modes_and_owners_can_be_trusted(folder, tmp_path, monkeypatch):
    def ignoring(stat):
        def changed(*args, **keywords):
            mode, inode, device, links, _, *rest = (info := stat(*args, **keywords))
            times = {"st_mtime": info.st_mtime, "st_mtime_ns": info.st_mtime_ns}
            return os.stat_result((mode | 0o777, inode, device, links, 12345, *rest), times)

        return changed

    monkeypatch.setattr(Path, "stat", ignoring(Path.stat))
    monkeypatch.setattr(os, "fstat", ignoring(os.fstat))
    assert "does not keep new files private" in check_folder(folder / "new", [])
    assert check_folder(folder / "new", [str(tmp_path)]) is None
    assert not list(tmp_path.iterdir())
    assert "trusted_folders" in refusal(folder)

    item, trusted = script("class Job: pass")["Job"](), [str(tmp_path)]
    with opened(folder, trusted=trusted) as checkpoint:
        checkpoint.save([(checkpoint.key(item), b"one")])
        claim(checkpoint, 2)
        assert "in use by run" in refusal(folder, items=[2], trusted=trusted)
    assert read(folder, [item], trusted=trusted) == [b"one"]


def test_checking_a_folder_changes_nothing(folder, tmp_path):
    assert check_folder(folder / "a/b", []) is None and not list(tmp_path.iterdir())
    fill(folder, {1: b"one"})
    before = sorted(folder.rglob("*"))
    assert check_folder(folder, []) is None and sorted(folder.rglob("*")) == before
    (folder / "checkpoint-format.json").write_text('{"format": 3}')
    assert "has format 3" in check_folder(folder, [])
    assert "Not a directory" in check_folder(only_segment(folder) / "below", [])


SAMPLE = [
    (1, "85c76f57737ad873d064d7bf1c452514-0"),
    (1, "85c76f57737ad873d064d7bf1c452514-1"),
    (1.0, "a586d0db7f0487df42d0a82258e97514-0"),
    (True, "12990c6ec5354866c025bb1d7f430bd2-0"),
    (None, "e9f86cefcfd61558fe75da7d4ea48a6c-0"),
    ("naïve" * 9, "a99af25735aa3ca511a4e35d52e560d3-0"),
    ((b"a", [2j, -(2**70)]), "1d0911cd96269b56acbe9173a4f59093-0"),
    ({"rate": 0.1, "tags": {"a", "b"}}, "5a3698fdc082ece9f8f9ead58114d014-0"),
    (Path("data/a.npy"), "f97be398f588802eb1e614bec6a86558-0"),
    (np.arange(6, dtype="<f4").reshape(2, 3), "e0eb5f7ace300780566d3aea609d97fc-0"),
    (np.int64(1), "2b696c37fd200c71430d926662cac42a-0"),
    (range(3), "72d9411b5bbd864bd8adad2ec0b33247-0"),
    (Namespace(rate=0.1), "3428f84a4df0f3290c4957a4b83c1f15-0"),
]


def test_the_sample_of_format_1_stays_readable(folder):
    shutil.copytree(Path(__file__).parents[2] / "data/checkpoint-format-1", folder)
    subprocess.run(["chmod", "-R", "go-w", folder], check=True, timeout=30)
    with opened(folder, version(1), version="sample") as checkpoint:
        for number, (item, key) in enumerate(SAMPLE):
            assert checkpoint.key(item) == key
            assert pickle.loads(checkpoint.load(key)) == {"result": number}
