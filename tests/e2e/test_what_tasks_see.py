"""A task sees what its caller saw, in both forms."""

import sys
from importlib.util import find_spec

import pytest

from support.apps import app, shown, start_in
from support.cases import in_both_forms
from support.conditions import require

OWN_MODULE = """
    import contextvars, functools, multiprocessing, sqlite3, threading
    MODE = contextvars.ContextVar("mode", default="fast")
    LINES = open(__file__)
    SCORES = sqlite3.connect(":memory:", isolation_level=None)
    SCORES.execute("CREATE TABLE scores (score)")
    RATE = 1
    TOTAL = multiprocessing.RawValue("i")
    class Store:
        def __init__(self): self.lock, self.count = threading.Lock(), 0
    STORE = Store()
    class Box:
        @functools.cached_property
        def rate(self): return RATE
    def rate(): return RATE
    @functools.cache
    def cached_rate(): return rate()
    def double(x): return 2 * x
"""


def python(machines, *words):
    return machines.spawn(sys.executable, *words).wait(180, check=True)


@pytest.fixture(scope="module")
def checks(local_checks):
    late = "import own_module\ndef rate(): return own_module.RATE"
    files = {"own_module.py": OWN_MODULE, "imported_late.py": late}
    return local_checks("what_tasks_see.py", files, ["--flag"])


@pytest.mark.parametrize(("form", "name"), in_both_forms("what_tasks_see.py"))
def test_check(checks, form, name):
    checks[form].verify(name)


INDIRECT_MODULE = """
    import functools, inspect, math, sys
    import numpy as np
    RATE = __private = 1
    class Model: pass
    class Linear(Model):
        def score(self): return RATE
    class Block:
        activation = staticmethod(math.floor)
    @functools.singledispatch
    def describe(value): return "anything"
    scaled = np.frompyfunc(lambda x: RATE * x, 1, 1)
    def private(): return __private
    def by_frame(): return sys._getframe().f_globals["RATE"]
    def by_function(): return private.__globals__["RATE"]
    def by_module(): return inspect.getmodule(Model).RATE
    def by_helper(peek): return peek("RATE")
    def __getattr__(name):
        if name == "FORMER_RATE": return RATE
        raise AttributeError(name)
"""


@pytest.fixture(scope="module")
def indirect_checks(local_checks):
    return local_checks("indirect_use.py", {"library.py": INDIRECT_MODULE})


@pytest.mark.parametrize(("form", "name"), in_both_forms("indirect_use.py"))
def test_indirect_check(indirect_checks, form, name):
    require("query" not in name or find_spec("pandas"), "this check needs pandas")
    indirect_checks[form].verify(name)


@pytest.fixture(scope="module")
def torch_checks(local_checks):
    require(find_spec("torch"), "this test needs torch")
    return local_checks("torch_habits.py")


@pytest.mark.slow
@pytest.mark.parametrize(("form", "name"), in_both_forms("torch_habits.py"))
def test_torch_check(torch_checks, form, name):
    torch_checks[form].verify(name)


@pytest.mark.parametrize("form", ["plain", "charmrun"])
def test_logurus_records_reach_the_callers_sinks_once(local, form):
    require(find_spec("loguru"), "this test needs loguru")
    local.driver.set(2)
    helper = """
        from loguru import logger
        logger.add("helper.log", format="{message}")
        def log(number): logger.bind(number=number).info("{{task}} {}", number)
    """
    local.write("helper.py", helper)
    top = """
        from loguru import logger
        logger.add("top.log", format="{message}", level="INFO")

        def fail():
            logger.debug("fine")
            with logger.catch(message="caught"):
                1 / 0
    """
    body = """
        import helper
        logger.add("main.log", format="{name}.{function} {extra}")
        pool.map(helper.log, range(3), maxtasksperchild=1)
        show([sorted(Path(f"{n}.log").read_text().splitlines()) for n in ("top", "helper", "main")])
        pool.apply(fail)
    """
    ((top_log, helpers, mains),) = shown(start_in(form, local, body, top).wait(90, check=True))
    assert top_log == helpers == [f"{{task}} {number}" for number in range(3)]
    assert mains == [f"helper.log {{'number': {number}}}" for number in range(3)]
    top_log, helpers = ((local.directory / f"{n}.log").read_text() for n in ("top", "helper"))
    assert "ZeroDivisionError" in top_log and "fine\n" not in top_log and "fine\n" in helpers


