"""Reports, labels and logs, on two GPUs. It runs in both forms."""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

from charm_gpusched import (
    ConfigError,
    ControlError,
    GpuSchedError,
    PlacementGroup,
    Resources,
    TaskCancelledError,
    TaskCrashedError,
    TaskTimeoutError,
    connect,
    context,
    pool,
)
from charm_gpusched.base.text import printable
from charm_gpusched.runs.records.lookup import find_run
from charm_gpusched.runs.records.trials import read_trials
from support.cases import meet, raises, until
from support.forms import charm4py_only, run_checks, sleep

HOSTILE = "\x1b]0;title\x07[red]x\x1b[2J\x9b"


def command(*words):
    return subprocess.run(["charm-gpusched", *words], capture_output=True, text=True, timeout=60)


def wait_until(condition):
    return until(condition, sleep)


def running(label):
    """Its row in the published status, once it has reported."""
    rows = connect().status()["running"]
    return next((row for row in rows if row["label"] == label and row["metrics"]), None)


def recorded(task_id):
    run = find_run(None)
    return read_trials(run.status(), run.events()).get(task_id)


def log_of(task_id, ending):
    """Once it holds this."""
    wait_until(lambda: ending in find_run(None).log_of(task_id).end(10_000))
    return command("logs", task_id)


def train(limit):
    for epoch in range(50):
        if context().report(step=epoch, loss=1 / (epoch + 1)):
            break
    return epoch, os.getpid()


def hold(name, **metrics):
    context().report(step=7, **metrics)
    until(Path(f"release.{name}").exists)
    return context().gpu_ids


def swallow(_):
    try:
        context().report(loss=1)
    except GpuSchedError:
        return "went on"


def raise_key_error(report):
    if report.index == 1:
        raise KeyError("CUDA out of memory, in the caller")


def stop_and_stay_warm(**options):
    seen, inside = [], threading.Lock()

    def should_stop(report):
        assert inside.acquire(blocking=False), "two callbacks at once"
        time.sleep(0.001)
        seen.append((report, os.getpid()))
        inside.release()
        return report.step >= report.item[0]

    items = [[3], [5], [0], [2], [99], [1]]
    results = pool.map(train, items, on_report=should_stop, **options)
    assert [epoch for epoch, _ in results] == [3, 5, 0, 2, 49, 1]
    assert len({pid for _, pid in results}) <= 2
    assert {pid for _, pid in seen} == {os.getpid()}
    second = [report for report, _ in seen if report.index == 1]
    assert [(r.step, r.metrics) for r in second] == [(n, {"loss": 1 / (n + 1)}) for n in range(6)]
    assert second[0].item is items[1] and second[0].attempt == 0
    points = wait_until(lambda: (t := recorded(second[0].task_id)) and t.step == 5 and t.points)
    assert [point.step for point in points] == list(range(6))
    assert recorded(second[0].task_id).was_stopped


def check_a_trial_counts_as_stopped_if_it_got_true_and_went_no_further():
    import numpy

    def was_stopped(function, answer, steps=1):
        future = pool.apply_async(function, [0], on_report=lambda _: answer)
        future.get()
        trial = wait_until(lambda: (t := recorded(future.task_id)) and len(t.points) == steps and t)
        return trial.was_stopped

    def go_on(_):
        return [context().report(step=step) for step in range(3)]

    assert was_stopped(train, True) and was_stopped(train, numpy.True_)
    assert not was_stopped(train, 0.1) and not was_stopped(go_on, True, steps=3)


def check_a_stopped_trial_is_a_success_and_its_runner_stays_warm():
    stop_and_stay_warm()


@charm4py_only
def check_trials_in_the_worker_pe_are_stopped_too():
    stop_and_stay_warm(isolate=False)


def check_an_exception_in_the_callback_fails_that_task_alone():
    for function in train, swallow:
        options = {"on_report": raise_key_error, "return_exceptions": True, "retry_on": Exception}
        first, second, third = pool.map(function, range(3), **options)
        assert type(second) is KeyError and "in raise_key_error" in str(second.__cause__)
        assert not isinstance(first, Exception) and not isinstance(third, Exception)
    assert pool.status()["tasks"]["retries"] == 0


@charm4py_only
def check_a_failing_callback_of_a_task_in_the_worker_pe():
    with raises(KeyError, "on_report has raised"):
        pool.map(swallow, range(2), on_report=raise_key_error, isolate=False)


