"""A SLURM cluster on the two test hosts, whose daemons run for a whole file of tests."""

import contextlib

import pytest

from support import daemons
from support.batch_jobs import queue
from support.conditions import wait_until
from support.machines import TwoHosts
from support.network import Network


@pytest.fixture(scope="module")
def slurm_network(as_root, tmp_path_factory):
    with Network(tmp_path_factory.mktemp("network")) as hosts:
        yield hosts


@pytest.fixture(scope="module")
def slurm(slurm_network, tmp_path_factory):
    with daemons.slurm(slurm_network, tmp_path_factory.mktemp("slurm")) as running:
        yield running


@pytest.fixture
def cluster(tmp_path, driver_libraries, slurm_network, slurm):
    """Like `two_hosts`. Each test leaves the queue empty."""
    with contextlib.closing(TwoHosts(tmp_path, driver_libraries, slurm_network)) as machines:
        machines.environment["SLURM_CONF"] = str(slurm)
        machines.driver.set(daemons.GPUS_PER_NODE)
        yield machines
        machines.spawn("scancel", "--me").wait()
        wait_until(lambda: not queue(machines), 90)