@pytest.mark.parametrize("form", ["plain", "Charm4py"])
def test_globals_of_a_module_in_a_folder_without_init(local, form):
    local.driver.set(1)
    local.write("src/config.py", "RATE = 1")
    body = """
        for src.config.RATE in 1, 1, 1, 2:
            show(pool.apply(rate))
    """
    program = start_in(form, local, body, "import src.config\ndef rate(): return src.config.RATE")
    assert shown(program.wait(60, check=True)) == [1, 1, 1, 2]


def test_logging_that_the_top_level_has_set_up_stays_in_the_runner(local):
    top = "import logging; logging.basicConfig(filename=f'log.{os.getpid()}', level='INFO')"
    body = """
        (runner,) = pool.map(lambda _: logging.info("here") or os.getpid(), [0])
        show([Path(f"log.{pid}").read_text() for pid in (runner, os.getpid())])
    """
    assert shown(local.run(app(body, top), 2)) == [["INFO:root:here\n", ""]]


def test_results_in_a_checkpoint_are_of_the_next_runs_classes(local):
    script = """
        import dataclasses, os, sys
        from charm_gpusched import Pool

        @dataclasses.dataclass
        class Result:
            pid: int

        RATE = sys.argv[1]
        with Pool(1) as pool:
            (result,) = pool.map(lambda _: RATE and Result(os.getpid()), [0], checkpoint="saved")
        print("SHOWN", result.pid * (type(result) is Result))
    """
    path = local.write("app.py", script)
    assert shown(python(local, path, "1")) == shown(python(local, path, "1")) != [0]
    assert "global RATE" in local.spawn(sys.executable, path, "2").wait().output
    (record,) = local.directory.glob("saved/*/*/dependencies.json")
    record.unlink()  # As release 0.1.0 leaves the folder.
    assert shown(python(local, path, "2")) != [0]


@pytest.mark.parametrize("mode", ["prepend", "importlib"])
def test_functions_of_a_pytest_module(local, mode):
    module = """
        import pytest
        from charm_gpusched import Pool

        SCALE = 1
        class Refused(Exception): pass

        def scale(x):
            if x < 0:
                raise Refused
            assert x != 7
            return SCALE * x

        def test_it(monkeypatch):
            monkeypatch.setitem(globals(), "SCALE", 10)
            with Pool(1) as pool:
                assert pool.map(scale, [1, 2]) == [10, 20]
                with pytest.raises(Refused):
                    pool.map(scale, [-1])
                with pytest.raises(AssertionError, match="7 != 7"):
                    pool.map(scale, [7])
    """
    path = local.write("some-folder/test_inner.py", module)
    assert "1 passed" in python(local, "-m", "pytest", f"--import-mode={mode}", path).output


def test_a_task_that_runs_the_plain_script_again_gets_the_recipe(local):
    script = """
        import subprocess, sys
        from charm_gpusched import ConfigError, Pool
        from support.cases import raises

        with Pool(1) as pool, raises(ConfigError, "PlacementGroup"):
            pool.apply_async(lambda: subprocess.run([sys.executable, sys.argv[0]])).get()
    """
    python(local, local.write("app.py", script))


@pytest.mark.parametrize(
    ("library", "switch", "dtype"),
    [
        ("torch", "torch.set_default_dtype(getattr(torch, name))", "torch.ones(1).dtype"),
        ("jax", "jax.config.update('jax_enable_x64', '64' in name)", "jax.numpy.ones(1).dtype"),
    ],
)
def test_a_librarys_precision_is_the_callers(local, library, switch, dtype):
    if library == "jax":
        find_spec("jax") or pytest.skip("this test needs jax")
    require(find_spec(library), f"this test needs {library}")
    script = f"""
        import {library}
        from charm_gpusched import Pool

        with Pool(1) as pool:
            for name in "float64", "float32", "float64":
                {switch}
                assert pool.apply_async(lambda: str({dtype})).get().endswith(name)
    """
    python(local, local.write("app.py", script))


def test_functions_and_classes_of_a_notebooks_cells(local):
    cells = [
        "from charm_gpusched import Pool\npool = Pool(1)",
        "class Box:\n    def value(self): return SCALE\ndef make(_): return Box()",
        "SCALE = 1\n(box,) = pool.map(make, [0])\nassert type(box) is Box",
        "SCALE = 2\nassert pool.map(lambda box: box.value(), [box]) == [2]",
        "class Box:\n    def value(self): return -SCALE",
        "assert pool.map(lambda n: make(n).value(), [0]) == [-2]",
        "assert type(pool.apply_async(make, [0]).get()) is Box\npool.terminate()",
    ]
    script = f"""
        from nbclient import execute
        from nbformat.v4 import new_code_cell, new_notebook

        execute(new_notebook(cells=[new_code_cell(cell) for cell in {cells!r}]))
    """
    python(local, local.write("run_notebook.py", script))
