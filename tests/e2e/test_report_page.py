"""The report's timeline and lists, in a real browser. test_report_trials.py has the rest."""

import shutil
from pathlib import Path

import pytest
from selenium.webdriver import Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin

from charm_gpusched.base.model.slurm_jobs import SlurmEnd
from charm_gpusched.runs.records import events
from support.conditions import wait_until
from support.records import MadeUpRun
from support.slurm_records import RecordedSimulation, three_jobs


def is_red(colour):
    return colour[0] > 200 and colour[1] < 100


def test_lanes_show_tasks_setbacks_drains_and_gaps(report, tmp_path):
    run = MadeUpRun(tmp_path)
    run.ran(["a:0"], {0: (0, 40), 1: (60, 80)})
    run.attempt("a:1", 1, 0, 10, "retried", "CUDA out of memory")
    run.attempt("a:1", 2, 10, 30, "failed", "loss is NaN", 'File "app.py", line 7')
    run.gpu("a:1", 30, "drained", "by request")
    run.gpu("a:1", 80, "usable")
    run.running("1.3", ["a:1"], 20)
    run.die(100)
    report.open()

    assert report.text("h1") == "app.py killed"
    assert report.text(".lane:not(.axis)") == "a:0 Fake H100 60% | a:1 Fake H100 50%"
    assert report.hover(0, 0.2).startswith("Task 1.0 · train done after 40.0 s on a:0")
    assert report.hover(0, 0.5) == "a:0 idle for 20.0 s"
    assert report.hover(1, 0.05).endswith("CUDA out of memory")
    assert report.hover(1, 0.5) == "a:1 drained for 50.0 s by request"
    assert "1.3 · train unfinished" in report.hover(1, 0.9)
    assert is_red(report.colour(1, 0.2)) and not is_red(report.colour(0, 0.2))
    assert (report.colour(0, 0.2)[3], report.colour(0, 0.5)[3]) == (255, 0)
    assert report.text("#outages li") == "drained a:1 at 30.0 s, for 50.0 s by request"
    assert report.text("summary .badge") == "failed | retried"
    assert 'loss is NaN File "app.py", line 7' in report.text("details[open] pre")


def test_slurm_jobs_are_listed_and_a_gpu_counts_only_while_it_was_granted(report, tmp_path):
    sim = three_jobs(tmp_path, "<img src=x>")
    report.open()
    assert report.text(".lane:not(.axis)") == "a@1:0 50% | a@2:0 75%"
    assert report.text("#figures div").endswith("SLURM jobs 3 | Workers at most 1 | Busy 67%")
    assert report.hover(0, 0.05) == "a@1:0 was not granted yet"
    assert report.hover(0, 0.15) == "a@1:0 idle for 10.0 s"
    assert report.hover(0, 0.5) == "a@1:0 had left with its SLURM job"
    assert (report.colour(0, 0.15)[3], report.colour(0, 0.5)[3]) == (0, 255)
    first, second, third = report.text("#slurm-jobs tr").split(" | ")
    assert first.startswith("1 1 s 9.00 s Resources 20.0 s 1 preempted SLURM job 1 has ended")
    assert second.endswith("40.0 s 1 running 9 min 20 s left")
    assert third.endswith("<img src=x> 0 queued")
    sim.run.end(100)
    report.open(width=380)
    assert report.text("#slurm-jobs .badge") == "preempted | released | released"
    assert set(report.too_wide()) <= {"wide"}


def test_a_run_that_never_got_a_gpu_has_a_report(report, tmp_path):
    sim = RecordedSimulation(tmp_path, 4)
    sim.submit(3)
    sim.pass_time(5)
    sim.end(1, SlurmEnd.REFUSED, "The partition is down.")
    sim.publish()
    sim.run.end(5)
    report.open()
    assert report.text("#figures div").endswith("SLURM jobs 0 | Workers at most 0")
    assert report.text("#slurm-jobs tr") == "none 1 s 4.00 s 0 refused The partition is down."
    assert "asks for no other job" not in report.text("#notes")


