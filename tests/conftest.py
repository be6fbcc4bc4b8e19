"""The marks that `make quick` selects by, and the fixtures of support/machines.py."""

import contextlib
import os
import shutil
import signal

import pytest

from support.cases import Checks, InEachForm
from support.conditions import require
from support.driver import build_libraries
from support.machines import Machines, TwoHosts
from support.network import FIVE_HOSTS, Network

# The fixtures by which a test shows that it needs root, or a browser.
NEEDS = {"root": {"as_root", "network", "two_hosts", "five_hosts"}, "browser": {"browser"}}

# A test that starts programs of its own takes seconds, so it is slow unless its file is here.
# Checks that share one program (`local_checks`) are quick in any file.
QUICK_FILES = {
    "test_debug.py",
    "test_endings.py",
    "test_fence.py",
    "test_harness.py",
    "test_manual.py",
    "test_released_interface.py",
    "test_startup.py",
}


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and the tests' programs would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by the marks.
def pytest_collection_modifyitems(items):
    for item in items:
        # A parameter may name the fixture, which the test then asks for as it runs.
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        used = {*item.fixturenames, *(value for value in parameters if isinstance(value, str))}
        for mark, fixtures in NEEDS.items():
            if used & fixtures:
                item.add_marker(mark)
        if "local" in used and item.path.name not in QUICK_FILES:
            item.add_marker("slow")


@pytest.fixture(scope="session")
def driver_libraries(tmp_path_factory):
    require(shutil.which("cc"), "the fake GPU driver needs a C compiler")
    directory = tmp_path_factory.mktemp("driver-libraries")
    build_libraries(directory)
    return directory


@pytest.fixture(scope="session")
def as_root():
    require(os.geteuid() == 0, "this test needs root")


@pytest.fixture
def local(tmp_path, driver_libraries):
    with contextlib.closing(Machines(tmp_path, driver_libraries)) as machines:
        yield machines


@pytest.fixture(scope="session")
def local_checks(tmp_path_factory, driver_libraries):
    """A function that gives the checks of a program in e2e/programs, run here on two GPUs."""

    def checks_of(program, files=None, args=()):
        def run(form):
            root = tmp_path_factory.mktemp(form)
            with contextlib.closing(Machines(root, driver_libraries)) as machines:
                machines.driver.set(2)
                for name, text in (files or {}).items():
                    machines.write(name, text)
                return Checks(machines, program, form, args)

        return InEachForm(run)

    return checks_of


@pytest.fixture
def network(tmp_path):
    """Fresh for each test. A module that keeps daemons running overrides this fixture."""
    with Network(tmp_path) as hosts:
        yield hosts


@pytest.fixture
def two_hosts(tmp_path, driver_libraries, network):
    with contextlib.closing(TwoHosts(tmp_path, driver_libraries, network)) as machines:
        yield machines


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    from support.browser import start_chromium

    with start_chromium(tmp_path_factory.mktemp("profile")) as chromium:
        yield chromium


@pytest.fixture
def report(browser, tmp_path):
    from support.browser import Report

    yield Report(browser, tmp_path)
    assert browser.get_log("browser") == []


@pytest.fixture
def five_hosts(tmp_path, driver_libraries):
    with (
        Network(tmp_path, FIVE_HOSTS) as network,
        contextlib.closing(TwoHosts(tmp_path, driver_libraries, network)) as machines,
    ):
        yield machines
