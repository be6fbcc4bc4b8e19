"""Many checks in one program, each reported as a test of its own. See also forms.py."""

import ast
import contextlib
import json
import time
from pathlib import Path

PROGRAMS = Path(__file__).parents[1] / "e2e" / "programs"

FORMS = "Charm4py", "plain"

# The variable that tells such a program to run in the plain form.
FORM = "GPUSCHED_TEST_FORM"


class Caught:
    error = None


@contextlib.contextmanager
def raises(kind, *words):
    """Expect an exception with these words in its text or its cause's.

    Programs use this in place of `pytest.raises`, as pytest is slow to import.
    """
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
    """Wait for a condition inside a program. In a Charm4py main(), pass `charm.sleep`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        sleep(0.01)
    return value


def meet(place, name, count):
    """Return only when `count` tasks are here at the same time."""
    Path(place).mkdir(exist_ok=True)
    Path(place, str(name)).touch()
    until(lambda: len(list(Path(place).iterdir())) >= count)


def names(program, form="Charm4py"):
    """The checks that a program runs in a form."""
    return [
        node.name
        for node in ast.parse((PROGRAMS / program).read_text()).body
        if getattr(node, "name", "").startswith("check_")
        and not (form == "plain" and "charm4py_only" in map(ast.unparse, node.decorator_list))
    ]


def in_both_forms(program):
    """Each form with each of its checks, to parametrize a test with."""
    return [(form, name) for form in FORMS for name in names(program, form)]


class InEachForm(dict):
    """The `Checks` of a program by form. `run(form)` is called when they are first asked for."""

    def __init__(self, run):
        self._run, self._tried = run, set()

    def __missing__(self, form):
        assert form not in self._tried, "The program has failed to run for an earlier test."
        self._tried.add(form)
        self[form] = self._run(form)
        return self[form]


class Checks:
    """Runs a program once, with a worker for each GPU, and keeps what it reported."""

    def __init__(self, machines, program, form, args=()):
        source = (PROGRAMS / program).read_text()
        if form == "plain":
            # `run` goes by a program's imports, and these have Charm4py's for the other form.
            started = machines.start_plain(source, {FORM: form}, args, ["--form=plain"])
        else:
            pes = sum(len(machines.driver.gpus(host)) + 1 for host in machines.hosts)
            started = machines.start(source, pes, args=args)
        finished = started.wait(180)
        self.output, self.returncode = finished.output, finished.returncode
        verdicts = machines.directory / "verdicts"
        lines = verdicts.read_text().splitlines() if verdicts.exists() else []
        self._verdicts = dict(map(json.loads, lines))

    def verify(self, name):
        __tracebackhide__ = True
        verdict = self._verdicts.get(name, f"It did not run:\n{self.output[-4000:]}")
        if verdict != "passed":
            raise AssertionError(verdict)
