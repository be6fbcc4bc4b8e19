"""A repeated call reuses its work, but never once anything that it was made from has changed."""

import functools
import importlib
import logging
import random
import sys
import types

import cloudpickle
import pytest

from charm_gpusched import GpuSchedError, Resources, requires
from charm_gpusched.api.calls.work import Work
from support.memory_connection import MemoryConnection

SETTINGS = """
RATE = 1
"""
TASKS = """
import math, xml
import repeated_settings as settings

SCALE = 1
CONFIG = {"layers": [1, 2], "name": "a"}
FIRST, SECOND = [1], [1]
SEED = 0

def helper():
    return SCALE

def other_helper():
    return 0

def load(name):
    return SEED

def make(offset):
    def task(item: int, step=1, *, notes=[]) -> list[int] | None:
        import repeated_late
        xml.repeated, LATER, math.pi, FIRST, SECOND
        return helper() + offset + settings.RATE + CONFIG["layers"][0] + repeated_late.VALUE

    return task

def top(item):
    return item + SCALE

task = make(1)
"""


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    """A module of the user's, under a pool whose calls carry their globals along."""
    monkeypatch.setattr(MemoryConnection, "is_in_process", False)
    monkeypatch.setattr(MemoryConnection, "runs_script", False)
    sources = {"tasks": TASKS, "settings": SETTINGS, "late": "VALUE = 1"}
    for name, source in sources.items():
        (tmp_path / f"repeated_{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("repeated_tasks")
    for name in sources:
        sys.modules.pop(f"repeated_{name}", None)


def contents(work):
    request = work.request_for(())
    return work.packed, work.packed_setup, work.setup_key, work.carried.snapshot, request


def work_after_repeats(pool, function, **options):
    *_, before, last = (pool._work(function, "apply", options) for _ in range(3))
    return last, last is before


CHANGES = [
    "tasks.SCALE = 2",
    "tasks.SCALE = True",
    "tasks.SCALE = 1.0",
    "del tasks.SCALE",
    "tasks.LATER = 1",
    "tasks.helper = tasks.other_helper",
    "tasks.helper.__code__ = (lambda: SEED).__code__",
    "tasks.settings.RATE = 2",
    "tasks.CONFIG['name'] = 'b'",
    "tasks.CONFIG['label'] = tasks.CONFIG.pop('name')",
    "tasks.CONFIG['layers'] = tasks.CONFIG.pop('layers')",
    "tasks.CONFIG['layers'][1] = 3",
    "tasks.CONFIG['layers'].append(3)",
    "tasks.FIRST.append(tasks.SECOND.pop())",
    "tasks.SECOND = tasks.FIRST",
    "tasks.SEED = 1",
    "task.__closure__[0].cell_contents = 2",
    "del task.__closure__[0].cell_contents",
    "task.__defaults__ = (2,)",
    "task.__kwdefaults__['notes'].append(1)",
    "task.__annotations__['item'] = float",
    "task.__name__ = 'renamed'",
    "task.note = 1",
    "requires(gpus=0.5)(task)",
    "initargs[0] = 'large'",
    "importlib.import_module('repeated_late')",
    "importlib.reload(tasks.settings)",
    "patch.setitem(sys.modules, 'xml.repeated', types.ModuleType('xml.repeated'))",
    "del sys.modules['repeated_tasks']",
    "patch.setenv('REPEATED', '1')",
    "patch.chdir('/')",
    "patch.syspath_prepend('/')",
    "patch.setattr(sys, 'argv', ['other'])",
    "patch.setattr(logging.root, 'level', 1)",
    "patch.setattr(logging.root.manager, '_disable', 5)",
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_calls_is_seen(tasks, pool, monkeypatch, change):
    task, initargs = tasks.task, ["small"]
    options = {"initializer": tasks.load, "initargs": initargs}
    earlier, is_reused = work_after_repeats(pool, task, **options)
    before = contents(earlier)
    assert is_reused
    modules = {each.__name__: each for each in (importlib, logging, sys, types)}
    exec(change, {**modules, **locals(), "patch": monkeypatch, "requires": requires})
    after = contents(pool._work(task, "apply", options))
    assert before != after == contents(Work.of(pool._client(), task, "apply", options))


def test_a_function_that_loses_its_name_travels_by_value(tasks, pool):
    top = tasks.top
    earlier, is_reused = work_after_repeats(pool, top)
    tasks.top = None
    assert is_reused and len(pool._work(top, "apply", {}).packed) > len(earlier.packed)


def test_other_options_are_another_call(tasks, pool):
    for seconds in range(1, 5):
        work, is_reused = work_after_repeats(pool, tasks.top, timeout=seconds / 2)
        assert is_reused and work.options.timeout == seconds / 2
        del work
        assert (
            pool._work(tasks.top, "apply", {"timeout": seconds / 4}).options.timeout < seconds / 2
        )
    work_after_repeats(pool, tasks.top, retries=1)
    with pytest.raises(ValueError, match="retries"):
        pool._work(tasks.top, "apply", {"retries": True})
    assert work_after_repeats(pool, abs, resources=Resources(gpus=0.5))[1]


@pytest.mark.parametrize(
    "value",
    [
        bytearray(1),
        {1},
        types.SimpleNamespace(),
        random.random,
        functools.partial(abs),
        functools.wraps(contents)(functools.singledispatch(abs)),
        type("Own", (), {}),
        types.ModuleType("not_imported"),
        [0] * 1000,
        bytes(100_000),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_can_change_unseen_or_is_large_is_pickled_each_time(tasks, pool, value):
    tasks.SCALE = value
    assert not work_after_repeats(pool, tasks.top)[1]


def test_a_library_that_is_told_to_travel_does_so_at_once(tasks, pool):
    earlier, is_reused = work_after_repeats(pool, importlib.invalidate_caches)
    cloudpickle.register_pickle_by_value(importlib)
    try:
        later, is_still_reused = work_after_repeats(pool, importlib.invalidate_caches)
    finally:
        cloudpickle.unregister_pickle_by_value(importlib)
    assert is_reused and not is_still_reused and later.packed != earlier.packed


def test_a_repeated_call_frees_a_large_global_that_has_gone(tasks, pool, connection):
    tasks.SCALE = bytearray(100_000)
    pool._work(tasks.top, "apply", {})
    assert work_after_repeats(pool, abs)[1] and connection.kept
    del tasks.SCALE
    pool._work(abs, "apply", {})
    assert not connection.kept


def test_a_repeated_call_is_refused_once_the_pool_has_ended(pool, connection):
    assert work_after_repeats(pool, abs)[1]
    connection.close()
    with pytest.raises(GpuSchedError, match="the test is over"):
        pool._work(abs, "apply", {})
