"""Runs the programs in programs/ in both forms, and reports each of their checks."""

import contextlib
import re

import pytest

from support.cases import FORMS, Checks, InEachForm, in_both_forms
from support.machines import TwoHosts
from support.network import Network


@pytest.fixture(scope="module")
def pool_calls(local_checks):
    files = {"beside_script.py": "def triple(n): return 3 * n"}
    return local_checks("pool_calls.py", files, ["--flag"])


@pytest.fixture(scope="module")
def recovery(local_checks):
    return local_checks("recovery.py")


@pytest.fixture(scope="module")
def resources(tmp_path_factory, driver_libraries, as_root):
    def run(form):
        root = tmp_path_factory.mktemp(form)
        with (
            Network(root) as network,
            contextlib.closing(TwoHosts(root, driver_libraries, network)) as hosts,
        ):
            hosts.driver.set(2)
            if form == "Charm4py":
                make_the_hosts_differ(hosts)
            return Checks(hosts, "resources.py", form)

    return InEachForm(run)


def make_the_hosts_differ(hosts):
    """Both get the variables of another launcher, and only hosta gets a module."""
    source = "import os\ndef host(_): return os.uname().nodename"
    module = hosts.write("hosta/only_on_hosta.py", source)
    ranked = {"PMI_RANK": 1, "SLURM_PROCID": 1, "SLURM_NTASKS": 6}
    hosts.set_login_environment(ranked, "hostb")
    path = f"{hosts.environment['PYTHONPATH']}:{module.parent}"
    hosts.set_login_environment({**ranked, "PYTHONPATH": path}, "hosta")


@pytest.mark.parametrize(("form", "name"), in_both_forms("pool_calls.py"))
def test_pool_calls(pool_calls, form, name):
    pool_calls[form].verify(name)


@pytest.mark.parametrize("form", FORMS)
def test_output_is_whole_and_marked_with_task_and_gpu(pool_calls, form):
    output = pool_calls[form].output
    assert len(re.findall(r"^\[\d+\.0 \S+:[01]\] x{999}$", output, re.MULTILINE)) == 10_000
    assert re.search(r"\] from a child\n", output) and re.search(r"\] no newline\n", output)
    said = re.findall(r"^\[\d+\.(\d+) \S+\] says (\d+)$", output, re.MULTILINE)
    assert sorted(said) == sorted((str(n), str(n)) for n in range(300))


def test_failures_are_printed_even_if_nobody_awaits_them(pool_calls):
    output = pool_calls["Charm4py"].output
    assert re.search(r"task \S+ \(fail_on_odd.* failed: ValueError: odd: 99", output)


@pytest.mark.parametrize("form", FORMS)
def test_a_run_ends_with_a_summary(pool_calls, form):
    assert pool_calls[form].returncode == 0
    # Where tasks happen to raise one after another on one GPU, one is tried on the other too.
    assert re.search(
        r"tasks done, \d+ failed, \d+ retried.*\n.*Time in tasks: \S+:0 \d+%, \S+:1 \d+%",
        pool_calls[form].output,
    )


def test_in_the_plain_form_nothing_follows_the_summary(pool_calls):
    assert "Time in tasks" in pool_calls["plain"].output.splitlines()[-1]


@pytest.mark.parametrize(("form", "name"), in_both_forms("recovery.py"))
def test_recovery(recovery, form, name):
    recovery[form].verify(name)


@pytest.mark.parametrize(("form", "name"), in_both_forms("resources.py"))
def test_resources(resources, form, name):
    resources[form].verify(name)
