"""`run --nodelist`, against a real sshd on each test host."""

import signal
import sys

import psutil
import pytest

from support import daemons
from support.apps import app, shown, started
from support.conditions import wait_until
from support.launched import ALL_AT_ONCE, ASK_EVERY_PE, ENDLESS, gpus, result
from support.machines import TESTS
from support.network import Network

RUN = "run", "--nodelist", "nodes", "app.py"


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with Network(tmp_path_factory.mktemp("network")) as hosts:
        yield hosts


@pytest.fixture(scope="module")
def ssh_folder(network, tmp_path_factory):
    with daemons.sshd(network, tmp_path_factory.mktemp("sshd")) as folder:
        yield folder


@pytest.fixture
def hosts(two_hosts, ssh_folder):
    del two_hosts.environment["CONV_RSH"]
    two_hosts.environment["PATH"] = f"{ssh_folder}:{two_hosts.environment['PATH']}"
    two_hosts.driver.set(1)
    return two_hosts


def test_the_template_uses_unequal_hosts_and_keeps_a_gpu_list_to_its_own(hosts):
    hosts.driver.set(3, "hosta")
    hosts.driver.set(2, "hostb")
    hosts.write("app.py", ALL_AT_ONCE)
    template = TESTS.parent / "jobscripts" / "ssh_nodelist.sh"
    run = hosts.spawn("bash", template, env={"CUDA_VISIBLE_DEVICES": "2"}).wait(check=True)
    assert result(run.output) == gpus(hosts, hosta=[2], hostb=[0, 1])


def test_pes_get_the_interpreter_the_environment_and_the_nodelists_options(hosts):
    # By its address, this host too is reached over ssh.
    hosts.write("nodes", "root@10.77.0.1\r\nhost hostb ++nice 3 ++setup export SITE=b\r\n")
    hosts.write("app.py", ASK_EVERY_PE)
    question = """[socket.gethostname(), sys.prefix, os.getcwd(), os.getenv("ODD"),
        os.getenv("CUDA_VISIBLE_DEVICES"), os.getenv("SITE"), os.nice(0)]"""
    odd = 'it\'s "$(id)"\n}'
    run = hosts.cli(*RUN, question, env={"ODD": odd, "CUDA_VISIBLE_DEVICES": "0"})
    alike, nice = [sys.prefix, str(hosts.directory), odd], psutil.Process().nice()
    on_a, on_b = ["hosta", *alike, "0", None, nice], ["hostb", *alike, None, "b", nice + 3]
    assert result(run.output) == [on_a, on_a, on_b, on_b]


def test_an_import_error_on_one_host_shows_its_traceback_and_the_host(hosts):
    on_hostb = "import socket\nif socket.gethostname() == 'hostb':\n    import only_on_hosta\n"
    hosts.write("app.py", on_hostb + "from charm4py import charm\ncharm.start(lambda args: 0)")
    run = hosts.cli(*RUN, check=False)
    assert run.returncode == 1
    assert 'app.py", line 3' in run.output and "bootstrap" not in run.output
    assert "No module named 'only_on_hosta'" in run.output and "on hostb" in run.output
    hosts.wait_until_no_process_is_left()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_leaves_nothing_on_any_host(hosts, number):
    hosts.write("app.py", ENDLESS)
    run = hosts.spawn("charm-gpusched", *RUN)
    run.wait_for_output("working", count=2)
    hosts.send_signal(run, number)
    assert run.wait().returncode == -number
    hosts.wait_until_no_process_is_left()


def test_a_cut_link_ends_the_run_on_both_sides_without_survive_losses(hosts):
    hosts.write("app.py", ENDLESS)
    env = {"CHARM_GPUSCHED_HOST_TIMEOUT": 3, "CHARM_GPUSCHED_SURVIVE_LOSSES": "no"}
    run = hosts.spawn("charm-gpusched", *RUN, env=env)
    run.wait_for_output("working", count=2)
    hosts.network.cut("hostb")
    try:
        assert run.wait().returncode == 1
        assert "Host hostb is lost" in run.output
        hosts.wait_until_no_process_is_left(30)
    finally:
        hosts.network.restore("hostb")


def test_the_run_outlives_a_cut_link(hosts):
    hosts.write("app.py", app("show(pool.map(hold, range(2)))"))
    run = hosts.spawn("charm-gpusched", *RUN, env={"CHARM_GPUSCHED_HOST_TIMEOUT": 3})
    wait_until(lambda: len(started(hosts)) == 2)
    hosts.network.cut("hostb")
    try:
        run.wait_for_output("Host hostb is lost")
        (hosts.directory / "release").touch()
        assert shown(run.wait(check=True)) == [[0, 1]]
        hosts.wait_until_no_process_is_left()
    finally:
        hosts.network.restore("hostb")


def test_a_host_that_goes_silent_before_the_pool_has_started_ends_the_run(hosts):
    hosts.write("nodes", "hosta\nhostb")
    hosts.write("app.py", app("show('in main'); until(Path('go').exists); pool.map(abs, [1])"))
    run = hosts.spawn("charm-gpusched", *RUN, env={"CHARM_GPUSCHED_HOST_TIMEOUT": 4})
    run.wait_for_output("in main")
    hosts.network.cut("hostb")
    try:
        hosts.write("go", "")
        assert run.wait().returncode == 1
        assert "Host hostb has not answered for 4 s" in run.output
    finally:
        hosts.network.restore("hostb")
    hosts.wait_until_no_process_is_left(30)


def test_a_launcher_that_is_cut_off_from_pe_0_ends_after_the_pools_own_timeout(hosts):
    hosts.write("nodes", "hostb")
    hosts.write("app.py", app("pool.map(hold, 'a')", "configure(host_timeout=4)"))
    run = hosts.spawn("charm-gpusched", *RUN)
    wait_until(lambda: started(hosts))
    hosts.network.cut("hostb")
    try:
        assert run.wait().returncode == 1
        assert "Host hostb has not answered for 4 s" in run.output
    finally:
        hosts.network.restore("hostb")
    hosts.wait_until_no_process_is_left(30)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("hosta\nhostc", "Could not resolve hostname hostc"),
        ("host hostb ++login nobody-here", "Permission denied"),
        ("host hostb ++pathfix / /elsewhere/", "No such file or directory"),
        ("hostb\n10.77.0.2", "both called hostb"),
    ],
)
def test_a_host_that_cannot_be_used_is_explained(hosts, nodes, message):
    hosts.write("nodes", nodes)
    plan = hosts.cli("plan", "--nodelist", "nodes", check=False)
    assert plan.returncode == 1 and message in plan.output


def test_a_host_that_would_announce_a_loopback_address_is_refused(hosts):
    # With a second interface, such as Docker's, Charm++ goes by what /etc/hosts says.
    nameless = hosts.write("etc-hosts", "127.0.0.1 localhost\n")
    damage = f"""
        ip link add name docker0 up type bridge
        ip address add 10.78.0.1/24 dev docker0
        mount --bind {nameless} /etc/hosts
    """
    hosts.spawn("sh", "-ec", damage, host="hostb").wait(check=True)
    try:
        hosts.write("app.py", ENDLESS)
        run = hosts.cli(*RUN, check=False)
    finally:
        repair = "ip link delete docker0; umount /etc/hosts"
        hosts.spawn("sh", "-ec", repair, host="hostb").wait(check=True)
    assert "hostb at 0.0.0.0" in run.output and "/etc/hosts" in run.output