def test_a_killed_run_says_what_was_running(report, tmp_path):
    run = MadeUpRun(tmp_path)
    run.running("1.0", ["a:0", "a:1"], 20, "rate=0.1", step=7, loss=0.25)
    run.printed(0, "loading\nepoch 7")
    run.running("1.1", ["a:1"], 5)
    run.ran(["a:1"], {1: (95, 100.2)})  # After the last status, as is the retry.
    run.running("1.2", ["a:1"], 5)
    run.attempt("a:1", 2, 95, 100.1, "retried")
    run.die(100)
    report.open()
    assert report.text("#unfinished-title") == "Running when the run was killed"
    assert report.text("#unfinished tr") == "1.0 rate=0.1 a:0, a:1 step=7, loss=0.25 20.0 s"
    report.click("#unfinished button")
    assert report.text("#details .log") == "loading epoch 7"


def test_the_slowest_tasks_include_failed_ones_and_each_only_once(report, tmp_path):
    run = MadeUpRun(tmp_path)
    run.attempt("a:0", 0, 0, 30, "retried")
    run.attempt("a:1", 0, 30, 40, "retried", attempt=1)
    run.attempt("a:1", 0, 40, 50, "failed", attempt=2)
    run.ran(["a:0", "a:1"], {1: (50, 60)})
    run.end(60)
    report.open()
    rows = "1.0 train a:0 failed 30.0 s | 1.1 train a:0, a:1 done 10.0 s"
    assert report.text("#slowest tr") == rows
    report.click("#slowest .figure")
    assert report.text("#chosen") == "Task 1.0 · train failed"


def test_a_loss_names_its_gpus_and_the_attempts_lost_with_it(report, tmp_path):
    run = MadeUpRun(tmp_path, gpus=["a:0", "b:0", "b:1"])
    host, agent = "Host b is lost: it was silent", "PE 5 (the agent) on c is lost: it was killed"
    run.lose(10, host, ["b:0", "b:1"])
    run.attempt("b:0", 0, 0, 10, "lost", host)
    run.attempt("b:1", 1, 5, 10, "lost", host)
    run.lose(15, agent, [])
    run.ran(["a:0"], {0: (10, 20), 1: (20, 30)})
    run.end(30)
    report.open()
    assert report.text("#losses li").split(" | ") == [
        f"lost at 10.0 s {host} Out of service: b:0 b:1 Lost attempts: 1.0 1.1",
        f"lost at 15.0 s {agent}",
    ]
    assert report.hover(1, 0.2).endswith(f"lost after 10.0 s on b:0, began at 0.00 s {host}")
    assert report.hover(2, 0.8) == f"b:1 lost for 20.0 s {host}"
    assert report.text("#tasks tr") == "1.0 done 10.0 s a:0 | 1.1 done 10.0 s a:0"
    report.click("#losses button", "1.1")
    assert f"Attempt 0 on b:1, after 5.00 s: {host}" in report.text("#details")


def ten_tasks_on_each_gpu(folder):
    run = MadeUpRun(folder)
    for lane, gpu in enumerate(["a:0", "a:1"]):
        run.ran([gpu], {10 * lane + n: (10 * n, 10 * n + 10) for n in range(10)})
    return run


def test_a_clicked_task_is_marked_everywhere(report, tmp_path):
    ten_tasks_on_each_gpu(tmp_path).end(100)
    report.open()
    plain = report.colour(0, 0.35)
    report.hover(0, 0.35)
    report.actions().click().perform()
    assert report.text("#chosen") == "Task 1.3 · train done"
    assert report.text(".chosen .id") == "1.3 | 1.3"  # In the table, and among the slowest.
    assert report.colour(0, 0.35) != plain == report.colour(0, 0.55)
    report.click("#tasks button", "1.5")
    assert report.colour(0, 0.35) == plain != report.colour(0, 0.55)
    report.click("#close")
    assert (report.text(".chosen, #details"), report.colour(0, 0.55)) == ("", plain)


def test_the_tooltip_follows_a_zoom_under_a_resting_pointer(report, tmp_path):
    ten_tasks_on_each_gpu(tmp_path).end(100)
    report.open()
    report.click("#zoom-in")
    wait_until(lambda: not report.text("#ticks").startswith("0 s"))
    assert report.hover(0, 0.05).startswith("Task 1.2 ")
    report.press(Keys.ENTER)
    wait_until(lambda: report.text("#tooltip").startswith("Task 1.3 "))


