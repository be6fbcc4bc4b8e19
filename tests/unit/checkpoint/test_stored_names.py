"""What a checkpoint stores of our own code does not depend on where that code lives."""

import functools
import importlib.machinery
import pickle
import sys
from types import ModuleType

import pytest

import charm_gpusched
from charm_gpusched import PlacementGroup, Resources, TaskCrashedError, context, requires
from charm_gpusched.checkpoint import stored_names
from charm_gpusched.checkpoint.stored_names import unpack_saved
from charm_gpusched.values import reducers
from charm_gpusched.values.identity.fingerprint import code_digests, digest
from charm_gpusched.values.serialize import pack

OWN = [Resources(gpus=1), PlacementGroup([Resources()]), TaskCrashedError("lost"), Resources]


def move(monkeypatch, definitions):
    """Put the definitions into another module of the package, until the test undoes it."""
    home = ModuleType("charm_gpusched.elsewhere")
    home.__file__ = charm_gpusched.__file__
    monkeypatch.setitem(sys.modules, home.__name__, home)
    for definition in definitions:
        setattr(home, definition.__name__, definition)
        monkeypatch.setattr(definition, "__module__", home.__name__)


def test_an_array_that_release_0_1_0_saved_stays_readable():
    stored = bytes.fromhex(
        "4202000000000000008300000000000000060000000000000000000000000000000000000000000000000000"
        "000000000000000000000000000000000000000080059578000000000000008c1e636861726d5f6770757363"
        "6865642e72756e6e65722e7265647563657273948c0d72656275696c645f617272617994939428978c056e75"
        "6d7079948c0564747970659493948c02693294898887945294284b038c013e944e4e4e4affffffff4affffff"
        "ff4b007494624b0385948c014394749452942e00000000000000000000000000000000000000000000000000"
        "000000000000000000000000000000000000000000000000000000000000000000000000000100020003"
    )
    array = unpack_saved(stored)
    assert array.dtype == ">i2" and array.tolist() == [1, 2, 3]


def test_a_result_loads_after_our_code_has_moved(monkeypatch):
    marker = object()
    with monkeypatch.context() as before:
        move(before, [Resources, context, reducers.rebuild_marker])
        saved = pack([Resources(gpus=1), context, marker])
    assert b"charm_gpusched.elsewhere" in saved
    assert unpack_saved(saved) == [Resources(gpus=1), context, marker]


REBUILDERS = """
    Origin module_at rebuild_array rebuild_as_is rebuild_cached_function rebuild_callers_class
    rebuild_class_state rebuild_exception rebuild_function rebuild_function_state rebuild_marker
    rebuild_registry rebuild_storage rebuild_subclass rebuild_tensor rebuild_tensor_state
    rebuild_typed_storage
"""


@pytest.mark.parametrize("name", REBUILDERS.split())
def test_each_name_that_our_pickler_has_put_into_results_is_found(name):
    assert unpack_saved(f"ccharm_gpusched.anywhere\n{name}\n.".encode()).__name__ == name


def test_no_former_module_hides_a_present_one():
    for module in stored_names._FORMER_MODULES:
        folder = module.partition(".")[0]
        assert not importlib.machinery.PathFinder.find_spec(folder, charm_gpusched.__path__)


def test_a_digest_stays_when_our_code_moves_or_changes(monkeypatch):
    value = functools.partial(print, OWN, context, requires)
    before = digest(value), code_digests(value)
    move(monkeypatch, [Resources, PlacementGroup, TaskCrashedError, context, requires])
    monkeypatch.setattr(context, "__code__", (lambda: "rewritten").__code__)
    monkeypatch.setattr(Resources, "added", lambda self: None, raising=False)
    assert (digest(value), code_digests(value)) == before


def test_what_our_objects_hold_still_counts():
    values = [Resources(gpus=1), Resources(gpus=2), context, requires]
    values += [requires(gpus=1), requires(gpus=2)]
    found = [set(code_digests(value)) for value in values]
    assert len(set().union(*found)) == sum(map(len, found))


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("GpuSchedError", "base.errors"),
        ("Resources", "scheduler.resources"),
        ("PlacementGroup", "scheduler.resources"),
        ("Context", "runs.trials.context"),
        ("Report", "runs.trials.reports"),
    ],
)
def test_a_pickle_inside_a_result_finds_our_classes(name, module):
    """If a class moves, add the module that it has left to `_FORMER_MODULES`."""
    unpack_saved(pack(None))
    inner = f"ccharm_gpusched.{module}\n{name}\n.".encode()
    assert pickle.loads(inner) is getattr(charm_gpusched, name)
