"""Labels, reports and the time left, as the scheduler keeps them."""

import pytest

from charm_gpusched.base.model.attempts import Cause, Point
from charm_gpusched.base.model.metrics import MOST_METRICS
from charm_gpusched.runs.views.progress import progress_line
from charm_gpusched.scheduler import messages as m
from charm_gpusched.scheduler.task_names import matching, parse_id
from support.simulation import Simulation


@pytest.fixture
def sim():
    sim = Simulation({"a": 1})
    sim.submit(2, retries=1)
    sim.settle()
    return sim


def report(sim, step, attempt=0, **metrics):
    point = Point(sim.now, step, metrics)
    sim.tell(m.MetricsReported(sim.running()[1, 0], 1, 0, attempt, 0, point, [point]))


def shown(sim):
    (row,) = sim.engine.status(sim.now)["running"]
    return row["label"], row["step"], row["metrics"]


def test_the_status_has_the_last_step_and_each_metrics_last_value(sim):
    assert shown(sim) == ("item 0", None, {})
    report(sim, 1, loss=2, accuracy=0.5)
    report(sim, None, loss=float("inf"))
    assert shown(sim) == ("item 0", 1, {"loss": "inf", "accuracy": 0.5})


def test_made_up_names_do_not_grow_the_status_for_ever(sim):
    for number in range(3 * MOST_METRICS):
        report(sim, number, loss=1, **{f"m{number}": 0})
    metrics = shown(sim)[2]
    assert len(metrics) == MOST_METRICS and {"loss", f"m{number}"} < set(metrics)


def test_a_retry_starts_afresh_and_its_failure_names_its_own_report(sim):
    report(sim, 9, old=1)
    sim.exit(sim.running()[1, 0], Cause.CRASH)
    sim.settle()
    report(sim, 10, attempt=0, late=1)
    assert shown(sim) == ("item 0", None, {})
    report(sim, 1, attempt=1, loss=0.5)
    sim.run(lambda job, index, *_: None if index else Cause.CRASH)
    assert sim.outcomes[1, 0].trial == "item 0; step 1, loss=0.5"
    assert [(e["attempt"], e["step"]) for e in sim.log if e["event"] == "report"] == [
        (0, 9),
        (1, 1),
    ]


def test_a_report_or_an_answer_for_a_runner_that_has_gone_is_dropped(sim):
    sim.tell(m.MetricsReported(99, 1, 0, 0, 0, Point(0, 1, {}), []), m.AnswerReport(99, "stop"))
    assert shown(sim) == ("item 0", None, {}) and not any(sim.commands.values())


def test_cancel_takes_a_label_only_if_it_names_one_task(sim):
    for text in "item", "item 1":
        sim.control("cancel", text)
        sim.settle()
    assert "could be any of 1.0 (item 0), 1.1 (item 1)" in sim.answers[0].message
    assert sim.answers[1].message == "Cancelled task 1.1 (item 1)."
    assert list(sim.outcomes) == [(1, 1)]


@pytest.mark.parametrize(
    ("text", "labels", "found"),
    [
        ("trial 1", ["trial 1: a", "trial 12: a"], [0]),
        ("trial 1", ["trial 1 again", "trial 1"], [1]),
        ("0.1", ["lr=0.1", "lr=0.15", "lr=10.1"], [0]),
        ("1", ["1e-05", "0.1", "1.5", "(1, 2)"], [3]),
        ("[a", ["[a]", "a"], [0]),
        ("lr=0.01", ["{'lr': 0.01}", "{'lr': 0.015}", "{'max_lr': 0.01}", "a --lr 1e-2"], [0, 3]),
        ("net=big lr=1", ["{'lr': 1.0, 'net': 'big'}", "{'lr': 1.0, 'net': 'bigger'}"], [0]),
        ("seed=9007199254740993", ["{'seed': 9007199254740992}"], []),
        ("other lr=1", ["{'lr': 1}"], []),
        ("tri", ["trial"], []),
        (" ", ["", "a b"], []),
    ],
)
def test_a_label_is_found_by_whole_words(text, labels, found):
    assert list(matching(text, enumerate(labels))) == found


def test_a_learning_rate_is_no_task_id():
    assert [parse_id(text) for text in ("0.1", "1e-3", "2.10")] == [None, None, (2, 10)]


def test_slow_and_failed_tasks_get_labels_however_late_in_their_call():
    sim = Simulation({"a": 1})
    sim.submit(4)
    sim.run(seconds=0.001, rounds=2)
    sim.run(lambda job, index, *_: Cause.ERROR, rounds=1)
    sim.run(seconds=0.2)
    recorded = {i for event in sim.log if event["event"] == "labels" for i in event["indices"]}
    assert recorded == {2, 3}


@pytest.mark.parametrize("is_in_initializer", [True, False])
@pytest.mark.parametrize("is_second_call", [False, True])
def test_the_time_left_does_not_count_the_first_model_load(is_in_initializer, is_second_call):
    sim = Simulation({"a": 2})
    if is_second_call:
        sim.submit(2)
        sim.run()
    sim.submit(46)
    sim.settle()
    sim.wait(600 * is_in_initializer)
    sim.run(seconds=1 if is_in_initializer else 601, rounds=1)
    sim.run(rounds=2)
    status = sim.engine.status(sim.now)
    assert "6/46 done, 2.0/s, 20.0s left" in progress_line(status["jobs"][0], status)