def test_the_keyboard_reaches_tasks_and_drains(report, tmp_path):
    run = ten_tasks_on_each_gpu(tmp_path)
    run.gpu("a:1", 15, "drained", "for Bob")
    run.end(100)
    report.open()
    report.press(Keys.TAB * 4, Keys.RIGHT * 2)
    assert report.text("#chosen") == "Task 1.1 · train done"
    report.press(Keys.DOWN)
    assert report.text("#about") == "10.0 s on a:1, began at 10.0 s"
    report.press(Keys.RIGHT, Keys.ENTER)
    assert report.text("#about") == "From 15.0 s to the end for Bob"
    report.press(Keys.ESCAPE)
    assert report.text("#details") == ""
    report.press(Keys.RIGHT)
    assert report.text("#chosen") == "Task 1.12 · train done"


@pytest.mark.parametrize("width", [320, 768, 1300])
def test_sixteen_gpus_and_many_failures_fit_the_screen(report, tmp_path, width):
    gpus = [f"a-long-node-name-{n // 8}.cluster.example:{n % 8}" for n in range(16)]
    run, message = MadeUpRun(tmp_path, gpus), f"No such file: {'/directory' * 30}"
    for index in range(64):
        run.labels({index: "x" * 200})
        run.attempt(gpus[index % 16], index, index // 16, index // 16 + 1, "failed", message)
        run.report(index, 1, 1, **{f"validation_metric_{n}": n / 7 for n in range(8)})
    run.printed(0, "y" * 400)
    run.gpu(gpus[0], 4, "quarantined", message)
    run.lose(4, message, gpus[8:])
    run.running("1.64", gpus[1:8], 1, "z" * 200)
    run.die(5)
    report.open(width=width)

    assert len(report.all("details")) == 50
    report.click("#more")
    assert report.text("#setbacks .message").split(" | ") == [message] * 64
    assert report.text("#more") == ""
    lanes = report.all("canvas")
    assert len(lanes) == 16 and lanes[0].size["width"] > 0.55 * width
    report.tap(lanes[15])
    wait_until(lambda: report.text("#chosen").startswith("Task 1.47 "))
    assert message in report.text("#details")
    # Only the table of tasks may scroll sideways, and on a phone not even that.
    cut_off = report.too_wide()
    assert cut_off == [] or (cut_off == ["wide"] and width > 320)


@pytest.mark.parametrize("width", [320, 1300])
def test_long_names_and_errors_stay_readable(report, tmp_path, width):
    run, message = MadeUpRun(tmp_path), "\n".join(f"line {n}" for n in range(60))
    run.labels({0: "a long label " * 15})
    names = [f"validation/{'per_class_' * 12}accuracy", *(f"metric_{n}" for n in range(5))]
    run.report(0, 1, 1, **dict.fromkeys(names, 0.12345))
    run.attempt("a:0", 0, 0, 1, "failed", message)
    run.end(1)
    report.open(width=width)
    assert report.all("#tasks tr")[0].size["height"] < (240 if width == 320 else 80)
    assert report.all(".message")[0].text.startswith("line 0\nline 1\n")
    assert report.all(".message")[0].size["height"] < 100

    report.click("#tasks button")
    is_close_in_sight = """const panel = document.querySelector("#details");
        const close = panel.querySelector("#close");
        panel.scrollTop = panel.scrollHeight;
        const { x, y } = close.getBoundingClientRect();
        return panel.scrollTop > 0 && document.elementFromPoint(x + 9, y + 9) === close"""
    assert report.browser.execute_script(is_close_in_sight)


def test_a_record_of_format_1_opens(report, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "data/run-format-1", tmp_path / "run-sample")
    for path in (tmp_path / "run-sample").iterdir():
        path.chmod(0o600)
    report.open()
    assert (report.text("#found"), report.text("#curves")) == ("152 of 152", "")
    assert report.text("#outages .badge") == "drained"
    report.all("#search")[0].send_keys("failed")
    report.click("#tasks button")
    assert len(report.listed()) == 1 and "the loss is NaN" in report.text("#details")


def test_one_task_in_a_hundred_thousand_can_be_seen_and_reached(report, tmp_path):
    run = MadeUpRun(tmp_path, gpus=["a:0"])
    for first in range(0, 100_000, 500):
        indices = (index for index in range(first, first + 500) if index != 50_000)
        run.ran(["a:0"], {index: (index / 1000, (index + 1) / 1000) for index in indices})
    run.attempt("a:0", 50_000, 50, 50.001, "failed", "the odd one")
    run.end(100)
    report.open()
    assert is_red(report.colour(0, 0.5005))
    assert report.hover(0, 0.5).endswith("the odd one")

    report.click("summary button")
    wait_until(lambda: report.text("#ticks").startswith("49.99"))
    assert [report.hover(0, share)[:12] for share in (0.2, 0.8)] == ["Task 1.49999", "Task 1.50001"]
    canvas = report.all("canvas")[0]
    report.hover(0, 0.5)
    third = canvas.size["width"] // 3
    report.actions().click_and_hold().move_by_offset(-third, 0).release().perform()
    assert report.hover(0, 0.5).startswith("Task 1.50001")

    report.click("#zoom-reset")
    wait_until(lambda: report.text("#ticks").startswith("0 s"))
    wheel = report.actions().key_down(Keys.CONTROL)
    wheel.scroll_from_origin(ScrollOrigin.from_element(canvas), 0, -400).key_up(Keys.CONTROL)
    wheel.perform()
    wait_until(lambda: report.text("#ticks").startswith("4"))


def test_users_text_stays_text(report, tmp_path):
    text = "<!--<script><img src=x onerror=alert(1)> $data ${script} &amp;"
    closing = f"</script>{text}"
    run = MadeUpRun(tmp_path, gpus=[text], function=closing)
    run.status["script"] = text
    run.ran([text], {0: (0, 1)})
    run.attempt(text, 1, 1, 2, "failed", closing, f"{closing} \ud800")
    run.labels({0: closing, 1: closing})
    run.report(1, 1, 0, **{closing: 1, "__proto__": closing})
    run.printed(1, f"\x1b[31m{closing}\x1b]0;\u202e")
    run.lose(2, closing, [text])
    run.end(2)
    report.open()
    assert closing in report.hover(0, 0.75)
    assert text in report.text("h1") and text in report.browser.title
    assert closing in report.text("#legend") and closing in report.text("#slowest")
    assert closing in report.text("#setbacks pre") and closing in report.text("#losses")
    assert report.text("#setbacks .log") == rf"{closing}\x1b]0;\u202e"
    assert closing in report.text("#columns") and report.text("#metric") == closing
    assert report.text("#tasks tr:last-child").count(closing) == 2
    report.click("#tasks button", "1.1")
    assert f"{closing}=1, __proto__={closing}" in report.text("#details")
    assert (len(report.all("script")), report.all("img")) == (2, [])


def test_a_long_run_says_what_its_log_left_out(report, tmp_path, monkeypatch):
    monkeypatch.setattr(events, "DETAILED_TASKS", 0)
    monkeypatch.setattr(events, "MAX_BYTES", 20_000)
    run = MadeUpRun(tmp_path)
    run.ran(["a:0"], {index: (index, index + 1) for index in range(1000)})
    for index in range(1000):
        run.attempt("a:1", 1000 + index, index, index + 1, "retried")
    run.end(1000)
    report.open()
    assert "1,000 tasks were recorded in batches" in report.text("#notes")
    assert "reached its size limit" in report.text("#notes")
    assert report.hover(0, 0.5).startswith("1,000 tasks from 1.0")
    assert len(report.all("details")) == 50
    report.click("#more")
    assert len(report.all("details")) == 100


def test_failures_without_an_attempt_are_counted_in_a_note(report, tmp_path):
    run = MadeUpRun(tmp_path)
    run.attempt("a:0", 0, 0, 1, "failed")
    run.status["tasks"]["failed"] = 3
    run.end(1)
    report.open()
    assert report.text("#notes").startswith("2 tasks failed between attempts or before the first")


def test_a_run_without_tasks_has_a_report(report, tmp_path):
    MadeUpRun(tmp_path, gpus=[]).end(0)
    report.open()
    assert "Tasks done 0" in report.text("#figures")
    assert report.text("#setbacks") == "No failure or retry was recorded."
