"""Runs the Charm4py programs of the tests as plain scripts, so that one case serves both forms."""

import ast
import re
import sys
import time
from types import SimpleNamespace

charm = SimpleNamespace(sleep=time.sleep, exit=sys.exit, start=lambda main: main(sys.argv))
Chare = Group = object

_NEEDS_CHARM4PY = re.compile(r"charm\.(?!sleep)|charm, |@coro|fibonacci|Group\(Counter|isolate")


def coro(function):
    return function


def as_plain(source):
    """Its `pool` is then the default `Pool()`."""
    return source.replace("from charm4py import", "from support.plain_form import")


def needs_charm4py(source, check):
    (found,) = (node for node in ast.parse(source).body if getattr(node, "name", "") == check)
    return bool(_NEEDS_CHARM4PY.search(ast.unparse(found)))
