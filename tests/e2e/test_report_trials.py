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
    run.told_to_stop(1, step=1)
    run.ran(["a:1"], {1: (0, 2)})
    run.attempt("a:1", 2, 2, 5, "failed", "ValueError: it has diverged")
    run.end(5)
    report.open()
    return report


def test_the_table_has_each_tasks_label_gpu_outcome_and_last_metrics(search):
    assert search.text("#columns") == "Task Outcome Label loss accuracy phase Step Took GPU"
    assert search.text("#tasks tr").split(" | ") == [
        "1.0 done width=128 0.1 0.75 train 3 4.00 s a:0",
        "1.1 stopped width=32 9 0.25 train 1 2.00 s a:1",
        "1.2 failed width=1024 Adam nan 0.75 train 3 3.00 s a:1",
        "1.10 done baseline 1.00 s a:0",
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
        ("a:0 done width", "1.0"),
        ("stopped", "1.1"),
        ("diverged", "1.2"),
        ("Error: it has", "1.2"),
        ("width=32", "1.1"),
        ("width=1", ""),
        ("width", "1.0 1.1 1.2"),
        ("*", ""),
    ]:
        search.search(words)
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
    search.show(chart)
    search.actions().move_to_element_with_offset(chart, *offset).perform()
    assert search.text("#tooltip") == "Task 1.0 · train width=128 loss=1 at step 2"
    search.actions().click().perform()
    assert search.text("#tasks .chosen .id") == "1.0"
    search.press(Keys.RIGHT)
    assert list(search.curves(".picked")) == ["1.1"]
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


def sweep_with_curves(folder, loss, trials, steps):
    run = MadeUpRun(folder)
    run.submitted({n: {"lr": [0.01, 0.3, 0.35][n % 3], "seed": n} for n in range(trials)})
    for n in range(trials):
        for step in range(steps):
            run.report(n, n, step * 100_000, loss=loss(n, step), accuracy=step / steps)
        run.ran(["a:0"], {n: (n, n + 1)})
    run.end(trials)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_axis_fits_the_trials_that_did_not_diverge(report, tmp_path, sign):
    def loss(n, step):
        return sign * (10.0 ** (4 * step) if n < 3 else 0.000123 * (20 - step))

    def heights():
        return {task: abs(line[0][1] - line[-1][1]) for task, (line,) in report.curves().items()}

    sweep_with_curves(tmp_path, loss, 18, 10)
    report.open(width=320)
    assert report.text("#chart-note") == "18 trials; 3 off the chart"
    for _ in "linear", "logarithmic" if sign > 0 else "linear":
        assert heights()["1.3"] > 200 and report.ticks_outside_the_chart() == []
        if sign > 0:
            report.click("#logarithmic")
    report.click("#fit-all")
    assert heights()["1.3"] < 1 and 200 < heights()["1.0"] < 280
    assert report.ticks_outside_the_chart() == []


def test_the_only_trial_that_learns_is_not_taken_for_an_outlier(report, tmp_path):
    sweep_with_curves(tmp_path, lambda n, step: 0.001 if n else step / 10, 18, 10)
    report.open()
    assert (report.text("#chart-note"), report.text("#fit-all")) == ("18 trials", "")


def test_a_search_for_a_value_finds_only_that_and_leaves_the_others_faint(report, tmp_path):
    sweep_with_curves(tmp_path, lambda n, step: 0.3 / (step + 1), 18, 3)
    report.open()
    for words, first in [
        ("'lr': 0.3", 1),
        ("lr=0.01", 0),
        ("item.lr = 1e-2", 0),
        ('{"lr": 0.35}', 2),
        ("--lr .3", 1),
    ]:
        report.search(words)
        assert report.listed() == list(report.curves()) == [f"1.{n}" for n in range(first, 18, 3)]
        assert (len(report.curves(".faint")), report.text("#chart-note")) == (12, "6 of 18 trials")
    report.search("{'lr': 0.3, 'seed': 1}")
    assert report.listed() == ["1.1"]


def test_after_back_the_chart_agrees_with_its_controls(search):
    Select(search.all("#metric")[0]).select_by_visible_text("accuracy")
    search.search("width=32")
    # A page with this handler is not kept in memory, and so is built anew, as most files are.
    search.browser.execute_script("onunload = () => {}; window.isOld = true")
    search.browser.get("about:blank")
    search.browser.back()
    assert not search.browser.execute_script("return window.isOld")
    values = [search.all(control)[0].get_property("value") for control in ("#metric", "#search")]
    assert values == ["accuracy", "width=32"]
    assert (search.text("#y-name"), list(search.curves())) == ("accuracy", ["1.1"])


def test_an_arrow_key_among_600_trials_draws_only_the_chosen_line(report, tmp_path):
    sweep_with_curves(tmp_path, lambda n, step: n + 1 / (step + 1), 600, 3)
    report.open()
    lines = report.all(".curve")
    report.all("#chart")[0].send_keys(Keys.RIGHT, Keys.RIGHT)
    assert list(report.curves(".picked")) == ["1.1"]
    assert len(lines) == 600 and report.all(".curve") == lines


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
    assert report.text("#columns").startswith("Task Outcome width learning_rate result.accuracy")
    report.search("stopped")
    assert {task for task, count in epochs.items() if count < 20} <= set(report.listed())
