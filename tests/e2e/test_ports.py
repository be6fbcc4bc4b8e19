"""Nobody else can send to a run. The kernel's counts show what becomes of a stranger's bytes."""

import sys
from importlib.util import find_spec

import pytest

from support import roles, stranger
from support.apps import app, held, script, shown, start_in, started
from support.conditions import require, wait_until
from support.launched import ASK_EVERY_PE
from support.network import ADDRESSES, HOSTS

SECOND_ADDRESS = "10.77.0.102"
LARGE_ITEMS = """
    def work(item):
        return hold(item[0]), len(item[1])

    show(pool.map(work, [(n, bytes(2**17)) for n in range(8)], retries=0))
"""
THEIR_RESULTS = [[[n, 2**17] for n in range(8)]]


def datagram_ports(machines, hosts=HOSTS):
    return [(host, port) for host in hosts for port in machines.network.ports(host, "udp")]


def ports_of_pes(machines, host):
    return [p for _, p in datagram_ports(machines, [host]) if p.address[0] == ADDRESSES[host]]


@pytest.mark.parametrize("form", ["plain", "Charm4py", "charmrun"])
def test_no_port_reads_a_strangers_bytes_in_mid_run_and_with_two_addresses(two_hosts, form):
    two_hosts.driver.set(2)
    two_hosts.network.add_address("hostb", SECOND_ADDRESS)
    program = start_in(form, two_hosts, LARGE_ITEMS)
    wait_until(lambda: len(started(two_hosts)) == 4, explain=lambda: program.output)
    for host in HOSTS:
        for sender in HOSTS:
            ports = ports_of_pes(two_hosts, host)
            assert len(ports) == 3
            # The watchdog's. Those that only hold a PE's port are hidden behind that PE's.
            holders = {("0.0.0.0", port.address[1]) for port in ports}
            others = (p for p in two_hosts.network.ports(host, "udp") if p.address not in holders)
            ports += [port for port in others if port.address[0] == "0.0.0.0"]
            assert len(ports) == 4
            stranger.assert_dropped(two_hosts, host, ports, sender)
    _, a_pes_port = ports_of_pes(two_hosts, "hostb")[0].address
    for address in ADDRESSES["hostb"], SECOND_ADDRESS, "127.0.0.2":
        assert not stranger.send_hello(two_hosts, "hostb", [], (address, a_pes_port))

    listening = [port.address for host in HOSTS for port in two_hosts.network.ports(host, "tcp")]
    if form == "charmrun":
        listening = [address for address in listening if address[0] != "0.0.0.0"]  # Its own.
    for_large_items = {address for address, _ in listening}
    assert {ADDRESSES["hosta"]} <= for_large_items <= {ADDRESSES[host] for host in HOSTS}
    stranger.stay_connected(two_hosts, "hostb", listening)
    two_hosts.write("release", "")
    assert shown(program.wait(check=True)) == THEIR_RESULTS and "TCP" not in program.output


@pytest.mark.parametrize("form", ["Charm4py", "charmrun"])
def test_what_comes_during_the_start_is_never_read(two_hosts, form):
    two_hosts.driver.set(1)
    top = """
        import socket
        if socket.gethostname() == "hostb":
            until(Path("go").exists)
    """
    program = start_in(form, two_hosts, LARGE_ITEMS, top)
    waiting = 1 if form == "charmrun" else 2  # charmrun has the others forked later.
    wait_until(lambda: len(datagram_ports(two_hosts)) == waiting, explain=lambda: program.output)
    if form != "charmrun":
        assert not any(two_hosts.network.ports(host, "tcp") for host in HOSTS)
    early = [stranger.reachable(host, port) for host, port in datagram_ports(two_hosts)]
    assert stranger.send_hello(two_hosts, "hostb", early)
    wait_until(lambda: all(port.unread_bytes for _, port in datagram_ports(two_hosts)))
    filled = {port.inode for _, port in datagram_ports(two_hosts)}
    two_hosts.write("go", "")
    wait_until(lambda: len(started(two_hosts)) == 2)
    # Those sockets are closed, or still hold their bytes. Others have their ports.
    assert all(port.unread_bytes for _, port in datagram_ports(two_hosts) if port.inode in filled)
    assert set(early) <= {port.address for port in ports_of_pes(two_hosts, "hosta")}
    two_hosts.write("release", "")
    assert shown(program.wait(check=True)) == THEIR_RESULTS


