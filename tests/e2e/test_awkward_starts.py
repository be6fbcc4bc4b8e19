"""A start under tight limits, or in a folder whose files have the names of standard modules."""

import os
import sys

import pytest

from support.conditions import require

PROGRAMS = {
    "plain": """
        from charm_gpusched import GpuSchedError, Pool
        try:
            with Pool() as pool:
                print("result", pool.map(abs, [-1, -2]))
        except GpuSchedError as error:
            raise SystemExit(f"refused: {error}") from None
    """,
    "Charm4py": """
        from charm4py import charm
        from charm_gpusched import pool

        def main(args):
            print("result", pool.map(abs, [-1, -2]))
            charm.exit()

        charm.start(main)
    """,
}
COMMANDS = {"plain": [sys.executable], "Charm4py": ["charm-gpusched", "run"]}

both_forms = pytest.mark.parametrize("form", PROGRAMS)


def works_under(local, form, option, limit, before=()):
    """Return True if the program works, and False if its error names the limit."""
    local.driver.set(2)
    local.write("app.py", PROGRAMS[form])
    command = *before, "prlimit", f"{option}{limit}", *COMMANDS[form], "app.py"
    program = local.spawn(*command).wait()
    local.wait_until_no_process_is_left()
    assert "Traceback" not in program.output, program.output
    expected = f"`ulimit {option}` is {limit}." if program.returncode else "result [1, 2]"
    assert expected in program.output, program.output
    return not program.returncode


@both_forms
def test_a_low_limit_on_open_files_is_named(local, form):
    works = [works_under(local, form, "-n", limit) for limit in (6, 12, 24, 32, 48, 64, 80)]
    assert works == sorted(works) and not works[0] and works[-1]


@both_forms
def test_a_low_limit_on_processes_is_named(local, form):
    require(os.getuid() == 0, "needs root, to become a user who has no other process")
    # The limit does not bind root. This user may still use the test's files.
    user = f"--reuid={3_000_000 + int.from_bytes(os.urandom(2), 'big')}"
    become = "setpriv", user, "--inh-caps=+dac_override", "--ambient-caps=+dac_override"
    works = [works_under(local, form, "-u", limit, become) for limit in (1, 8, 12, 18, 24, 32, 48)]
    assert works == sorted(works) and not works[0] and works[-1]


@pytest.fixture
def shadowed(local):
    """The working directory has a file for every standard module. It is an error to run one."""
    local.driver.set(1)
    for name in sys.stdlib_module_names:
        local.write(f"{name}.py", f"open('ran-{name}', 'w'); raise SystemExit('ran {name}.py')")
    yield local
    assert not list(local.directory.glob("ran-*"))


@both_forms
def test_standard_modules_are_not_taken_from_the_working_directory(shadowed, form):
    shadowed.write("project/own.py", "def negate(x): return -x")
    source = PROGRAMS[form].replace("map(abs", "map(__import__('own').negate")
    shadowed.write("project/app.py", source)
    program = shadowed.spawn(*COMMANDS[form], "project/app.py").wait(check=True)
    assert "result [1, 2]" in program.output


def test_nor_by_doctor(shadowed):
    env = {"PYTHONPATH": f"{shadowed.directory}/bare:{shadowed.environment['PYTHONPATH']}"}
    # Hidden, as importing them would take long.
    shadowed.write("bare/sitecustomize.py", "import sys; sys.modules.update(torch=None, jax=None)")
    assert "Ready to run." in shadowed.cli("doctor", env=env, timeout=180).output
