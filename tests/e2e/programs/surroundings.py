"""What a task gets of its caller apart from globals: its settings, and the text of its code."""

import contextlib
import csv
import decimal
import importlib
import importlib.util
import inspect
import logging
import os
import shutil
import sys
import time
import warnings
from pathlib import Path

import edited
import numpy as np

from charm_gpusched import Resources, pool
from support.cases import raises
from support.forms import IS_PLAIN, charm4py_only, run_checks

shutil.rmtree("out", ignore_errors=True)
with contextlib.suppress(OSError):  # The PEs do this all at once.
    os.mkdir("out")
logging.basicConfig(filename="log", filemode="w", format="%(message)s")

FRESH = {"maxtasksperchild": 1}
ONE_RUNNER = {"resources": Resources(device=0)}
EVERYWHERE = [{}] if IS_PLAIN else [{}, {"isolate": False}]


class Odd(UserWarning):
    pass


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    importlib.invalidate_caches()


def settings(_=None):
    return str(decimal.Decimal(1) / 3), np.geterr(), str(np.ones(1) / 3), sys.getrecursionlimit()


def change_settings(_=None):
    decimal.getcontext().prec = 3
    np.seterr(divide="raise")
    np.set_printoptions(precision=2)
    sys.setrecursionlimit(4321)


def check_a_tasks_settings_are_undone_and_the_callers_are_followed():
    usual = settings()
    for options in EVERYWHERE:
        assert (
            pool.map(lambda n: settings() if n % 2 else change_settings(), range(8), **options)[
                1::2
            ]
            == [usual] * 4
        )
    with decimal.localcontext(), np.errstate(), np.printoptions():
        change_settings()
        for options in EVERYWHERE:
            assert pool.map(settings, range(4), **options) == [settings()] * 4 != [usual] * 4
    sys.setrecursionlimit(usual[-1])
    for options in EVERYWHERE:
        assert pool.map(settings, range(4), **options) == [usual] * 4


def check_the_time_zone_and_the_size_of_csv_fields():
    os.environ["TZ"] = "EAST-9"
    time.tzset()
    csv.field_size_limit(10**7)
    assert pool.apply(lambda: (time.localtime(0).tm_hour, csv.field_size_limit())) == (9, 10**7)


def check_a_tasks_file_is_as_private_as_the_callers():
    def create():
        (path := Path(f"file-{time.time_ns()}")).touch()
        return path.stat().st_mode & 0o777

    usual = os.umask(0)
    for options in EVERYWHERE:
        for umask in 0o077, 0o002, usual:
            os.umask(umask)
            assert pool.apply(create, **options) == create()


def check_the_initializers_settings_outlast_the_callers():
    options = {"initializer": lambda: np.seterr(over="raise"), **ONE_RUNNER}
    for mode in "ignore", "print":
        with np.errstate(all=mode):
            errors = pool.apply(np.geterr, **options)
        assert (errors["over"], errors["divide"]) == ("raise", mode)


def check_warning_filters():
    def warn(category):
        import warns_at_import  # noqa: F401

        warnings.warn("careful", category, stacklevel=1)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", category=Odd)
        assert pool.map(warn, [Odd], **FRESH) == [None]
        with raises(RuntimeWarning, "careful"):
            pool.map(warn, [RuntimeWarning])
    assert pool.map(warn, [RuntimeWarning]) == [None]


def check_a_module_that_a_runner_imports_does_not_undo_the_callers_settings():
    write("sets.py", "import numpy, os\nnumpy.seterr(under='raise')\nos.environ['SET'] = 'early'")
    with np.errstate():
        importlib.import_module("sets")
        np.seterr(under="warn")
        os.environ["SET"] = "late"

        def read(name):
            importlib.import_module(name)
            return np.geterr()["under"], os.environ["SET"]

        assert pool.map(read, ["sets"] * 3) == [("warn", "late")] * 3


