"""Large values between hosts: over TCP, in a tree, and through Charm++ where that fails."""

import pytest

from support.apps import shown, start_in
from support.conditions import wait_until

SIZE = 8 * 2**20
TOP = f"""
    import random, zlib
    configure(host_timeout=3)
    def data(seed):
        return random.Random(seed).randbytes({SIZE})
    def on(host, function, *values):
        return pool.apply_async(function, values, resources=Resources(gpus=0, device=host))
    def wait_for_test():
        pool.apply(abs, [1])
        show("started")
        until(Path("release").exists)
"""


def launch(machines, form, body):
    machines.driver.set(1)
    program = start_in(form, machines, body, TOP)
    program.wait_for_output("started")
    return program


def release(machines):
    (machines.directory / "release").touch()


@pytest.mark.parametrize("form", ["plain", "charmrun"])
def test_where_a_firewall_drops_tcp_values_go_through_charm(two_hosts, form):
    body = """
        wait_for_test()
        show([on("hostb", bytes.upper, data(n)).get() == data(n).upper() for n in range(2)])
    """
    program = launch(two_hosts, form, body)
    two_hosts.network.block_new_tcp_ports("hosta")
    release(two_hosts)
    assert shown(program.wait(check=True))[1] == [True, True]
    assert program.output.count("gets no TCP connection to hosta (10.77.0.1, port 20") == 1


def test_a_shared_value_is_sent_once_and_survives_the_host_that_passes_it_on(five_hosts):
    body = """
        wait_for_test()
        for seed in range(2):
            value = pool.put(data(seed))
            futures = [on(f"host{letter}", zlib.crc32, value) for letter in "bcde"]
            right = 0
            for future in futures:
                try:
                    right += future.get() == zlib.crc32(data(seed))
                except UnschedulableError:
                    pass
            show(right)
            until(Path("throttled").exists)
    """
    network, others = five_hosts.network, five_hosts.hosts[1:]
    program = launch(five_hosts, "Charm4py", body)
    release(five_hosts)
    wait_until(lambda: shown(program)[1:], 60, lambda: program.output)
    assert SIZE < network.bytes_sent("hosta") < 1.5 * SIZE

    before = {host: network.bytes_sent(host) for host in others}

    def passed_on(host):
        return network.bytes_sent(host) - before[host]

    network.throttle("hosta", "8mbit")
    (five_hosts.directory / "throttled").touch()
    wait_until(lambda: passed_on(max(others, key=passed_on)) > SIZE / 8)
    network.crash(max(others, key=passed_on))
    network.unthrottle("hosta")
    assert shown(program.wait(check=True))[1:] == [4, 3]
    assert "TCP" not in program.output
    five_hosts.wait_until_no_process_is_left()
