"""run, plan and doctor on a workstation."""

import os
import re
import signal
import socket

import pytest

from support.apps import app, shown
from support.conditions import wait_until
from support.driver import GPU_IS_LOST, VERSION_MISMATCH, FakeGpu
from support.launched import ALL_AT_ONCE, ASK_EVERY_PE, ENDLESS, gpus, result

HOST = socket.gethostname()

BUSY_WITHOUT_THE_POOL = """
    import os, signal, sys, time
    from charm4py import charm

    def save(number, _):
        print("got", signal.Signals(number).name)

    if "--handle" in sys.argv:
        signal.signal(signal.SIGUSR1, save)
        signal.signal(signal.SIGTERM, save)

    def main(args):
        print("pid", os.getpid())
        while True:
            charm.sleep(0.02)

    charm.start(main)
"""


def start(local, source, *args):
    local.write("app.py", source)
    return local.spawn("charm-gpusched", "run", "--cpu-workers=1", "app.py", *args)


def test_every_gpu_that_is_visible_and_in_the_device_list_works(local):
    local.driver.set(4)
    local.write("app.py", ALL_AT_ONCE)
    run = local.cli("run", "--devices", "0,1,3", "app.py", env={"CUDA_VISIBLE_DEVICES": "1,2,3"})
    assert result(run.output) == gpus(local, **{HOST: [1, 3]})
    assert "idle" not in run.output


def test_without_a_gpu_there_is_a_worker_for_each_cpu(local):
    local.write("app.py", ASK_EVERY_PE)
    run = local.cli("run", "app.py", "charm.myPe()", env={"CHARM_GPUSCHED_HOST_CPUS": 2})
    assert result(run.output) == [0, 1, 2]


def test_the_script_is_run_as_python_would_run_it(local):
    arguments = ["two words", "it's", '"$HOME" `id`', "+p9", "++quiet", "", "--", "-h", "é\n\udcff"]
    arguments.insert(0, "--n")
    local.write("a folder/beside.py", "")
    source = """
        import json, sys
        import beside
        at_top = [list(sys.argv), __name__, __file__, "numpy" in sys.modules]
        from charm4py import charm
        from charm_gpusched import pool

        def main(args):
            in_task = pool.apply_async(lambda: sys.argv).get()
            print("result", json.dumps([at_top, args, sys.argv, in_task]))
            charm.exit(7)

        charm.start(main)
    """
    script = local.write("a folder/app.py", source)
    argv = ["a folder/app.py", *arguments]
    run = local.cli("run", "--cpu-workers=1", *argv, check=False)
    at_top = [argv, "__main__", str(script), False]
    assert result(run.output) == [at_top, argv, argv, argv]
    assert run.returncode == 7


@pytest.mark.parametrize(("module", "file"), [("pkg.train", "train.py"), ("pkg", "__main__.py")])
def test_a_module_is_run_as_python_would_run_it(local, module, file):
    local.write("pkg/__init__.py", "import sys; early = list(sys.argv)")
    local.write("pkg/model.py", "SCALE = 3")
    source = """
        import json, os, sys
        from . import early, model

        def seen():
            names = [__name__, __package__, __spec__.name, __file__]
            return [sys.argv, sys.path[0], model.SCALE, *names]

        loaded = [name in sys.modules for name in ("numpy", "charm4py", "charm_gpusched")]
        if "PLAIN" in os.environ:
            sys.exit(print("result", json.dumps([early, loaded, seen(), seen()])))
        from charm4py import charm
        from charm_gpusched import pool

        def main(args):
            print("result", json.dumps([early, loaded, seen(), pool.apply_async(seen).get()]))
            charm.exit()

        charm.start(main)
    """
    local.write(f"pkg/{file}", source)
    words = ["-m", module, "--devices", "+p9", "-m", "--", "two words", "-h"]
    plain = local.spawn("python", *words, env={"PLAIN": 1}).wait(check=True)
    assert result(local.cli("run", "--cpu-workers=1", *words).output) == result(plain.output)


def test_a_module_goes_through_plan_dry_run_and_jobscript(local):
    local.write("pkg/train.py", "open('ran', 'w')")
    words = ["-m", "pkg.train", "a b"]
    assert "scheduler" in local.cli("plan", *words).output
    assert " -m pkg.train 'a b'\n" in local.cli("run", "--dry-run", *words).output
    assert "set -- -m pkg.train 'a b' " in local.cli("jobscript", *words).output
    assert not (local.directory / "ran").exists()
    run = local.cli("run", "--cpu-workers=1", "-m", "pkg.missing", check=False)
    assert run.returncode == 1 and run.output.count("No module named pkg.missing") == 1
    assert "Traceback" not in run.output


