"""The report's table of tasks, curves and logs, in a real browser."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select

from support.conditions import require
from support.records import MadeUpRun


@pytest.fixture
def search(report, tmp_path):
    """The report of four trials: a good one, one stopped early, one that diverges, a silent one."""
    run = MadeUpRun(tmp_path)
    run.labels({0: "width=128", 1: "width=32", 2: "width=1024 Adam", 10: "baseline"})
    for index, losses in enumerate([[100, 10, 1, 0.1], [100, 9], [100, "inf", 50, "nan"]]):
        for step, loss in enumerate(losses):
            run.report(index, step, step, loss=loss, accuracy=step / 4, phase="train")
    run.ran(["a:0"], {0: (0, 4), 10: (4, 5)})
    run.ran(["a:1"], {1: (0, 2)})
    run.attempt("a:1", 2, 2, 5, "failed", "ValueError: it has diverged")
    run.end(5)
    report.open()
    return report


def test_the_table_has_each_tasks_label_gpu_outcome_and_last_metrics(search):
    assert search.text("#columns") == "Task Label GPU Outcome Took Step loss accuracy phase"
    assert search.text("#tasks tr").split(" | ") == [
        "1.0 width=128 a:0 done 4.00 s 3 0.1 0.75 train",
        "1.1 width=32 a:1 done 2.00 s 1 9 0.25 train",
        "1.2 width=1024 Adam a:1 failed 3.00 s 3 nan 0.75 train",
        "1.10 baseline a:0 done 1.00 s",
    ]


def test_numbers_sort_by_value_and_what_is_no_number_comes_last(search):
    for column, expected in [
        ("loss", "1.0 1.1 1.2 1.10"),
        ("loss", "1.1 1.0 1.2 1.10"),
        ("Label", "1.10 1.1 1.0 1.2"),
        ("Took", "1.10 1.1 1.2 1.0"),
    ]:
        search.click("#columns button", column)
        assert search.listed() == expected.split()


def test_a_search_narrows_the_table_and_the_curves(search):
    for words, expected in [
        ("adam", "1.2"),
        ("1.1", "1.1"),
        ("a:1 done", "1.1"),
        ("diverged", "1.2"),
        ("width", "1.0 1.1 1.2"),
        ("(", ""),
    ]:
        search.all("#search")[0].send_keys(Keys.CONTROL, "a", Keys.NULL, words)
        assert " ".join(search.listed()) == " ".join(search.curves()) == expected
    assert search.text("#found") == "0 of 4"


def test_each_trial_has_a_line_of_the_chosen_metric(search):
    (good,), (stopped,), diverged = search.curves().values()
    assert (len(good), len(stopped), list(map(len, diverged))) == (4, 2, [1, 1])
    top, bottom = good[0][1], good[-1][1]
    assert diverged[1] == [(good[2][0], pytest.approx((top + bottom) / 2, abs=0.5))]

    search.click("#logarithmic")
    heights = [y for _, y in search.curves()["1.0"][0]]
    assert heights == pytest.approx([top + n * (bottom - top) / 3 for n in range(4)], abs=0.1)

    search.click("#logarithmic")
    metric = Select(search.all("#metric")[0])
    assert [option.text for option in metric.options] == ["loss", "accuracy"]
    metric.select_by_visible_text("accuracy")
    assert [y for _, y in search.curves()["1.0"][0]] == pytest.approx(heights[::-1], abs=0.1)


def test_a_line_is_named_under_the_pointer_and_chosen_by_click_or_key(search):
    chart, (left, top) = search.all("#chart")[0], search.curves()["1.0"][0][2]
    offset = round(left - chart.size["width"] / 2), round(top - chart.size["height"] / 2)
    search.actions().move_to_element_with_offset(chart, *offset).perform()
    assert search.text("#tooltip") == "Task 1.0 · train width=128 loss=1 at step 2"
    search.actions().click().perform()
    assert search.text("#tasks .chosen .id") == "1.0"
    search.press(Keys.RIGHT)
    assert search.all(".curve.chosen")[0].get_attribute("data-task") == "1.1"
    assert "step=1, loss=9, accuracy=0.25, phase=train" in search.text("#details")


@pytest.mark.parametrize(
    "values", [[0], [5, 5], ["nan"], [-1.7e308, 1.7e308], [5e-324, 1e-323], [10**400, 1], [-1, 0]]
)
def test_any_number_can_be_drawn(report, tmp_path, values):
    run = MadeUpRun(tmp_path)
    for step, value in enumerate(values):
        run.report(0, step, step, loss=value)
    run.ran(["a:0"], {0: (0, 2)})
    run.end(2)
    report.open()
    for _ in "linear", "logarithmic":
        points = [point for piece in report.curves()["1.0"] for point in piece]
        assert all(0 <= x <= 1300 and 0 <= y <= 280 for x, y in points)
        report.click("#logarithmic")


def test_each_failed_attempt_shows_the_end_of_its_own_log(report, tmp_path):
    run = MadeUpRun(tmp_path)
    run.printed(0, "".join(f"epoch {number}\n" for number in range(100)))
    run.attempt("a:0", 0, 0, 1, "retried", "out of memory")
    run.printed(0, "again\n", attempt=1)
    run.attempt("a:1", 0, 1, 2, "failed", "out of memory", attempt=1)
    run.end(2)
    report.open()
    assert report.text("details[open] .log") == "again"
    report.click("#tasks button")
    first = " ".join(f"epoch {number}" for number in range(80, 100))
    assert report.text("#details .log") == f"again | {first}"


def test_the_optuna_example_on_two_hosts_has_a_curve_for_each_trial(two_hosts, report):
    require(all(map(find_spec, ["optuna", "sklearn", "torch"])), "needs optuna, sklearn and torch")
    two_hosts.driver.set(1)
    example = Path(__file__).parents[2] / "examples/optuna_search.py"
    command = "run", "--nodelist", two_hosts.nodelist, example, 10
    env = {"OMP_NUM_THREADS": 1}  # The two hosts share their cores.
    output = two_hosts.cli(*command, env=env, timeout=240).output
    found = re.findall(r"^trial (\d): .* after (\d+) epochs", output, re.MULTILINE)
    epochs = {f"1.{trial}": int(count) for trial, count in found}
    assert len(epochs) == 10 and min(epochs.values()) < 20, output

    report.open(two_hosts.state_dir)
    assert report.text("#metric") == "accuracy"
    assert {task: len(line) for task, (line,) in report.curves().items()} == epochs
    assert report.text("#tasks tr").startswith("1.0 trial 0: width=")
