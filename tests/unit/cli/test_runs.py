"""`runs`, names and the size of `state_dir`, on made-up runs."""

import json
import time

import pytest

from charm_gpusched import connect
from charm_gpusched.base.errors import ConfigError, ControlError
from charm_gpusched.runs.records.catalog import size_warning
from charm_gpusched.runs.records.record import StoredRun
from support.records import START, MadeUpRun


@pytest.fixture
def runs(state, monkeypatch):
    """Two runs of one name, a killed one between them, and a live one."""
    made = [MadeUpRun(state, run_id=f"270115-{n}-abcde{n}") for n in range(4)]
    for run in made[0], made[2]:
        run.status |= {"name": "sweep", "directory": "/work", "commit": "0123456789ab+"}
    made[0].ran(["a:0"], {0: (0, 1), 1: (1, 2)})
    made[0].status["tasks"] |= {"queued": 3, "running": 1, "cancelled": 4}
    made[0].end(90, "interrupted")
    made[1].die(5)
    made[2].end(40 * 86400)
    made[3].publish(1)
    monkeypatch.setenv("TZ", "UTC")
    time.tzset()
    monkeypatch.setattr(time, "time", lambda: START + 41 * 86400)
    yield [run.status["run"] for run in made]
    made[3].record.close()
    monkeypatch.undo()
    time.tzset()


def listed(command, *words):
    return [run["run"] for run in json.loads(command("runs", "--json", *words))]


def test_the_list(runs, command):
    heading, first, *others, total = (
        " ".join(line.split()) for line in command("runs").splitlines()
    )
    assert heading == "RUN NAME STARTED TIME STATE TASKS SIZE COMMIT DIRECTORY PROGRAM"
    counts = "2 done, 4 cancelled, 4 unfinished"
    assert first.startswith(f"{runs[0]} sweep 2027-01-15 08:00 1m30s interrupted {counts} ")
    assert first.endswith("B 012345678+ /work /home/me/app.py") and total.startswith("4 runs, ")
    assert [line.split(" none ")[0].split()[-1] for line in others] == [
        "killed",
        "ended",
        "running",
    ]


def test_a_name_means_its_latest_run(runs, command):
    assert connect("sweep").run == runs[2] and listed(command, "sweep") == [runs[2]]
    assert f"Run {runs[2]} (sweep)" in command("status", "--run", "sweep")


def test_only_what_is_named_or_old_is_deleted(state, runs, command):
    assert "Deleted 1 run," in command("runs", "--delete", "sweep")
    assert listed(command) == [runs[0], runs[1], runs[3]]
    assert runs[2] not in next(state.glob("index*")).read_text()
    assert listed(command, "--older-than", "42d") == []
    command("runs", "--delete", "--older-than", "30 days")
    assert listed(command) == [runs[3]]


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ([], "Name the runs"),
        (["--older-than", "30"], "not an age"),
        (["--older-than=-1d"], "not an age"),
        (["sweep", "swep"], "no run 'swep'"),
        (["e1"], "no run 'e1'"),
        ([""], "no run ''"),
        (["270115"], "several runs"),
        (["sweep", "abcde3"], "still running"),
    ],
)
def test_a_doubtful_deletion_deletes_nothing(runs, command, words, reason):
    with pytest.raises((ConfigError, ControlError), match=reason):
        command("runs", "--delete", *words)
    assert listed(command) == runs


def test_runs_that_are_over_are_read_only_once(state, runs, command, monkeypatch):
    listing = command("runs")
    read, status = [], StoredRun.status
    monkeypatch.setattr(StoredRun, "status", lambda run: read.append(run.id) or status(run))
    assert command("runs") == listing and connect().run == runs[3] and read == [runs[3]]
    next(state.glob("index*")).write_text('{"torn')
    assert command("runs") == listing


def test_a_damaged_record_is_listed_and_can_be_deleted(state, runs, command):
    (state / f"run-{runs[0]}/status.json").write_text("{")
    assert "unreadable" in command("runs")
    command("runs", "--delete", runs[0])
    assert listed(command) == runs[1:]


def test_one_line_tells_of_records_above_1_gib(state, runs):
    assert size_warning(state) is None
    large = MadeUpRun(state, run_id="large")
    with open(large.record.folder / "events.jsonl", "a") as file:
        file.truncate(2**30)
    large.end(1)
    assert "holds 1GiB in the records of 5 runs. `charm-gpusched runs`" in size_warning(state)
