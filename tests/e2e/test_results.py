"""What the record says of real runs: their results, their stacks and how they ended."""

import json
import re
import signal
import subprocess

import pytest

from support.apps import app, script, shown, start_in, started
from support.cases import FORMS, in_both_forms
from support.conditions import wait_until
from support.records import MadeUpRun


@pytest.fixture(scope="module")
def checks(local_checks):
    return local_checks("results.py")


@pytest.mark.slow
@pytest.mark.parametrize(("form", "name"), in_both_forms("results.py"))
def test_check(checks, form, name):
    checks[form].verify(name)


def listed(machines, *words):
    return json.loads(machines.cli(*words, "--json").output)


@pytest.mark.parametrize("form", FORMS)
def test_a_resumed_sweep_is_found_by_its_name_and_is_whole(local, form):
    local.driver.set(1)
    large = MadeUpRun(local.state_dir, run_id="0-large")
    with open(large.record.folder / "events.jsonl", "a") as file:
        file.truncate(2**30)
    large.end(1)
    top = """
        configure(name="night")
        def fit(lr):
            context().report(loss=lr / 2)
            return -lr
    """
    git = ["git", "-C", local.directory, "-c", "user.name=a", "-c", "user.email=a@example.org"]
    local.write("app.py", "")
    for words in ["init"], ["add", "app.py"], ["commit", "-m", "Begin"]:
        subprocess.run([*git, *words], check=True, capture_output=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    for items in [1], [2, 1]:
        body = f"pool.map(fit, {items}, checkpoint='saved')"
        output = start_in(form, local, body, top).wait(check=True).output
        assert output.count("holds 1GiB in the records") == 1

    keys = "outcome", "item", "metric.loss", "result"
    rows = listed(local, "results", "night")
    assert [[*map(row.get, keys)] for row in rows] == [["done", 2, 1, -2], ["restored", 1, 0.5, -1]]
    (run,) = listed(local, "runs", "night")
    assert (run["ending"], run["commit"]) == ("ended", f"{commit}+")
    assert run["directory"] == str(local.directory) and len(listed(local, "runs")) == 3


def test_a_program_reads_its_own_results_though_another_has_started_since(local):
    local.driver.set(1)
    MadeUpRun(local.state_dir, run_id="999999-later").end(1)
    body = """
        show(read_results())
        for settings in {}, {"state_dir": "elsewhere"}:
            with Pool(**settings) as own:
                own.map(len, [settings])
            show([row["result"] for row in read_results()])
        with Pool(debug=True) as own:
            own.map(abs, [1])
        with raises(ControlError, "no record: debug is set"):
            read_results()
    """
    assert shown(local.start_plain(script(body)).wait(check=True)) == [[], [0], [1]]


@pytest.mark.parametrize(
    ("number", "body", "ending", "counts"),
    [
        (signal.SIGKILL, "pool.map(hold, range(10))", "killed", "10 unfinished, 0 done"),
        (signal.SIGTERM, "pool.map(hold, range(10))", "killed", "10 unfinished, 0 done"),
        (signal.SIGINT, "pool.map(hold, range(10))", "interrupted", "0 unfinished.*cancelled: 10"),
        (
            signal.SIGINT,
            "with Pool() as p: p.map_async(hold, range(10)); time.sleep(200)",
            "interrupted",
            "10 unfinished, 0 done",
        ),
    ],
)
def test_how_a_plain_program_ended_with_counts_that_add_up(local, number, body, ending, counts):
    local.driver.set(2)
    program = local.start_plain(
        script(f"signal.signal(2, signal.default_int_handler)\n{body}", "import signal")
    )
    wait_until(lambda: len(started(local)) == 2)
    local.send_signal(program, number)
    local.wait_until_no_process_is_left()
    heading, _, tasks, *gpus = local.cli("status").output.splitlines()
    assert f"  {ending}  " in heading and re.match(f"Tasks: {counts}", tasks)
    assert " ".join(gpus).count(" busy ") == (0 if "cancelled" in counts else 2)
    outcome = "cancelled" if "cancelled" in counts else "unfinished"
    assert [row["outcome"] for row in listed(local, "results")] == [outcome] * 10


def test_only_an_exception_that_ends_a_pool_makes_it_fail(local):
    local.driver.set(1)
    body = """
        try:
            open("cache")
        except OSError:
            with Pool(name="handler"):
                pass
        with raises(KeyError), Pool(name="raised"):
            raise KeyError
    """
    local.start_plain(script(body)).wait(check=True)
    local.run(app("pool.map(abs, [1]); 1 / 0"), 2, check=False)
    assert [run["ending"] for run in listed(local, "runs")] == ["ended", "failed", "failed"]
    assert "Its program raised ZeroDivisionError." in local.cli("status").output
