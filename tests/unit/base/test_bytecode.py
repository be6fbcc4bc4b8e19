"""Which modules a piece of code imports by a call, and whether it reaches their globals."""

import pytest

from charm_gpusched.base.program.bytecode import names_in


def names_of(body):
    return names_in(compile(f"def task(name):\n    {body}", "<test>", "exec"))


@pytest.mark.parametrize(
    ("body", "is_bare"),
    [
        ("__import__('a.b').b.RATE", False),
        ("importlib.import_module('a.b').train()", False),
        ("from importlib import import_module; import_module('a.b').RATE", False),
        ("getattr(import_module('a.b'), name)", True),
        ("return __import__('a.b')", True),
    ],
)
def test_a_constant_name_is_an_import(body, is_bare):
    names = names_of(body)
    assert ("a.b", 0) in names.imports and not names.imports_any
    assert ({"a", "b"} <= names.bare) == is_bare


@pytest.mark.parametrize(
    "body",
    [
        "__import__(name)",
        "__import__('a'), __import__('a' + name)",
        "import_module('a' if name else 'b')",
        "import_module('.a', name)",
        "call(import_module, 'a')",
        "from importlib import import_module as load; load(name)",
        "return importlib.import_module",
    ],
)
def test_any_other_use_may_import_any_module(body):
    assert names_of(body).imports_any


@pytest.mark.parametrize(
    ("body", "reaches_globals"),
    [
        ("return sys._getframe(1).f_globals['__name__']", False),
        ("return name.__globals__.get('__file__', '?')", False),
        ("return inspect.getmodule(inspect.stack()[1][0]).__name__", False),
        ("found = getmodule(name)\n    return found.__name__ if found else ''", False),
        ("found = name.f_globals\n    return '' if found is None else found['__name__']", False),
        ("return sys._getframe(1).f_globals[name]", True),
        ("return name.f_globals.get('RATE')", True),
        ("return inspect.getmodule(type(name).__name__).RATE", True),
        ("return inspect.getmodule(name).__dict__", True),
        ("found = inspect.getmodule(name)\n    return found.__name__, found.RATE", True),
        ("found = name.f_globals\n    return found['__name__'], lambda: found['RATE']", True),
        ("found = name.f_globals\n    return found or {}", True),
        ("return [each.__globals__ for each in name]", True),
        ("return map(inspect.getmodule, name)", True),
    ],
)
def test_asking_only_for_a_modules_name_reaches_no_globals(body, reaches_globals):
    assert bool(names_of(body).reflection) is reaches_globals
