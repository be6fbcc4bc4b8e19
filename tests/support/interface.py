"""The public interface as plain data. Run under a release, it prints that release's JSON.

python tests/support/interface.py > tests/data/interface-VERSION.json
"""

import argparse
import atexit
import dataclasses
import inspect
import json
import os
from unittest import mock

import charm_gpusched
from charm_gpusched.api.calls.options import Keywords, Options
from charm_gpusched.base.settings.fields import Settings
from charm_gpusched.cli.main import main
from charm_gpusched.runs.records import control

# Users are handed objects of these classes, and never construct them.
HANDED_OUT = ("Future", "TaskFuture", "pool", "connect()")
SPECIAL_METHODS = ("__iter__", "__next__", "__len__")


def describe():
    objects = {name: getattr(charm_gpusched, name) for name in dir(charm_gpusched)}
    objects["pool"] = type(objects["pool"])
    objects["connect()"] = inspect.signature(control.connect).return_annotation
    settings = _defaults(Settings)
    return {
        "names": {name: _describe(name, value) for name, value in objects.items()},
        "keywords": sorted(Keywords.__annotations__),
        "options": {name: settings.get(name, own) for name, own in _defaults(Options).items()},
        "settings": settings,
        "commands": _commands(),
    }


def _describe(name, value):
    if not isinstance(value, type):
        return {"call": _parameters(value)}
    bases = filter(_is_public, value.__mro__[1:])
    described = {"bases": sorted(base.__name__ for base in bases), "members": {}}
    if issubclass(value, Exception) or "Chare" in described["bases"]:
        return described
    for member, found in inspect.getmembers(value):
        if not member.startswith("_") or member in SPECIAL_METHODS:
            is_method = inspect.isfunction(found)
            described["members"][member] = {"call": _parameters(found)} if is_method else {}
    if name not in HANDED_OUT:
        described["call"] = _parameters(value)
    return described


def _is_public(base):
    """Tell whether users can name a base class, as in `except` or `isinstance`."""
    if base.__module__.startswith("charm_gpusched"):
        return base.__name__ in dir(charm_gpusched)
    return not base.__module__.startswith("typing")


def _parameters(function):
    """List each parameter as its name, its kind and its default, which is None if it has none."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
        if not p.name.startswith("_")
    ]


def _defaults(cls):
    return {field.name: repr(field.default) for field in dataclasses.fields(cls)}


def _commands():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.return_value.handler.return_value = 0
        main([])
    (subparsers,) = parse.call_args.args[0]._subparsers._group_actions
    return {
        command: {
            flag: {"takes_value": action.nargs != 0, "choices": sorted(action.choices or ())}
            for action in parser._actions
            for flag in action.option_strings or [action.dest]
        }
        for command, parser in subparsers.choices.items()
    }


if __name__ == "__main__":
    described = describe()
    atexit._clear()  # Charm4py complains when it is imported and never started.
    os.write(1, json.dumps(described, sort_keys=True).encode() + b"\n")
