"""Runs the programs in programs/, and reports each of their checks."""

import contextlib
import re

import pytest

from support.cases import Checks, names
from support.machines import Machines, TwoHosts
from support.network import Network


@pytest.fixture(scope="module")
def pool_calls(tmp_path_factory, driver_libraries):
    with contextlib.closing(Machines(tmp_path_factory.mktemp("calls"), driver_libraries)) as local:
        local.driver.set(2)
        local.write("beside_script.py", "def triple(n): return 3 * n")
        return Checks(local, "pool_calls.py", 3, args=["--flag"])


@pytest.fixture(scope="module")
def recovery(tmp_path_factory, driver_libraries):
    with contextlib.closing(Machines(tmp_path_factory.mktemp("fail"), driver_libraries)) as local:
        local.driver.set(2)
        return Checks(local, "recovery.py", 3)


@pytest.fixture(scope="module")
def resources(tmp_path_factory, driver_libraries):
    root = tmp_path_factory.mktemp("hosts")
    with Network(root) as net, contextlib.closing(TwoHosts(root, driver_libraries, net)) as hosts:
        hosts.driver.set(2)
        module = hosts.write(
            "hosta/only_on_hosta.py", "import os\ndef host(_): return os.uname().nodename"
        )
        ranked = {"PMI_RANK": 1, "SLURM_PROCID": 1, "SLURM_NTASKS": 6}
        hosts.set_login_environment(ranked, "hostb")
        path = f"{hosts.environment['PYTHONPATH']}:{module.parent}"
        hosts.set_login_environment({**ranked, "PYTHONPATH": path}, "hosta")
        return Checks(hosts, "resources.py", 6)


@pytest.mark.parametrize("name", names("pool_calls.py"))
def test_pool_calls(pool_calls, name):
    pool_calls.verify(name)


def test_output_is_whole_and_marked_with_task_and_gpu(pool_calls):
    output = pool_calls.output
    assert len(re.findall(r"^\[\d+\.0 \S+:[01]\] x{999}$", output, re.MULTILINE)) == 10_000
    assert re.search(r"\] from a child\n", output) and re.search(r"\] no newline\n", output)
    said = re.findall(r"^\[\d+\.(\d+) \S+\] says (\d+)$", output, re.MULTILINE)
    assert sorted(said) == sorted((str(n), str(n)) for n in range(300))


def test_failures_are_printed_even_if_nobody_awaits_them(pool_calls):
    assert re.search(r"task \S+ \(fail_on_odd.* failed: ValueError: odd: 99", pool_calls.output)


def test_a_run_ends_with_a_summary(pool_calls):
    assert pool_calls.returncode == 0
    assert re.search(
        r"tasks done, \d+ failed, 0 retried.*\n.*Time in tasks: \S+:0 \d+%, \S+:1 \d+%",
        pool_calls.output,
    )


@pytest.mark.parametrize("name", names("recovery.py"))
def test_recovery(recovery, name):
    recovery.verify(name)


@pytest.mark.parametrize("name", names("resources.py"))
def test_resources(resources, name):
    resources.verify(name)
