"""What lets one program in e2e/programs run both as a Charm4py program and as a plain script.

A program defines `check_*` functions and ends with `run_checks()`. They run in order in one pool,
and after each the pool must still work. `support.cases.Checks` starts it and reads the verdicts.
"""

import json
import os
import sys
import time
import traceback

from charm_gpusched import pool

from .cases import FORM

IS_PLAIN = os.environ.get(FORM) == "plain"

if not IS_PLAIN:
    from charm4py import charm


def charm4py_only(check):
    """Mark a check that the plain form leaves out."""
    check.needs_charm4py = True
    return check


def sleep(seconds):
    """Wait in the way that suits the form: in a Charm4py program, its messages go on meanwhile."""
    (time.sleep if IS_PLAIN else charm.sleep)(seconds)


def run_checks():
    if IS_PLAIN:
        _run_each()
    else:
        charm.start(lambda args: (_run_each(), charm.exit()))


def _run_each():
    for name, check in list(vars(sys.modules["__main__"]).items()):
        if name.startswith("check_") and not (IS_PLAIN and hasattr(check, "needs_charm4py")):
            try:
                check()
                assert pool.map(abs, [-1, -2]) == [1, 2]
                verdict = "passed"
            except Exception:
                verdict = traceback.format_exc()
            with open("verdicts", "a") as file:
                print(json.dumps([name, verdict]), file=file)
