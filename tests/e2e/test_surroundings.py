"""Tasks run their caller's code under its settings, and what they have made is not lost."""

import signal
import sys
from importlib.util import find_spec

import pytest

from support.apps import script, shown, started
from support.cases import in_both_forms
from support.conditions import require, wait_until
from support.kernels import Kernel

FILES = {
    "edited.py": """
        def version(): return 1
        def fail(): return 1 / 0  # As it was.
    """,
    "only_in_tasks.py": "VERSION = 1",
    "results.py": "class Result: version = 1",
    "plugins/__init__.py": "",
    "plugins/number0.py": "VERSION = 1",
    "plugins/number1.py": "VERSION = 1",
    "warns_at_import.py": "import warnings; warnings.warn('old')",
    "tidy.py": """
        import numpy
        TABLE = numpy.memmap("table", "u1", "w+", shape=4)
        def fill(number): TABLE[number] = number + 1
    """,
}


@pytest.fixture(scope="module")
def checks(local_checks):
    return local_checks("surroundings.py", FILES)


@pytest.mark.parametrize(("form", "name"), in_both_forms("surroundings.py"))
def test_check(checks, form, name):
    checks[form].verify(name)


def run(machines, body, top=""):
    return machines.start_plain(script(body, top)).wait(180, check=True)