def test_a_lost_pes_port_cannot_be_taken_and_a_lost_hosts_no_longer_counts(two_hosts):
    two_hosts.driver.set(2)
    then = """
    pool.map(lambda n: meet("every PE knows of the loss", n, 2), range(2))
    print("told", flush=True)
    until(Path("end").exists)
    """
    program = start_in("plain", two_hosts, LARGE_ITEMS + then, "configure(host_timeout=3)")
    wait_until(lambda: len(started(two_hosts)) == 4)
    former = [port.address for port in ports_of_pes(two_hosts, "hostb")]
    two_hosts.kill(roles.worker_of(held(two_hosts, "*.hostb.*")[0]))
    program.wait_for_output("on hostb is lost")
    for address, port in former:
        for source in (address, port), ("127.0.0.2", port):
            assert not stranger.send_hello(two_hosts, "hostb", [], source)

    two_hosts.network.crash("hostb")
    program.wait_for_output("Host hostb is lost")
    two_hosts.network.restore("hostb")
    two_hosts.write("release", "")
    program.wait_for_output("told")
    for source in former:
        stranger.assert_dropped(
            two_hosts, "hosta", ports_of_pes(two_hosts, "hosta"), "hostb", source
        )
    two_hosts.write("end", "")
    assert shown(program.wait(check=True)) == THEIR_RESULTS


def test_run_guards_a_program_that_does_not_import_the_package(two_hosts):
    two_hosts.driver.set(1)
    two_hosts.write("app.py", ASK_EVERY_PE.replace("charm.exit()", "charm.sleep(600)"))
    command = "charm-gpusched", "run", "--nodelist", two_hosts.nodelist, "app.py", "0"
    two_hosts.spawn(*command).wait_for_output("result")
    stranger.assert_dropped(two_hosts, "hosta", ports_of_pes(two_hosts, "hosta"), "hostb")


GROUP = """
    def join(library):
        here = context()
        if library == "torch":
            import torch.distributed as distributed
            for _ in range(2):
                if distributed.is_initialized():
                    distributed.destroy_process_group()
                    meet("left", here.rank, 2)
                distributed.init_process_group("gloo")
                distributed.barrier()
        else:
            import jax
            jax.distributed.initialize(num_processes=2, process_id=here.rank)
        return hold(here.rank)
"""


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_a_run_on_one_host_has_no_tcp_port_beyond_loopback_nor_has_its_group(two_hosts, library):
    require(find_spec(library), f"this test needs {library}")
    two_hosts.driver.set(2)
    body = f"show(pool.apply(join, [{library!r}], resources=PlacementGroup([Resources()] * 2)))"
    two_hosts.write("app.py", script(body, GROUP))
    program = two_hosts.spawn(sys.executable, "app.py")
    wait_until(lambda: len(started(two_hosts)) == 2, 180, lambda: program.output)
    addresses = {port.address[0] for port in two_hosts.network.ports("hosta", "tcp")}
    assert addresses and addresses <= {"127.0.0.1", "::ffff:7f00:1", "::ffff:127.0.0.1", "::1"}
    two_hosts.write("release", "")
    assert shown(program.wait(check=True)) == [[0, 1]]


def limit_filters(machines, host, size):
    setting = "/proc/sys/net/core/optmem_max"
    has_own = not machines.spawn("test", "-e", setting, host=host).wait().returncode
    require(has_own, "this test needs Linux 6.8, where each test host has its own optmem_max")
    machines.spawn("sh", "-c", f"echo {size} >{setting}", host=host).wait(check=True)


