"""A real Chromium, and the report in it, behind the `report` fixture."""

import os
import shutil

from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

from charm_gpusched.runs.records.record import stored_runs
from charm_gpusched.runs.report import page
from charm_gpusched.runs.report.timeline import Timeline

from .conditions import require

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1300,1000"""


def start_chromium(profile):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    require(chromium and driver, "needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    options.timeouts = {"pageLoad": 60_000, "script": 60_000}
    for flag in [*FLAGS.split(), f"--user-data-dir={profile}"]:
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


class Report:
    def __init__(self, browser, folder):
        self.browser, self._folder = browser, folder

    def open(self, state_dir=None, width=1300):
        """Open the report of the latest run in `state_dir`, by default the test's folder."""
        run = stored_runs(state_dir or self._folder)[-1]
        html = page.render(Timeline(run))
        path = self._folder / "report.html"
        path.write_text(html, encoding="utf-8")
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        self.browser.get(path.as_uri())

    def click(self, selector, text=None):
        """Click the first element that matches, and has that text."""
        found = next(one for one in self.all(selector) if text in (None, one.text))
        self.show(found)
        found.click()

    def show(self, element):
        self.browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)

    def search(self, words):
        self.all("#search")[0].send_keys(Keys.CONTROL, "a", Keys.NULL, words)

    def tap(self, element):
        """Touch the middle of an element with a finger."""
        box = self.browser.execute_script(
            """arguments[0].scrollIntoView({block: "center"});
            return arguments[0].getBoundingClientRect()""",
            element,
        )
        finger = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind, points in ("touchStart", [finger]), ("touchEnd", []):
            event = {"type": kind, "touchPoints": points}
            self.browser.execute_cdp_cmd("Input.dispatchTouchEvent", event)

    def press(self, *keys):
        self.actions().send_keys(*keys).perform()

    def listed(self):
        """The ids in the table of tasks."""
        return self.text("#tasks .id").split(" | ")

    def curves(self, selector=".curve"):
        """For each task, the pieces of its line as lists of points. Up is a smaller number."""
        lines = self.browser.execute_script(
            """return [...document.querySelectorAll(arguments[0])].map(
                (curve) => [curve.dataset.task, curve.firstChild.getAttribute("d")])""",
            selector,
        )
        return {
            task: [
                [tuple(map(float, point.split())) for point in piece.split("L")]
                for piece in path.split("M")[1:]
            ]
            for task, path in lines
        }

    def ticks_outside_the_chart(self):
        return self.browser.execute_script(
            """const { clientWidth } = document.querySelector("#chart");
            return [...document.querySelectorAll("#axes text")]
                .map((one) => one.getBBox())
                .filter(({ x, width }) => x < 0 || x + width > clientWidth)"""
        )

    def too_wide(self):
        """The ids, classes or tags of the elements whose content is wider than they are."""
        return self.browser.execute_script(
            """return [...document.querySelectorAll("html, body *:not(svg, svg *)")]
                .filter((one) => one.clientWidth && one.scrollWidth > one.clientWidth + 1)
                .map((one) => one.id || one.className || one.tagName)"""
        )

    def all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def text(self, selector):
        """Of the elements that are shown."""
        texts = self.browser.execute_script(
            """return [...document.querySelectorAll(arguments[0])]
                .filter((one) => one.checkVisibility())
                .map((one) => (one.innerText ?? one.textContent).toWellFormed())""",
            selector,
        )
        return " | ".join(" ".join(text.split()) for text in texts)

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
