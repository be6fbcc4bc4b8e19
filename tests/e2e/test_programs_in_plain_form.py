"""The checks in programs/ once more, from plain scripts. Those about Charm4py are left out."""

import contextlib
import re

import pytest

from support.cases import PROGRAMS, Checks, names
from support.machines import Machines, TwoHosts
from support.network import Network
from support.plain_form import needs_charm4py

OF_THE_OTHER_FORM = {
    "check_top_level_settings_hold_in_tasks",
    "check_runners_have_no_rank_variables",  # It looks for those of its own PE.
    "check_a_module_missing_on_one_host",  # Here the caller's sys.path travels.
}


def checks_of(program):
    source = (PROGRAMS / program).read_text()
    return [
        n for n in names(program) if not needs_charm4py(source, n) and n not in OF_THE_OTHER_FORM
    ]


def run(machines, program):
    machines.driver.set(2)
    skipped = " ".join(set(names(program)) - set(checks_of(program)))
    return Checks(machines, program, None, env={"SKIPPED_CHECKS": skipped})


@pytest.fixture(scope="module")
def pool_calls(tmp_path_factory, driver_libraries):
    with contextlib.closing(Machines(tmp_path_factory.mktemp("calls"), driver_libraries)) as local:
        local.write("beside_script.py", "def triple(n): return 3 * n")
        return run(local, "pool_calls.py")


@pytest.fixture(scope="module")
def recovery(tmp_path_factory, driver_libraries):
    with contextlib.closing(Machines(tmp_path_factory.mktemp("fail"), driver_libraries)) as local:
        return run(local, "recovery.py")


@pytest.fixture(scope="module")
def resources(tmp_path_factory, driver_libraries):
    root = tmp_path_factory.mktemp("hosts")
    with Network(root) as net, contextlib.closing(TwoHosts(root, driver_libraries, net)) as hosts:
        return run(hosts, "resources.py")


@pytest.mark.parametrize("name", checks_of("pool_calls.py"))
def test_pool_calls(pool_calls, name):
    pool_calls.verify(name)


def test_output_is_whole_and_the_run_ends_with_a_summary(pool_calls):
    output = pool_calls.output
    assert len(re.findall(r"^\[\d+\.0 \S+:[01]\] x{999}$", output, re.MULTILINE)) == 10_000
    assert pool_calls.returncode == 0 and "Time in tasks" in output.splitlines()[-1]


@pytest.mark.parametrize("name", checks_of("recovery.py"))
def test_recovery(recovery, name):
    recovery.verify(name)


@pytest.mark.parametrize("name", checks_of("resources.py"))
def test_resources(resources, name):
    resources.verify(name)