def check_a_callback_that_waits_for_the_pool_is_refused():
    with raises(ConfigError, "on_report cannot wait"):
        pool.map(train, [0, 1], on_report=lambda _: pool.apply_async(time.sleep, [1]).get())


def check_a_callback_can_cancel_its_task():
    with raises(TaskCancelledError):
        pool.apply(hold, ["never"], on_report=lambda report: pool.cancel(report.task_id))


def check_a_stuck_callback_does_not_stop_a_timeout():
    release = threading.Event()
    with raises(TaskTimeoutError):
        pool.apply(train, [0], on_report=lambda _: release.wait(), timeout=0.5)
    release.set()
    assert pool.apply(train, [0], on_report=lambda _: True)[0] == 0


@charm4py_only
def check_a_stuck_callback_does_not_hold_a_cancelled_task_in_the_worker_pe():
    asked, release = threading.Event(), threading.Event()
    stuck = {"on_report": lambda _: asked.set() or release.wait()}
    future = pool.apply_async(train, [0], isolate=False, **stuck)
    wait_until(asked.is_set)
    assert "Cancelled" in pool.cancel(future.task_id)
    release.set()


def report_from_threads(item):
    answers = {}

    def ask(number):
        answers[number] = [context().report(n=number * 100 + n) for n in range(20)]

    threads = [threading.Thread(target=ask, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return answers == {number: [number * 100 + n for n in range(20)] for number in range(4)}


def check_each_thread_and_each_batched_task_gets_its_own_answer():
    def echo(report):
        return report.metrics["n"]

    assert pool.map(report_from_threads, range(4), on_report=echo) == [True] * 4
    numbers = list(range(1500))
    assert pool.map(lambda n: context().report(n=n), numbers, on_report=echo) == numbers


def check_each_rank_of_a_group_reports_and_has_a_log():
    def rank_task(_):
        print("I am rank", context().rank)
        return context().report(step=1, **{f"loss{context().rank}": 0.5})

    group = PlacementGroup([Resources(gpus=1)] * 2)
    future = pool.apply_async(rank_task, [0], resources=group, on_report=lambda r: r.rank + 10)
    assert future.get() == [10, 11]
    trial = wait_until(lambda: (t := recorded(future.task_id)) and len(t.points) == 2 and t)
    assert trial.metrics == {"loss0": 0.5, "loss1": 0.5} and trial.label == "0"
    log_of(future.task_id, "I am rank 0")
    shown = log_of(future.task_id, "I am rank 1")
    assert shown.stdout == "I am rank 0\nI am rank 1\n" and "attempt 0, rank 1" in shown.stderr


def spin(count):
    report = context().report
    return {report(step=n, n=n) for n in range(count)}


def check_a_tight_loop_leaves_few_events_and_its_last_report():
    future = pool.apply_async(spin, [60_000])
    assert future.get() == {None}
    trial = wait_until(lambda: (t := recorded(future.task_id)) and t.step == 59_999 and t)
    assert 500 < len(trial.points) < 1000


def check_status_and_cancel_go_by_labels():
    futures = {
        name: pool.apply_async(hold, [name], {"loss": loss}, label=f"trial {name}")
        for name, loss in [("1", 0.25), ("12", float("nan")), ("queued", 0)]
    }
    row, _ = wait_until(lambda: running("trial 1")), wait_until(lambda: running("trial 12"))
    assert (row["task"], row["step"], row["metrics"]) == (futures["1"].task_id, 7, {"loss": 0.25})
    (line,) = (line for line in command("status").stdout.splitlines() if "trial 1 " in line)
    assert line.startswith(row["gpus"][0]) and "step 7, loss=0.25" in line
    one = command("status", "trial 1").stdout
    assert f"running on {row['gpus'][0]}" in one and "trial 12" not in one
    assert command("status", "tri").stdout.count("is running on") == 2
    assert json.loads(command("status", "--json", "12").stdout)["metrics"] == {"loss": "nan"}
    with raises(ControlError, "could be any of", "(trial 12)"):
        pool.cancel("trial")
    assert "(trial queued)" in command("cancel", "queued").stdout
    assert command("cancel", "trial 1").returncode == 0
    assert "no queued or running task" in command("cancel", "trial 1").stderr
    Path("release.12").touch()
    assert futures["12"].get()
    with raises(TaskCancelledError, "trial 1; step 7, loss=0.25"):
        futures["1"].get()


def print_and_hold(name):
    print(f"\x1b[31mred\x1b[0m\t{HOSTILE}")
    hold(name, **{HOSTILE: HOSTILE})
    raise ValueError(HOSTILE)


def check_users_text_stays_text():
    future = pool.apply_async(print_and_hold, ["text"], label=HOSTILE, return_exceptions=True)
    wait_until(lambda: running(printable(HOSTILE)))
    shown = [command("status"), command("status", HOSTILE)]
    Path("release.text").touch()
    future.get()
    wait_until(lambda: "failed" in command("logs", future.task_id).stderr)
    shown.append(log_of(future.task_id, "red"))
    for text in (each.stdout + each.stderr for each in shown):
        assert r"\x1b]0;title\x07[red]x\x1b[2J\x9b" in text, text
        assert not set(text) & set("\x1b\x07\x9b")
    assert shown[-1].stdout.startswith("red\t")


def crash_once(item):
    print("out", context().attempt, flush=True)
    subprocess.run(["sh", "-c", "echo from a child >&2"])
    context().report(step=context().attempt, loss=3.5)
    if context().attempt == 0 or item["always"]:
        os.abort()


def check_a_log_has_each_attempt_with_its_children_and_initializer():
    setup = {"initializer": partial(print, "loading"), "label": "crashes once"}
    future = pool.apply_async(crash_once, [{"always": False}], **setup)
    future.get()
    wait_until(lambda: command("logs", "crashes once").stdout.count("from a child") == 2)
    shown = command("logs", "crashes once")
    assert shown.stdout.index("loading") < shown.stdout.index("out 0") < shown.stdout.index("out 1")
    assert "--- attempt 1\n" in shown.stderr and "attempt 0 retried" in shown.stderr


def check_a_crash_names_the_label_and_the_last_report():
    with raises(TaskCrashedError, "item 0: {'always': True}; step 1, loss=3.5"):
        pool.map(crash_once, [{"always": True}], retries=1)
    with raises(ZeroDivisionError, "item 3000: 0)"):
        pool.map(lambda n: 1 / n, range(-3000, 5), progress=False)


def talk(name):
    print("before", flush=True)
    until(Path(f"release.{name}").exists)
    print("after")


def follow(**options):
    name = str(len(options))
    future = pool.apply_async(talk, [name], **options)
    words = ["charm-gpusched", "logs", future.task_id, "--follow"]
    with open("followed", "w") as file, subprocess.Popen(words, stdout=file) as follower:
        try:
            wait_until(lambda: Path("followed").read_text() == "before\n")
            assert follower.poll() is None
        finally:
            Path(f"release.{name}").touch()
        wait_until(lambda: follower.poll() is not None)
    assert follower.returncode == 0 and Path("followed").read_text() == "before\nafter\n"


def check_follow_is_live_and_ends_with_the_task():
    follow()


@charm4py_only
def check_follow_a_task_in_the_worker_pe():
    follow(isolate=False)


def check_a_log_has_what_the_task_has_logged():
    loggers, handler = [logging.getLogger("a"), logging.getLogger("a.b")], logging.StreamHandler()
    for logger in loggers:
        logger.addHandler(handler)
    future = pool.apply_async(lambda: logging.getLogger("a.b").warning("mind %s", "this"))
    future.get()
    for logger in loggers:
        logger.removeHandler(handler)
    assert log_of(future.task_id, "mind").stdout == "WARNING:a.b:mind this\n"


def check_a_long_log_keeps_its_beginning_and_its_end():
    def flood():
        for number in range(3000):
            print(number, "y" * 999)

    future = pool.apply_async(flood)
    future.get()
    shown = log_of(future.task_id, "2999 y")
    assert shown.stdout.startswith("0 y") and "\n500 y" in shown.stdout
    assert "\n2500 y" in shown.stdout and "\n1200 y" not in shown.stdout
    assert "left out" in shown.stderr and len(shown.stdout) < 1.51 * 2**20


def draw_bars(name):
    from tqdm import tqdm

    meet("bars", name, 2)
    for _ in tqdm(range(2), desc=f"outer {name}", file=sys.stderr):
        for _ in tqdm(range(100), desc=f"inner {name}", mininterval=0, leave=False):
            time.sleep(0.002)


def check_bars():
    """The test looks at the program's output."""
    pool.map(draw_bars, "AB")


run_checks()
