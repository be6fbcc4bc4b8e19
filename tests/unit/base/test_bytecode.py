"""Which modules a piece of code imports by a call."""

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
