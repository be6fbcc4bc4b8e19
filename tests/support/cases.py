"""Many checks in one Charm4py program, each reported as a test of its own.

A program in e2e/programs defines `check_*` functions and hands `main` to `charm.start`. They run in
order in one pool, and after each the pool must still work.
"""

import ast
import contextlib
import importlib
import json
import os
import sys
import time
import traceback
from pathlib import Path

PROGRAMS = Path(__file__).parents[1] / "e2e" / "programs"


def main(args):
    from charm_gpusched import pool

    program = vars(sys.modules["__main__"])
    for name, check in list(program.items()):
        if name.startswith("check_") and name not in os.environ.get("SKIPPED_CHECKS", "").split():
            try:
                check()
                assert pool.map(abs, [-1, -2]) == [1, 2]
                verdict = "passed"
            except Exception:
                verdict = traceback.format_exc()
            with open("verdicts", "a") as file:
                print(json.dumps([name, verdict]), file=file)
    program["charm"].exit()


class Caught:
    error = None


@contextlib.contextmanager
def raises(kind, *words):
    """The words may stand in the exception or in its cause. (pytest is slow to import.)"""
    caught = Caught()
    try:
        yield caught
    except kind as error:
        caught.error = error
        text = f"{error}\n{error.__cause__}"
        assert all(word in text for word in words), text
    else:
        raise AssertionError(f"{kind} was not raised")


def until(condition, sleep=time.sleep, timeout=60):
    """In main(), pass `charm.sleep`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        sleep(0.01)
    return value


def meet(place, name, count):
    """Returns only when `count` tasks are here at the same time."""
    Path(place).mkdir(exist_ok=True)
    Path(place, str(name)).touch()
    until(lambda: len(list(Path(place).iterdir())) >= count)


def names(program):
    tree = ast.parse((PROGRAMS / program).read_text())
    return [node.name for node in tree.body if getattr(node, "name", "").startswith("check_")]


class Checks:
    """Runs a program once, and keeps what it reported."""

    def __init__(self, machines, program, pes, **options):
        """With `pes=None` it runs in the plain form."""
        source = (PROGRAMS / program).read_text()
        if pes is None:
            # By name: `run` reads what a program imports, and that file mentions `isolate`.
            source = importlib.import_module("support.plain_form").as_plain(source)
            finished = machines.start_plain(source, **options).wait(180)
        else:
            finished = machines.run(source, pes, check=False, timeout=180, **options)
        self.output, self.returncode = finished.output, finished.returncode
        verdicts = machines.directory / "verdicts"
        lines = verdicts.read_text().splitlines() if verdicts.exists() else []
        self._verdicts = dict(map(json.loads, lines))

    def verify(self, name):
        __tracebackhide__ = True
        verdict = self._verdicts.get(name, f"It did not run:\n{self.output[-4000:]}")
        if verdict != "passed":
            raise AssertionError(verdict)
