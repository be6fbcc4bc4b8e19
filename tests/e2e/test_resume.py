"""Checkpoints through the pool's calls. unit/checkpoint has the files themselves."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.apps import app, shown, start_in, started
from support.cases import in_both_forms
from support.conditions import wait_until

TASK = """
    import numpy as np

    def task(item):
        with open("ran", "a") as log:
            print(item, file=log)
        note = context().directory / "note"
        if item == 3 and not note.exists():
            note.write_text("saved by the first attempt")
            raise ValueError("the first time")
        return np.full(20_000, item * FACTOR)
"""
CALLS = """
    def first(results):
        return [int(r[0]) if isinstance(r, np.ndarray) else "failed" for r in results]

    items = json.loads(args[1])
    options = {"checkpoint": "saved", "return_exceptions": True}
    show(first(pool.map(task, items, **options)))
    show(first(pool.imap(lambda n: task(n + 10), [0, 1], **options)))
    show(first([pool.apply_async(task, [20], **options).get() for _ in range(2)]))
    group = PlacementGroup([Resources(gpus=0, cpus=0.5)] * 2)
    show(first(pool.map(lambda n: task(n), [30], resources=group, **options)[0]))
"""


@pytest.fixture(scope="module")
def checks(local_checks):
    return local_checks("checkpoint_changes.py")


@pytest.mark.parametrize(("form", "name"), in_both_forms("checkpoint_changes.py"))
def test_check(checks, form, name):
    checks[form].verify(name)


REACHES_FAR = """
import importlib, sys
import numpy as np
from charm_gpusched import CheckpointError, Pool

sys.path.insert(0, ".")
import rates

UNUSED = 1

def constant(_): return __import__("time").time(), importlib.import_module("rates").RATE
def computed(name): return __import__(name).time()
def evaluated(name): return eval("1")

def outcomes(*functions):
    for function in functions:
        try:
            pool.map(function, ["time"], checkpoint="saved")
            yield "ran"
        except CheckpointError as error:
            yield str(error)

with Pool(1) as pool:
    rows = np.memmap("rows", "u1", "w+", shape=4)
    assert set(outcomes(constant, computed, evaluated)) == {"ran"}
    UNUSED = 2
    first, second, third = outcomes(constant, computed, evaluated)
    assert first == "ran" and "global UNUSED" in second, (first, second)
    assert "of computed (" in second and "by a computed name" in second, second
    assert "of evaluated (" in third and "because it calls eval()" in third, third
    UNUSED, rows = 1, np.memmap("rows", "u1", "w+", shape=4)
    first, second = outcomes(constant, evaluated)
    assert first == "ran" and "memmap rows" in second and "calls eval()" in second, (first, second)
    rates.RATE = 2
    assert "global rates.RATE" in next(outcomes(constant))
