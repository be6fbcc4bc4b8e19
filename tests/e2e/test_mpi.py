"""Groups with mpi=True on MPICH, on Open MPI 5, and without mpi4py."""

import os
import sys

import pytest

from support.apps import app, shown
from support.environments import borrowing_venv, with_open_mpi
from support.network import HOSTS

TOP = """
    import numpy

    if "RANK" in os.environ:  # As the top of an MPI program does.
        from mpi4py import MPI
        MPI.COMM_WORLD.Get_rank()

    def exchange(offset):
        here = context()
        comm = here.comm
        sent = numpy.full((comm.size, 50_000), offset + comm.rank)
        received = numpy.empty_like(sent)
        comm.Alltoall(sent, received)
        assert (received.T == offset + numpy.arange(comm.size)).all()
        if MPI.get_vendor()[0] == "Open MPI":  # These make files, after its folder has gone.
            MPI.Win.Allocate(8, comm=comm).Free()
            MPI.File.Open(comm, f"file-{offset}", MPI.MODE_CREATE | MPI.MODE_WRONLY).Close()
        assert (comm.rank, fake_cuda.visible_uuids()) == (here.rank, here.gpu_uuids)
        assert os.environ["SLURM_CLUSTER_NAME"] == "kept" and "PMIX_RANK" not in os.environ
        return MPI.get_vendor()[0], here.host, comm.allreduce(offset)

    def crash_once(_):
        if context().rank == 2 and not context().attempt:
            os._exit(1)
        return context().comm.allgather(context().attempt)

    def fail(_):
        return 1 / 0 if context().rank == 1 else context().comm.barrier()

    def group(size, strategy):
        return PlacementGroup([Resources()] * size, strategy, mpi=True)
"""


@pytest.mark.parametrize("library", ["MPICH", "Open MPI"])
def test_groups_work_on_one_host_and_across_two_and_leave_nothing(two_hosts, tmp_path, library):
    python = with_open_mpi(tmp_path / "a venv") if library == "Open MPI" else sys.executable
    two_hosts.driver.set(2)
    body = """
        for size, strategy in (2, "STRICT_PACK"), (2, "STRICT_SPREAD"), (4, "SPREAD"):
            offsets = [10, 20][: 4 // size]  # As many groups as fit at once.
            show(pool.map(exchange, offsets, resources=group(size, strategy), retries=0))
        show(pool.map(crash_once, [0], resources=group(4, "SPREAD")))
        with raises(ZeroDivisionError, "rank 1"):
            pool.map(fail, [0], resources=group(4, "SPREAD"), retries=0)
    """
    two_hosts.write("app.py", app(body, TOP))
    command = python, "-m", "charm_gpusched", "run", "--nodelist", "nodes", "app.py"
    program = two_hosts.spawn(*command, env={"SLURM_CLUSTER_NAME": "kept"}).wait(180, check=True)

    *exchanges, retried = shown(program)
    for groups, size, hosts in zip(exchanges, (2, 2, 4), (1, 2, 2), strict=True):
        for ranks, offset in zip(groups, (10, 20)[: 4 // size], strict=True):
            assert [(vendor, total) for vendor, _, total in ranks] == [
                (library, offset * size)
            ] * size
            assert len({host for _, host, _ in ranks}) == hosts
    assert retried == [[[1] * 4] * 4]
    two_hosts.wait_until_no_process_is_left()
    assert [os.listdir(two_hosts.network.path(host, "/dev/shm")) for host in HOSTS] == [[], []]


def test_a_rank_that_dies_while_it_joins_leaves_nothing(two_hosts, tmp_path):
    python = with_open_mpi(tmp_path / "venv")
    two_hosts.driver.set(1)
    body = """
        with raises(TaskCrashedError):
            pool.map(abs, [1], resources=group(2, "STRICT_SPREAD"), retries=0)
    """
    two_hosts.write("app.py", app(body, TOP))
    command = python, "-m", "charm_gpusched", "run", "--nodelist", "nodes", "app.py"
    two_hosts.spawn(*command, env={"OMPI_MCA_pml": "missing"}).wait(check=True)
    two_hosts.wait_until_no_process_is_left()
    assert [os.listdir(two_hosts.network.path(host, "/dev/shm")) for host in HOSTS] == [[], []]


def refusal(local, python, *words, env=None):
    local.driver.set(2)
    body = f"""
        group = [Resources()] * 2
        with raises(ConfigError, *{words!r}):
            pool.map(abs, [1], resources=PlacementGroup(group, mpi=True))
        show(pool.map(abs, [-1], resources=PlacementGroup(group)))
    """
    local.write("app.py", app(body))
    program = local.spawn(python, "-m", "charm_gpusched", "run", "app.py", env=env)
    assert shown(program.wait(check=True)) == [[[1, 1]]]


def test_without_mpi4py_a_group_says_what_to_install(local, tmp_path):
    python = borrowing_venv(tmp_path / "venv", without=("mpi4py",))
    refusal(local, python, "pip install mpi4py", "the extra `mpi`", "pip install mpich")


@pytest.mark.parametrize("launcher", ["MPICH", "Open MPI"])
def test_one_librarys_mpiexec_with_the_other_library_is_named(local, tmp_path, launcher):
    pythons = [sys.executable, with_open_mpi(tmp_path / "venv")]
    libraries = [tmp_path / "venv/lib", f"{sys.prefix}/lib"]
    chosen = launcher == "Open MPI"
    refusal(local, pythons[chosen], "Keep just one", env={"MPI4PY_LIBMPI": libraries[chosen]})