LIBRARIES = {
    "torch": (
        """(torch.ones(1).dtype, torch.ones(1).device, torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark,
        torch.backends.cudnn.deterministic, torch.backends.cudnn.conv.fp32_precision,
        torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision,
        torch.backends.cuda.flash_sdp_enabled(), (torch.ones(1, 1) @ torch.ones(1, 1)).dtype)""",
        [
            "torch.backends.cudnn.benchmark = torch.backends.cudnn.deterministic = True",
            "torch.backends.cuda.matmul.allow_tf32 = True; torch.backends.cudnn.allow_tf32 = False",
            "torch.set_float32_matmul_precision('medium'); torch.set_grad_enabled(False)",
            "torch.backends.cuda.matmul.fp32_precision = 'ieee'",
            "torch.backends.fp32_precision = 'tf32'; torch.backends.cuda.enable_flash_sdp(False)",
            "torch.autocast('cpu').__enter__(); torch.use_deterministic_algorithms(True)",
            "torch.set_default_dtype(torch.float64); torch.set_default_device('meta')",
        ],
    ),
    "jax": (
        "jax.numpy.ones(1).dtype, jax.config.jax_debug_nans, jax.config.jax_legacy_prng_key",
        [
            "jax.config.update('jax_enable_x64', True)",
            "jax.config.update('jax_debug_nans', True)",
            "jax.config.update('jax_legacy_prng_key', 'error')",
        ],
    ),
    "sklearn": ("sklearn.get_config()", ["sklearn.set_config(transform_output='pandas')"]),
    "pandas": (
        "str(pandas.Series([1 / 3]))",
        ["pandas.options.display.precision = 2", "pandas.options.display.float_format = str"],
    ),
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_librarys_settings_are_the_callers_and_a_tasks_are_undone(local, library):
    require(find_spec(library), f"this test needs {library}")
    reading, changes = LIBRARIES[library]
    body = f"""
        def step(change):
            import {library}
            exec(change)
            return repr(eval({reading!r}))

        with Pool(1) as pool:
            step("")
            for change in {changes!r}:
                before = step("")
                in_tasks = pool.map(step, ["", change, ""])
                assert in_tasks == [before, step(change), before], (change, in_tasks, step(""))
                assert step("") != before or "fp32" in change, change
            assert pool.apply(step, [""], maxtasksperchild=1, initializer=int) == step("")
    """
    run(local, body)


def test_a_module_that_was_edited_before_the_package_was_imported(local):
    local.write("same.py", "def value(): return 1")
    local.write("other.py", "def value(): return 1")
    source = """
        import importlib, pathlib, other, same
        pathlib.Path("same.py").write_text("# A comment.\\ndef value(): return 1")
        pathlib.Path("other.py").write_text("def value(): return 22")
        from charm_gpusched import Pool
        from support.cases import raises

        with Pool(1) as pool:
            assert pool.apply(same.value) == 1
            with raises(ImportError, "other.py was edited", "Reload it"):
                pool.apply(other.value)
            assert pool.apply(importlib.reload(other).value) == 22
    """
    local.spawn(sys.executable, local.write("app.py", source)).wait(check=True)


def test_a_host_that_lacks_the_project_serves(two_hosts):
    two_hosts.driver.set(1)
    two_hosts.write("project/src/helper.py", "def double(x): return 2 * x")
    two_hosts.write("project/src/lazy.py", "BIG = 1\n" + "#" * 100_000)
    body = """
        import src.helper

        def work(x):
            from src import lazy
            return context().host, src.helper.double(x) + lazy.BIG

        with Pool(hosts=["hosta", "hostb"]) as pool:
            show(pool.map(work, [2], resources=Resources(device="hostb")))
            with raises(FileNotFoundError):
                pool.apply(lambda: open("lost", "w").close(), resources=Resources(device="hostb"))
    """
    two_hosts.write("project/src/run/app.py", script(body))
    project = two_hosts.directory / "project"
    two_hosts.spawn("mount", "-t", "tmpfs", "none", project, host="hostb").wait(check=True)
    path = f"{project}:{two_hosts.environment['PYTHONPATH']}"
    command = "env", "-C", project / "src/run", sys.executable, "app.py"
    program = two_hosts.spawn(*command, env={"PYTHONPATH": path}).wait(90, check=True)
    assert shown(program) == [[["hostb", 5]]]
    assert program.output.count("hostb has no directory") == 1


def test_a_notebook_has_source_lines_and_follows_edits_between_cells(local):
    local.write("helper.py", "def value():\n    return 1\n")
    local.write("lazy.py", "VALUE = 1")
    with Kernel(local) as kernel:
        kernel.run("%load_ext autoreload\n%autoreload 2")
        kernel.run("from charm_gpusched import Pool\nimport helper\npool = Pool(1, progress=False)")
        kernel.run("def both():\n    import lazy\n    return helper.value(), lazy.VALUE")
        kernel.run("assert pool.apply(both) == (1, 1)")
        local.write("helper.py", "def value():\n    return 22\n")
        kernel.run("assert pool.apply(both) == (22, 1)")
        local.write("lazy.py", "VALUE = 33")
        kernel.run("assert pool.apply(both) == (22, 33)")
        kernel.run("def fail(x):\n    return 1 / x  # In a cell.")
        cell = kernel.run("print(pool.map(fail, [0], return_exceptions=True)[0].__cause__)")
        assert "return 1 / x  # In a cell." in cell.text


SAVING = """
    import concurrent.futures, threading

    def save_later(name):
        def save():
            until(Path("release").exists)
            Path(name).write_text("whole")

        if name == "by an executor":
            sys.saver = concurrent.futures.ThreadPoolExecutor()
            sys.saver.submit(save)
        else:
            threading.Thread(target=save).start()
"""


def test_join_waits_for_a_tasks_thread(local):
    names = ["by a thread", "by an executor"]
    body = f"""
        pool = Pool(1)
        pool.map(save_later, {names})
        pool.close()
        pool.join()
        show([Path(name).read_text() for name in {names}])
    """
    program = local.start_plain(script(body, SAVING))
    program.wait_for_output("waits for threads")
    local.write("release", "")
    assert shown(program.wait(check=True)) == [["whole", "whole"]]


def test_terminate_does_not(local):
    run(
        local,
        "pool = Pool(1); pool.apply(save_later, ['a']); pool.close(); pool.terminate()",
        SAVING,
    )
    local.wait_until_no_process_is_left()


def test_an_interrupt_has_the_finished_results(local):
    body = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with Pool(1) as pool, raises(KeyboardInterrupt) as caught:
            pool.map(lambda n: hold(n) if n == 2 else -n, range(4), chunksize=1)
        show(caught.error.partial_results)
    """
    program = local.start_plain(script(body))
    wait_until(lambda: started(local))
    wait_until(lambda: '"done": 2' in local.cli("status", "--json", check=False).output)
    local.signal_group(program, signal.SIGINT)
    assert shown(program.wait(check=True)) == [{"0": 0, "1": -1}]
