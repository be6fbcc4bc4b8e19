"""State that a task uses without naming it as a global, on one host with two GPUs."""

import math
import os
import sys
from unittest import mock

import library

from charm_gpusched import pool
from support.forms import run_checks

LIMIT = 0


def agrees(task):
    """Change the module's state, which no earlier call has sent, and compare with a plain call."""
    library.RATE += 1
    assert pool.map(lambda _: task(), range(4)) == [task()] * 4


class Tree(library.Model):
    def score(self):
        return -library.RATE


def check_subclasses_come_in_the_callers_order():
    def scores():
        return [(cls.__name__, cls().score()) for cls in library.Model.__subclasses__()]

    def with_score(name):
        return type(name, (library.Model,), {"score": lambda _: name, "__module__": __name__})

    agrees(scores)
    first, second = with_score("First"), with_score("Second")
    assert pool.map(lambda cls: cls.__name__, [second, first] * 2) == ["Second", "First"] * 2
    agrees(scores)


def check_a_type_that_is_registered_after_the_import():
    library.describe.register(int, lambda _: library.RATE)
    agrees(lambda: (library.describe(1), library.describe("text")))


def check_a_librarys_function_as_a_class_attribute():
    for library.Block.activation in staticmethod(math.ceil), staticmethod(math.floor):
        agrees(lambda: library.Block().activation(0.5))


def check_a_global_with_two_leading_underscores():
    library.__private = 2
    agrees(library.private)


def check_code_inside_a_native_object():
    agrees(lambda: library.scaled(2))


def check_globals_that_are_reached_by_reflection():
    for task in library.by_frame, library.by_function, library.by_module:
        agrees(task)


def check_a_helper_that_reads_the_globals_of_its_callers_frame():
    def peek(name):
        return sys._getframe(1).f_globals[name]

    agrees(lambda: library.by_helper(peek))


def check_a_modules_getattr():
    agrees(lambda: library.FORMER_RATE)


def check_a_global_in_a_query():
    global LIMIT

    def rows():
        import pandas

        return len(pandas.DataFrame({"x": range(99)}).query("@LIMIT < x < @library.RATE"))

    for LIMIT in (1, 2):  # noqa: B007
        library.RATE += 3
        agrees(rows)


def check_a_mock_in_a_library():
    with mock.patch("os.cpu_count", return_value=-7):
        assert pool.apply(lambda: os.cpu_count()) == -7
    assert pool.map(lambda _: os.cpu_count(), range(4)) == [os.cpu_count()] * 4


run_checks()
