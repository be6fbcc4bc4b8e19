"""`results` and `read_results`, on made-up runs."""

import csv
import io
import json
import math

import pytest

from charm_gpusched import read_results
from charm_gpusched.base.errors import ConfigError
from charm_gpusched.runs.records import events
from support.records import MadeUpRun


@pytest.fixture
def sweep(run):
    run.submitted({n: {"lr": lr, "depth": 4} for n, lr in enumerate([0.1, 0.2, 0.3, 0.4])})
    run.restored({4: ({"lr": 0.5, "depth": 4}, {"score": 2})})
    run.report(0, 1, 9, loss=0.25)
    run.ran(["a:0"], {0: (0, 2)}, [{"score": 1}], gpu_memory=2**30)
    run.ran(["a:1"], {1: (0, 1)}, [{"score": math.nan}])
    run.attempt("a:1", 2, 1, 4, "failed", "ValueError: no\nand why not")
    run.running("1.3", ["a:0"], 3, "the fourth")
    run.die(5)


def column(name, rows=None):
    return [row.get(name) for row in rows or read_results()]


def test_the_table_shows_what_tells_the_tasks_apart(sweep, command):
    assert command("results").splitlines() == [
        "task  outcome     item.lr  step  metric.loss  result.score  seconds  gpu  peak_gpu_memory"
        "  error",
        "1.0   done        0.1      9     0.25         1             2.0s     a:0  1GiB",
        "1.1   done        0.2                         nan           1.0s     a:1",
        "1.2   failed      0.3                                       3.0s     a:1                 "
        "  ValueError: no",
        "1.3   unfinished  0.4                                       3.0s     a:0",
        "1.4   restored    0.5                         2",
    ]
    assert "times of 1 restored task are missing" in command.notes


def test_sorting_puts_what_is_missing_or_nan_last(sweep, command):
    def order(*words):
        return column("index", json.loads(command("results", "--json", "--sort", *words)))

    assert order("result.score") == [0, 4, 1, 2, 3]
    assert order("score", "--reverse") == [4, 0, 1, 2, 3]
    with pytest.raises(ConfigError, match=r"Did you mean 'metric\.loss'"):
        order("metric.los")


def test_numbers_that_are_not_finite_are_numbers_and_texts_are_texts(run):
    run.submitted({0: {"norm": "inf", "clip": math.inf}})
    run.report(0, 1, 1, loss="-inf")
    run.end(1)
    (row,) = read_results()
    assert (row["item.norm"], row["item.clip"], row["metric.loss"]) == ("inf", math.inf, -math.inf)


def test_users_text_stays_text(run, command):
    texts = ["=1+1", " +1", "-x", "@a", "\t=1", 'a,"b"\n=1', "\x1b[2J\ud800"]
    run.submitted({n: {"text": text, "number": -n} for n, text in enumerate(texts)})
    run.end(1)
    rows = list(csv.DictReader(io.StringIO(command("results", "--csv"))))
    assert column("item.text", rows) == [
        *("'=1+1", "' +1", "'-x", "'@a"),
        *(r"\t=1", r'a,"b"\n=1', r"\x1b[2J\ud800"),
    ]
    assert rows[1]["item.number"] == "-1" and "\x1b" not in command("results")
    assert column("item.text", json.loads(command("results", "--json"))) == texts


def test_a_restored_task_has_the_metrics_of_the_run_that_computed_it(state, run, capsys):
    earlier = MadeUpRun(state, run_id="earlier")
    earlier.submitted({0: "a", 1: "b"})
    earlier.report(1, 1, 5, loss=0.5)
    earlier.ran(["a:1"], {1: (0, 7)}, [3])
    earlier.die(8)
    run.restored({0: ("b", 3)}, saved_by="earlier")
    run.end(1)
    (row,) = read_results()
    assert row.items() >= {"outcome": "restored", "seconds": 7, "metric.loss": 0.5}.items()
    assert capsys.readouterr().err == ""


def test_a_run_without_tasks_points_to_the_latest_of_its_name_that_has_some(state, command):
    for number, (name, done) in enumerate([("a", 1), ("a", 1), ("b", 1), ("a", 0), ("a", 0)]):
        run = MadeUpRun(state, run_id=f"number-{number}")
        run.status["name"], run.status["tasks"]["done"] = name, done
        run.end(1)
    assert command("results", "a") == "The run has no tasks.\n"
    assert command.notes.endswith("charm-gpusched results number-1\n")


def test_the_callers_view_decides_an_outcome(run):
    run.submitted(dict.fromkeys(range(4), 0))
    run.ended(0, "cancelled")
    run.ran(["a:0"], {0: (0, 1), 1: (1, 2)}, [5, 6])  # The first has crossed its cancellation.
    run.ran(["a:0"], {2: (2, 3)}, [7], rank=0, attempt=0, ranks_left=1)
    run.publish(3)
    assert column("outcome") == ["cancelled", "done", "queued", "queued"]
    assert column("result") == [None, 6, None, None]
    run.ended(None, "cancelled")
    run.end(4)
    assert column("outcome") == ["cancelled", "done", "cancelled", "cancelled"]


def test_a_table_that_lacks_tasks_says_so(run, command, monkeypatch):
    run.submitted({0: 0})
    run.ran(["a:0"], {0: (0, 1), 100_000: (1, 2)})
    run.publish(2)
    command("results")
    assert "first 100,000 tasks of a call. 1 more" in command.notes
    monkeypatch.setattr(events, "MAX_BYTES", 1000)
    run.submitted(dict.fromkeys(range(1, 1000), 0))
    run.end(3)
    command("results")
    assert "has filled its record" in command.notes
