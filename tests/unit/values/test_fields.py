"""Which fields of an object some code reads."""

import dataclasses
import types
from argparse import Namespace
from collections import namedtuple

import pytest

from charm_gpusched.values.identity.fields import fields_of_global, fields_of_local

HELPERS = """
def first(x, y=None, *, z=None): return x.a
def second(x, y=None, *, z=None): return y.b
def third(x, y=None, *, z=None): return z.c
def onward(x): return second(0, x)
def again(x, n): return again(x, n - 1) if n else x.a
def loose(*xs, **named): return xs, named
def everything(x): return vars(x)
def by_frame(x): return locals()
lib.first = first
"""


def read_by(body, value, is_global):
    namespace = {"__name__": "__main__", "args": value, "lib": types.ModuleType("lib")}
    exec(f"{HELPERS}\ndef task(n, {'' if is_global else 'args'}):\n    {body}", namespace)
    if is_global:
        found = fields_of_global(value, "args", "__main__", [namespace["task"]])
    else:
        found = fields_of_local(value, "args", namespace["task"])
    return found and "".join(sorted(found))


@pytest.mark.parametrize("is_global", [True, False])
@pytest.mark.parametrize(
    ("body", "fields"),
    [
        ("return args.a * n + args.b", ".a.b"),
        ("return [args.a for _ in range(n)], (lambda: args.b)()", ".a.b"),
        ("return f'{args.a}', args.b.bit_length()", ".a.b"),
        ("return first(args)", ".a"),
        ("return first(args, n + 1), args.c", ".a.c"),
        ("return second(n, args)", ".b"),
        ("return second(first(n, -n) + 1, args, z=[n, n])", ".b"),
        ("return third(n, z=args, y=n)", ".c"),
        ("return third(n, y=abs(n), z=args)", ".c"),
        ("return abs(first(x=args))", ".a"),
        ("return onward(args), again(args, n)", ".a.b"),
        ("return lib.first(args)", ".a"),
        ("x = n; return second(x, args)", ".b"),
        *(
            (f"args.a; {use}", None)
            for use in (
                "return args",
                "print(args)",
                "return vars(args)",
                "return args.__dict__",
                "return getattr(args, 'b')",
                "return args.missing",
                "return args['a']",
                "n.args = args",
                "other = args; return other.b",
                "return first(other := args), other",
                "return first([args])",
                "return first(args == n)",
                "return first(n == args)",
                "return first(args if n else n)",
                "return second(n, n or args)",
                "x = (second if n else first)(args, n); return [x for _ in n] if x else n + 1",
                "return (n or first)(args)",
                "return n.first(args)",
                "return first(n)(args)",
                "return first(*n, args)",
                "return loose(args)",
                "return loose(xs=args)",
                "return everything(args)",
                "return by_frame(args)",
                "return (lambda x=args: x)()",
                "return lambda: args",
                "return eval('args.b')",
                "yield args",
            )
        ),
    ],
)
def test_uses(body, fields, is_global):
    assert read_by(body, Namespace(a=1, b=2, c=3), is_global) == fields


@dataclasses.dataclass(slots=True)
class Slotted:
    a: int = 1

    @property
    def b(self):
        return self.a

    def c(self):
        return self.a


class Computed(Namespace):
    def __getattribute__(self, name):
        return 1


@pytest.mark.parametrize(
    ("value", "body", "fields"),
    [
        ({"a": 1, "b": 2}, "return args['a']", "['a']"),
        ({"a": 1, "b": 2}, "return args['a'], args[n]", None),
        ({"a": 1, "b": 2}, "return args['a'], args.get('b')", None),
        ({"a": 1, "b": 2}, "return args['a'], n[args]", None),
        (types.SimpleNamespace(a=1, b=2), "return args.a", ".a"),
        (namedtuple("Pair", "a b")(1, 2), "return args.a", ".a"),
        (Slotted(), "return args.a", ".a"),
        (Slotted(), "return args.b", None),
        (Slotted(), "return args.c()", None),
        (Computed(a=1), "return args.a", None),
        (Namespace(a=1), "return args.a, globals()", None),
    ],
)
def test_kinds_of_objects(value, body, fields):
    assert read_by(body, value, is_global=True) == fields
