"""Waiting for something to become true, and skipping when something is missing."""

import os
import time
from collections.abc import Callable

import pytest


def wait_until(condition: Callable, timeout: float = 30, explain: Callable[[], object] = str):
    """Return the first true value of `condition()`, or fail with the text of `explain()`."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"Still waiting after {timeout} s.\n{explain()}")
        time.sleep(0.05)
    return value


def require(condition: object, reason: str) -> None:
    """Skip a test that this machine cannot run. In CI that is a failure."""
    if not condition:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
