"""The report, in a real browser."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin
from selenium.webdriver.common.by import By

from charm_gpusched.cli.report import page
from charm_gpusched.cli.report.timeline import Timeline
from charm_gpusched.store import events
from charm_gpusched.store.runs import stored_runs
from support.conditions import require, wait_until
from support.records import MadeUpRun

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1300,1000"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    require(chromium and driver, "needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    options.timeouts = {"pageLoad": 60_000, "script": 60_000}
    for flag in [*FLAGS.split(), f"--user-data-dir={tmp_path_factory.mktemp('profile')}"]:
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


class Report:
    def __init__(self, browser, state_dir):
        self.browser, self._state_dir = browser, state_dir

    def open(self):
        (run,) = stored_runs(self._state_dir)
        path = self._state_dir / "report.html"
        path.write_text(page.render(Timeline(run.status(), run.events())), encoding="utf-8")
        self.browser.get(path.as_uri())

    def all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def text(self, selector):
        return " | ".join(" ".join(found.text.split()) for found in self.all(selector))

    def hover(self, lane, share):
        """The tooltip at a share of a lane's width."""
        canvas = self.all("canvas")[lane]
        offset = round((share - 0.5) * canvas.size["width"])
        self.actions().move_to_element_with_offset(canvas, offset, 0).perform()
        return self.text("#tooltip")

    def colour(self, lane, share):
        return self.browser.execute_script(
            """const [canvas, share] = arguments;
            return [...canvas.getContext("2d").getImageData(share * canvas.width, 2, 1, 1).data]""",
            self.all("canvas")[lane],
            share,
        )

    def actions(self):
        return ActionChains(self.browser, duration=0)


@pytest.fixture
def report(browser, tmp_path):
    yield Report(browser, tmp_path)
    assert browser.get_log("browser") == []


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

    assert report.text("h1") == "app.py dead"
    assert report.text(".lane:not(.axis)") == "a:0 Fake H100 60% | a:1 Fake H100 50%"
    assert report.hover(0, 0.2).startswith("Task 1.0 · train done after 40.0 s on a:0")
    assert report.hover(0, 0.5) == "a:0 idle for 20.0 s"
    assert report.hover(1, 0.05).endswith("CUDA out of memory")
    assert report.hover(1, 0.5) == "a:1 drained for 50.0 s by request"
    assert "1.3 · train unfinished" in report.hover(1, 0.9)
    assert is_red(report.colour(1, 0.2)) and not is_red(report.colour(0, 0.2))
    assert (report.colour(0, 0.2)[3], report.colour(0, 0.5)[3]) == (255, 0)
    assert report.text("#slowest tr") == "1.0 train a:0 40.0 s | 1.1 train a:0 20.0 s"
    assert report.text("summary .badge") == "failed | retried"
    assert 'loss is NaN File "app.py", line 7' in report.text("details[open] pre")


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

    report.all("summary button")[0].click()
    assert [report.hover(0, share)[:12] for share in (0.2, 0.8)] == ["Task 1.49999", "Task 1.50001"]
    canvas = report.all("canvas")[0]
    report.hover(0, 0.5)
    third = canvas.size["width"] // 3
    report.actions().click_and_hold().move_by_offset(-third, 0).release().perform()
    assert report.hover(0, 0.5).startswith("Task 1.50001")

    report.all("#zoom-reset")[0].click()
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
    run.end(2)
    report.open()
    assert closing in report.hover(0, 0.75)
    assert text in report.text("h1") and text in report.browser.title
    assert closing in report.text("#legend") and closing in report.text("#slowest")
    assert report.browser.execute_script(
        "return document.querySelector('pre').textContent.includes(arguments[0])", closing
    )
    assert (len(report.all("script")), report.all("img")) == (2, [])


def test_a_long_run_says_what_its_log_left_out(report, tmp_path, monkeypatch):
    monkeypatch.setattr(events, "DETAILED_TASKS", 0)
    monkeypatch.setattr(events, "MAX_BYTES", 20_000)
    run = MadeUpRun(tmp_path)
    run.ran(["a:0"], {index: (index, index + 1) for index in range(1000)})
    for index in range(1000):
        run.attempt("a:1", index, index, index + 1, "retried")
    run.end(1000)
    report.open()
    assert "1,000 tasks were recorded in batches" in report.text("#notes")
    assert "reached its size limit" in report.text("#notes")
    assert report.hover(0, 0.5).startswith("1,000 tasks from 1.0")
    assert len(report.all("details")) == 50
    report.all("#more")[0].click()
    assert len(report.all("details")) == 100


def test_a_run_without_tasks_has_a_report(report, tmp_path):
    MadeUpRun(tmp_path, gpus=[]).end(0)
    report.open()
    assert "Tasks done 0" in report.text("#figures")
    assert report.text("#setbacks") == "No failure or retry was recorded."