def test_the_script_does_not_see_the_launchers_options_for_charm(local):
    local.write("app.py", ASK_EVERY_PE)
    env = {"CHARM_GPUSCHED_DATAGRAM_SIZE": 1200}
    run = local.cli("run", "--cpu-workers=1", "app.py", "sys.argv", env=env)
    assert result(run.output) == [["app.py", "sys.argv"]] * 2


def test_the_two_output_streams_stay_apart(local):
    source = """
        import sys
        from charm4py import charm
        print("early")

        def main(args):
            print("late")
            print("complaint", file=sys.stderr)
            charm.exit()

        charm.start(main)
    """
    local.write("app.py", source)
    run = local.spawn("sh", "-c", "charm-gpusched run app.py >out").wait(check=True)
    assert sorted((local.directory / "out").read_text().split()) == ["early", "late"]
    assert run.output == "complaint\n"


@pytest.mark.parametrize(
    ("source", "message", "code"),
    [
        ("x = (", "SyntaxError", 1),
        ("import no_such_module", "ModuleNotFoundError", 1),
        ("import argparse; argparse.ArgumentParser().parse_args(['-x'])", "usage:", 2),
        ("import signal; signal.raise_signal(9)", "killed by SIGKILL", 137),
        ("from charm4py import charm; charm.start(lambda: 0)", "only one) parameter\n", 1),
    ],
)
def test_a_script_that_does_not_start_says_why_once(local, source, message, code):
    run = start(local, source).wait()
    assert message in run.output
    assert run.output.count("Traceback") <= 1
    assert "before charm.start()" in run.output
    assert run.returncode == code
    assert local.processes() == []


def test_a_failed_task_reads_as_a_python_traceback(local):
    source = """
        from charm4py import charm
        from charm_gpusched import pool

        def divide(x):
            return 1 / x

        charm.start(lambda args: pool.map(divide, [0]))
    """
    run = start(local, source).wait()
    assert run.returncode == 1
    assert "in divide" in run.output and "ZeroDivisionError" in run.output
    assert "libcharm" not in run.output and "charm-gpusched: PE" not in run.output


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, -signal.SIGINT), (signal.SIGTERM, 143)]
)
def test_a_signal_leaves_nothing_behind(local, number, code):
    run = start(local, ENDLESS)
    run.wait_for_output("working")
    local.signal_group(run, number)
    assert run.wait().returncode == code
    assert local.processes() == []
    assert not re.search("libcharm|Traceback", run.output)


@pytest.mark.parametrize(
    "source",
    [BUSY_WITHOUT_THE_POOL, "import time; print('pid'); time.sleep(600)"],
    ids=["running", "importing"],
)
def test_a_killed_launcher_leaves_nothing_behind(local, source):
    run = start(local, source)
    run.wait_for_output("pid")
    local.kill(run)
    local.wait_until_no_process_is_left()


def test_the_scripts_own_handlers_get_the_signals(local):
    run = start(local, BUSY_WITHOUT_THE_POOL, "--handle")
    run.wait_for_output("pid")
    for number in signal.SIGUSR1, signal.SIGTERM:
        local.send_signal(run, number)
        run.wait_for_output(f"got {number.name}")
    assert run.wait().returncode == 143
    assert local.processes() == []


def test_a_killed_pe_is_named(local):
    run = start(local, BUSY_WITHOUT_THE_POOL)
    pid = wait_until(lambda: re.search(r"pid (\d+)\n", run.output))[1]
    local.kill(local.process(int(pid)))
    assert run.wait().returncode == 1
    assert f"PE 0 on {HOST} was killed by SIGKILL" in run.output


def test_the_run_ends_with_the_reader_of_its_output(local):
    source = BUSY_WITHOUT_THE_POOL.replace("charm.sleep(0.02)", "charm.sleep(0.02); print('y')")
    local.write("app.py", source)
    run = local.spawn("sh", "-c", "charm-gpusched run app.py | head -n 1").wait()
    assert re.fullmatch(r"pid \d+\n", run.output)
    assert local.processes() == []


@pytest.mark.parametrize("ending", ["reading", "SIGTERM"])
def test_a_program_waits_for_the_reader_of_its_output_but_signals_do_not(local, ending):
    source = """
        from pathlib import Path
        from charm4py import charm
        from charm_gpusched import pool

        def main(args):
            pool.apply_async(abs, [1]).get()
            for number in range(20_000):
                if number % 100 == 0:
                    Path(f"printed.{number}").touch()
                print(f"{number:999}")
            charm.exit()

        charm.start(main)
    """
    local.write("app.py", source)
    os.mkfifo(pipe := local.directory / "pipe")
    run = local.spawn("sh", "-c", "exec charm-gpusched run --cpu-workers=1 app.py >pipe")
    hundreds = []

    def has_stalled():
        hundreds.append(len(list(local.directory.glob("printed.*"))))
        return hundreds[-1] and hundreds.count(hundreds[-1]) > 20

    with pipe.open() as output:
        wait_until(has_stalled)
        assert hundreds[-1] < 100
        if ending == "reading":
            assert list(map(int, output)) == list(range(20_000))
        else:
            local.send_signal(run, signal.SIGTERM)
        assert run.wait().returncode == (0 if ending == "reading" else 143)
    assert local.processes() == []