"""


def test_only_a_computed_name_makes_every_global_count_and_the_refusal_says_so(local):
    local.write("rates.py", "RATE = 1")
    finished = local.start_plain(REACHES_FAR).wait()
    assert finished.returncode == 0, finished.output


def test_a_rerun_runs_only_what_is_missing_failed_or_new(local):
    def run(items, pes, seed, factor="2"):
        local.write("ran", "")
        source = app(CALLS, TASK.replace("FACTOR", factor))
        program = local.run(source, pes, {"PYTHONHASHSEED": seed}, [items], check=False)
        return program, sorted(map(int, (local.directory / "ran").read_text().split()))

    others = [[20, 22], [40, 40], [60, 60]]
    program, ran = run("[1,1,2,3]", 3, seed=1)
    assert shown(program) == [[2, 2, 4, "failed"], *others]
    assert ran == [1, 1, 2, 3, 10, 11, 20, 20, 30, 30]

    program, ran = run("[3,1,1,1,2,4]", 2, seed=2)
    assert shown(program) == [[6, 2, 2, 2, 4, 8], *others] and ran == [1, 3, 4]
    assert "8 taken from a checkpoint" in program.output

    program, ran = run("[1]", 2, seed=2, factor="3")
    assert program.returncode == 1 and not ran and "accept this one change" in program.output


def test_a_changed_global_is_refused_in_the_charm4py_form(local):
    top = "RATE = int(sys.argv[1])\ndef scale(x): return RATE * x"
    source = app('show(pool.map(scale, [1], checkpoint="saved"))', top)
    assert shown(local.run(source, 2, args=["2"])) == [[2]]
    program = local.run(source, 2, args=["3"], check=False)
    assert program.returncode == 1 and not shown(program)
    assert "The global RATE, which scale uses, changed" in program.output


@pytest.mark.parametrize("form", ["plain", "Charm4py"])
def test_what_the_users_modules_hold(local, form):
    top = """
        import helper

        def task(_):
            import late
            return helper.rate(), late.SETTINGS
    """
    body = """
        pool.map(task, [0])  # Its runner reads the file, and nobody watches.
        for _ in range(2):
            show(pool.map(task, [0], checkpoint="saved"))
            if Path("fix").exists():
                os.rename("fix", "helper.py")
    """
    helper = "def rate(default=open('rate').read()): return default * 1"

    def run(**files):
        for name, text in files.items():
            local.write(name, text)
        return start_in(form, local, body, top).wait(60)

    local.driver.set(1)
    local.write("helper.py", helper)
    local.write("late.py", "SETTINGS = open('settings').read()")
    results = [[["a", "old"]]] * 2
    assert shown(run(rate="a", settings="old", fix=helper.replace("* 1", "* 2"))) == results
    assert "The module helper, which task uses, changed" in run().output
    local.write("helper.py", f'"""Documented."""\n{helper}')
    assert "2 taken from a checkpoint" in run().output
    assert "The defaults of helper.rate, which task uses, changed" in run(rate="b").output
    assert "The file settings, which task reads, changed" in run(rate="a", settings="new").output


@pytest.mark.parametrize("form", ["plain", "Charm4py"])
def test_a_fixed_helper_under_joblib_is_refused(local, form):
    top = "import helper, joblib\ndef fit(x): return helper.scale(x)"
    body = """
        register_joblib()
        with joblib.parallel_config("charm_gpusched", checkpoint="saved"):
            show(joblib.Parallel()([joblib.delayed(fit)(1)]))
    """
    local.driver.set(1)
    local.write("helper.py", "def scale(x): return 2 * x")
    assert shown(start_in(form, local, body, top).wait(60)) == [[2]]
    local.write("helper.py", "def scale(x): return 30 * x")
    assert "The module helper, which fit uses," in start_in(form, local, body, top).wait(60).output


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the sample holds Python 3.11's code")
def test_the_sample_of_format_2_resumes_and_knows_its_inputs(local):
    sample = Path(__file__).parents[1] / "data/checkpoint-format-2"
    shutil.copytree(sample, local.directory, dirs_exist_ok=True)
    subprocess.run(["chmod", "-R", "go-w", local.directory / "saved"], check=True, timeout=30)

    def run(model="small", mode="r+"):
        return local.spawn(sys.executable, "app.py", mode, env={"MODEL": model}).wait().output

    assert "all is right" in run() and not (local.directory / "ran").exists()
    local.write("rate.txt", "3")
    assert "The file rate.txt and the variable MODEL, which train reads," in run("large")
    assert "The memmap rows.dat," in run(mode="w+")


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the sample holds Python 3.11's code")
@pytest.mark.parametrize("form", ["plain", "charm4py"])
def test_a_checkpoint_of_release_0_2_0_resumes_without_running_a_task(local, form):
    sample = Path(__file__).parents[1] / "data/checkpoint-own-code"
    shutil.copytree(sample / "saved", local.directory / "saved")
    subprocess.run(["chmod", "-R", "go-w", local.directory / "saved"], check=True, timeout=30)
    source = (sample / "app.py").read_text()
    if form == "plain":
        program = local.spawn(sys.executable, local.write("app.py", source)).wait()
    else:
        program = local.run(source, 2, args=[form])
    assert program.returncode == 0 and "all is right" in program.output
    assert not (local.directory / "ran").exists()


def test_a_warm_runner_gives_each_task_the_directory_of_its_own_call(local):
    body = """
        for isolate in True, False:
            for folder in "a", "b", None:
                (path,) = pool.map(where, [isolate], checkpoint=folder, isolate=isolate)
                show(path and path.parents[3].name)
    """
    program = local.run(app(body, "def where(_): return context().directory"), 2)
    assert shown(program) == ["a", "b", None] * 2


def test_runs_share_a_trusted_folder_but_never_an_item(local):
    (local.directory / "project").mkdir()
    (local.directory / "project").chmod(0o2770)
    source = app('show(pool.map(hold, args[1:], checkpoint="project"))')
    assert "trusted_folders" in local.run(source, 2, args=["a"], check=False).output

    def start(*items):
        env = {"CHARM_GPUSCHED_TRUSTED_FOLDERS": f"/nowhere:{local.directory}"}
        return local.spawn("charmrun", "+p2", "app.py", *items, "++local", env=env)

    elements = [start("a"), start("b")]
    wait_until(lambda: len(started(local)) == 2, 60)
    assert "in use by run" in start("b").wait().output
    local.write("release", "")
    assert [shown(element.wait(check=True)) for element in elements] == [[["a"]], [["b"]]]
    whole = start("a", "b").wait(check=True)
    assert shown(whole) == [["a", "b"]] and len(list(local.directory.glob("started.*"))) == 2


def test_a_folder_that_goes_in_mid_run_is_named_once(local):
    top = """
        def task(item):
            if item == 0:
                os.rename("saved", "moved")
            return item
    """
    program = local.run(app('show(pool.map(task, range(4), checkpoint="saved"))', top), 2)
    assert shown(program) == [[0, 1, 2, 3]]
    assert program.output.count("was deleted or moved while in use") == 1


def test_another_script_reads_the_results_during_the_run_and_after_a_kill(local):
    source = """
        import time
        from dataclasses import dataclass
        import numpy
        from charm_gpusched import Pool

        @dataclass
        class Config:
            rate: int

        def train(config):
            time.sleep(600 if config.rate == 1 else 0)
            return config, numpy.full(100_000, config.rate)

        configs = [Config(rate) for rate in range(3)]
        if __name__ == "__main__":
            Pool(2).map(train, configs, checkpoint="sweep")
    """
    reader = """
        import sys
        from app import Config, configs, train
        from charm_gpusched import read_checkpoint

        found = read_checkpoint("sweep", configs, train)
        print({i: (config, int(array.sum())) for i, (config, array) in found.items()})
        assert len(read_checkpoint("sweep")) >= len(found) and "charm4py" not in sys.modules
    """

    def read():
        return local.spawn(sys.executable, local.write("reader.py", reader)).wait().output

    expected = "{0: (Config(rate=0), 0), 2: (Config(rate=2), 200000)}\n"
    program = local.start_plain(source)
    wait_until(lambda: read() == expected, 60, read)
    local.kill(program)
    local.wait_until_no_process_is_left()
    assert read() == expected