def versions(number):
    import only_in_tasks

    found = edited.version(), only_in_tasks.VERSION
    plugin = importlib.import_module(f"plugins.number{number % 2}")
    if number == 1:
        Path("edited.py").write_text("def version(): retur")
        Path("only_in_tasks.py").write_text("VERSION = 2")
        shutil.rmtree("plugins")
    return *found, plugin.VERSION


def check_edits_in_mid_run_change_nothing():
    for _ in range(2):
        os.makedirs("plugins", exist_ok=True)
        assert pool.map(versions, range(4), **FRESH, **ONE_RUNNER) == [(1, 1, 1)] * 4
    os.remove("only_in_tasks.py")
    for options in EVERYWHERE:
        assert pool.map(versions, [0], **options) == [(1, 1, 1)]
    assert "return 1" in pool.apply(inspect.getsource, [edited.version], **FRESH)
    with raises(ZeroDivisionError, "return 1 / 0  # As it was."):
        pool.apply(edited.fail, **FRESH)


def check_another_branch_with_another_layout_changes_nothing():
    def read():
        import layers
        import losses

        return layers.VERSION, losses.VERSION

    write("layers/__init__.py", "from .dense import VERSION")
    write("layers/dense.py", "VERSION = 1")
    write("losses.py", "VERSION = 1")
    write("before.py", "")
    importlib.import_module("before")
    assert pool.apply(read, **FRESH) == (1, 1)
    shutil.rmtree("layers")
    os.remove("losses.py")
    for name in "layers.py", "losses/__init__.py", "after.py":
        write(name, "VERSION = 2")
    importlib.import_module("after")  # With that, the pool looks for modules again.
    assert pool.apply(read, **FRESH) == (1, 1)


def check_a_result_whose_class_only_tasks_have_imported():
    def make():
        from results import Result

        Path("results.py").write_text("class Resu")
        return Result()

    assert pool.apply(make).version == 1


def check_a_reload_takes_the_new_text():
    for number in 20, 300:
        write("edited.py", f"def version(): return {number}")
        importlib.reload(edited)
        write("edited.py", "def version(): retur")
        for options in EVERYWHERE:
            assert pool.map(lambda _: edited.version(), range(4), **options) == [number] * 4


def check_a_module_that_was_loaded_by_its_path_is_found_by_its_name():
    write("hidden/file.py", "VALUE = 7")
    spec = importlib.util.spec_from_file_location("by_path", "hidden/file.py")
    sys.modules["by_path"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["by_path"])
    shutil.rmtree("hidden")
    assert pool.map(lambda name: __import__(name).VALUE, ["by_path"]) == [7]


def check_a_module_that_a_task_generates_is_its_own():
    def generate(number):
        write(f"generated{number}.py", f"VALUE = {number}")
        return importlib.import_module(f"generated{number}").VALUE

    write("generated1.py", "VALUE = 'from the last run'")
    assert pool.map(generate, range(3)) == [0, 1, 2]


def check_the_script_in_a_traceback_is_the_one_that_runs():
    text = Path(__file__).read_text()
    Path(__file__).write_text("\n" * 1000)
    try:
        with raises(KeyError, "lambda key: {}[key]"):
            pool.map(lambda key: {}[key], [0], **FRESH)
    finally:
        Path(__file__).write_text(text)


def check_new_runners_leave_what_tasks_have_written():
    import tidy

    os.makedirs("out", exist_ok=True)
    pool.map(
        lambda number: Path("out", str(number)).touch() or tidy.fill(number), range(4), **FRESH
    )
    assert len(os.listdir("out")) == 4 and np.fromfile("table", "u1").tolist() == [1, 2, 3, 4]


@charm4py_only
def check_a_log_that_the_top_level_opens_keeps_every_line():
    logging.warning("start")
    pool.map(lambda number: logging.warning(number), range(4), **FRESH)
    logging.warning("end")
    assert sorted(Path("log").read_text().split()) == ["0", "1", "2", "3", "end", "start"]


run_checks()