@pytest.mark.parametrize("form", ["plain", "charmrun"])
def test_a_host_without_room_for_the_filter_is_refused_unless_the_network_is_trusted(
    two_hosts, form
):
    two_hosts.driver.set(1)
    limit_filters(two_hosts, "hostb", 100)
    refused = start_in(form, two_hosts, "show(pool.size)").wait()
    assert refused.returncode and not shown(refused)
    assert "on hostb cannot be guarded: net.core.optmem_max is too low" in refused.output
    assert refused.output.count("trusted_network = true") == 1
    two_hosts.wait_until_no_process_is_left()

    two_hosts.write("charm-gpusched.toml", "trusted_network = true")
    program = start_in(form, two_hosts, LARGE_ITEMS)
    wait_until(lambda: len(started(two_hosts)) == 2)
    ports = [port for _, port in datagram_ports(two_hosts, ["hosta"])]
    assert stranger.send_hello(two_hosts, "hostb", [stranger.reachable("hosta", p) for p in ports])
    wait_until(lambda: not any(port.unread_bytes for _, port in datagram_ports(two_hosts)))
    assert not any(port.dropped_datagrams for _, port in datagram_ports(two_hosts))
    two_hosts.write("release", "")
    assert shown(program.wait(check=True)) == THEIR_RESULTS


def test_doctor_names_the_host_that_cannot_be_guarded(two_hosts):
    two_hosts.driver.set(1)
    limit_filters(two_hosts, "hostb", 100)
    report = two_hosts.cli("doctor", "--nodelist", two_hosts.nodelist, check=False)
    assert report.returncode == 1 and "on hostb cannot be guarded" in report.output


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("ports._attach = lambda *_: None", "its kernel ignores the filters"),
        ("del libcharm._offsets().slots[libcharm.AFTER_NODE_TABLE]", "hides the parts"),
        ("node_table.addresses = lambda: 1 / 0", "division by zero"),
    ],
)
def test_a_guard_that_fails_ends_the_run_before_main(local, damage, cause):
    top = f"""
        from charm_gpusched.base import ports
        from charm_gpusched.charm.internals import libcharm, node_table
        {damage}
    """
    local.write("app.py", app("show('in main')", top))
    run = local.cli("run", "--cpu-workers=1", "app.py", check=False)
    assert run.returncode == 1 and not shown(run)
    assert cause in run.output and "trusted_network = true" in run.output


def test_a_start_whose_datagrams_do_not_get_through_says_so(two_hosts):
    two_hosts.driver.set(1)
    two_hosts.spawn("ip", "rule", "add", "ipproto", "udp", "blackhole", host="hostb").wait(
        check=True
    )
    top = """
        from charm_gpusched.charm.internals import port_guard
        port_guard._LEAST_PATIENCE = 0
        configure(host_timeout=2)
    """
    program = start_in("Charm4py", two_hosts, "show('in main')", top).wait()
    assert program.returncode == 1 and "Allow UDP between the hosts" in program.output
    two_hosts.wait_until_no_process_is_left()


LARGE_JOB = """
    import sys, charm4py
    from charm_gpusched.base import ports
    from charm_gpusched.charm.internals import port_guard

    pes = int(sys.argv[1])
    table = [(f"127.1.{pe // 500}.{pe // 2 % 250 + 1}", 20_000 + pe) for pe in range(pes)]
    with ports.udp_socket() as own:
        own.bind(table[0])
        port_guard._attach_filter(own, table)
        for address in (table[-1][0], 19_999), table[-1]:
            with ports.udp_socket() as sender:
                sender.bind(address)
                sender.sendto(b"hello", table[0])
        print("heard only the last PE:", own.recvfrom(5)[1] == table[-1])
"""


@pytest.mark.parametrize(
    ("optmem_max", "pes", "words"),
    [
        (20_480, 1_024, "only the last PE: True"),
        (20_480, 2_000, "net.core.optmem_max is too low for 2,000 PEs"),
        (131_072, 4_000, "only the last PE: True"),
        (131_072, 4_100, "4,100 PEs are more than its filter can list"),
    ],
)
def test_the_largest_job_under_the_kernels_old_and_new_default(two_hosts, optmem_max, pes, words):
    limit_filters(two_hosts, "hosta", optmem_max)
    two_hosts.write("app.py", LARGE_JOB)
    assert words in two_hosts.spawn(sys.executable, "app.py", pes).wait().output