def test_a_script_may_add_the_option_that_makes_each_print_wait(local):
    local.write("app.py", app("show(1); show(2)", "import sys; sys.argv.append('+syncprint')"))
    assert shown(local.cli("run", "--cpu-workers=1", "app.py")) == [1, 2]


def test_a_terminal_gets_a_live_bar_below_the_output(local):
    source = """
        import os, time
        from charm4py import charm
        from charm_gpusched import pool

        def train(index):
            while index and not os.path.exists(f"go-{index}"):
                time.sleep(0.02)
            print(f"[bold]task {index}", flush=True)

        def main(args):
            pool.map(train, range(3), chunksize=1)
            charm.exit()

        charm.start(main)
    """
    local.write("app.py", source)
    command = "stty cols 100 rows 30; charm-gpusched run --cpu-workers=1 app.py"
    run = local.spawn("script", "-qefc", command, os.devnull, env={"TERM": "xterm"})
    for done in 1, 2:
        run.wait_for_output(f"train: {done}/3 done")
        (local.directory / f"go-{done}").touch()
    output = run.wait(check=True).output
    assert "━" in output
    # The bar's line is erased, and the task's text takes its place as it is.
    assert re.search(r"\x1b\[2K[^━\x1b]*\[bold\]task 1\n", output)
    assert output.rindex("\x1b[?25h") > output.rindex("━"), "the cursor must be shown again"


def test_plan_and_dry_run_start_nothing(local):
    local.driver.set([FakeGpu(), FakeGpu(error=GPU_IS_LOST), FakeGpu()])
    local.write("app.py", "open('ran', 'w')")
    header, *rows, notice = local.cli("plan", "app.py").output.splitlines()
    assert header.split() == ["HOST", "PE", "ROLE", "GPU", "CORES"]
    assert [row.split()[:4] for row in rows] == [
        [HOST, "0", "scheduler", "-"],
        [HOST, "1", "worker", "0"],
        [HOST, "2", "worker", "2"],
    ]
    assert notice.startswith(f"Skipping {HOST}:1")
    commands = local.cli("run", "--dry-run", "app.py", "a b").output
    assert f"3 PEs (3 on {HOST})" in commands and "app.py 'a b'" in commands
    assert not (local.directory / "ran").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name the script"),
        (["missing.py"], "There is no script missing.py"),
        (["-m"], "Name the module"),
        (["-m", "missing.train"], "There is no module missing.train"),
        (["-m", ".train"], "There is no module .train"),
        (["python", "app.py"], "Leave python out"),
        (["+p4", "app.py"], "Leave +p4 out"),
        (["--devices", "7", "app.py"], "names 7"),
        (["--devices", "", "app.py"], "--devices is empty"),
        (["--nodelist", "missing", "app.py"], "missing cannot be read"),
    ],
)
def test_a_bad_command_line_gets_one_line(local, words, message):
    local.driver.set(1)
    local.write("app.py", "")
    run = local.cli("run", *words, check=False)
    assert run.returncode == 1
    assert message in run.output and run.output.count("\n") == 1


def test_doctor_hears_from_cuda_in_every_worker(local):
    local.driver.set([FakeGpu(), FakeGpu(used=15 * 2**30)])
    report = local.cli("doctor", env={"CHARM_GPUSCHED_RETRIES": 5}).output
    for index, gpu in enumerate(local.driver.gpus()):
        assert f"ok    GPU {HOST}:{index}: CUDA gives its worker {gpu.uuid}" in report
    assert "retries = 5 (CHARM_GPUSCHED_RETRIES)" in report
    assert all(f" {subject}: " in report for subject in ("Python", "Charm4py", "MPI", "SLURM"))


def test_doctor_passes_without_a_gpu(local):
    local.driver.set(0)
    assert "ok    Test job: 2 workers on 1 host" in local.cli("doctor").output


def test_doctor_gives_the_fix_for_a_broken_driver(local):
    local.driver.set(1, init_error=VERSION_MISMATCH)
    doctor = local.cli("doctor", check=False)
    assert doctor.returncode == 1
    assert re.search(r"FAIL  Driver on .*mismatch.*\n.*reboot", doctor.output)


def test_the_package_runs_as_a_module_without_loading_charm(local):
    run = local.spawn("python", "-X", "importtime", "-m", "charm_gpusched", "plan").wait(check=True)
    assert "scheduler" in run.output and "charm4py" not in run.output
