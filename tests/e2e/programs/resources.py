"""Resources, groups and shared data, on two hosts with two GPUs each and 20 CPUs."""

import functools
import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from charm_gpusched import (
    ConfigError,
    PlacementGroup,
    Resources,
    UnschedulableError,
    configure,
    context,
    pool,
    requires,
)
from support import fake_cuda
from support.cases import meet, raises, until
from support.forms import charm4py_only, run_checks, sleep

configure(host_cpus=20)


def visible(_):
    return os.environ["CUDA_VISIBLE_DEVICES"]


def at_once(place, count, resources, report=visible):
    """Run `count` tasks that can only end together, and show that one more does not start."""

    def task(number):
        meet(place, number, count + 1)
        return context().host, report(number)

    future = pool.map_async(task, range(count + 1), resources=resources)
    until(lambda: Path(place).is_dir() and len(os.listdir(place)) >= count, sleep)
    assert pool.status()["tasks"]["running"] == count
    Path(place, "main").touch()
    return sorted(future.get()[:count])


def memory_files():
    """The large memory files that this run's processes hold open or mapped, on either host."""
    found = set()
    for host in "hosta", "hostb":
        command = os.environ["CONV_RSH"], host, f"{sys.executable} -m support.memory_files"
        found |= {(host, inode) for inode in subprocess.check_output(command).split()}
    return found


def check_exactly_the_four_gpus_work_at_once():
    def task(number):
        meet("four", number, 4)
        here = context()
        assert fake_cuda.visible_uuids() == here.gpu_uuids
        return here.host, here.gpu_ids, visible(0), os.environ["CUDA_DEVICE_ORDER"]

    assert sorted(pool.map(task, range(4), scheduler="per_host")) == [
        (host, [index], str(index), "PCI_BUS_ID") for host in ("hosta", "hostb") for index in (0, 1)
    ]
    assert pool.size == 4


@charm4py_only  # A plain caller's sys.path travels.
def check_a_module_that_one_host_lacks():
    import only_on_hosta

    assert pool.map(only_on_hosta.host, [0], resources=Resources(device="hostb")) == ["hostb"]


def check_cpu_budgets():
    def threads(_):
        return visible(0), os.environ["OMP_NUM_THREADS"]

    places = at_once("cpus", 6, Resources(gpus=0, cpus=3, device="hostb"), threads)
    assert places == [("hostb", ("", "3"))] * 6
    at_once("more cpus", 1, Resources(gpus=0, cpus=12, device="hostb"))


def check_a_runner_is_pinned_to_its_share_of_the_cores():
    def cores(_):
        return sorted(os.sched_getaffinity(0))

    first, second = (cores for _, cores in at_once("cores", 2, Resources(device="hosta"), cores))
    assert len(first) == len(second) == max(1, len(os.sched_getaffinity(0)) // 2)


def check_shares_set_the_frameworks_caps():
    def caps(_):
        names = (
            "XLA_PYTHON_CLIENT_MEM_FRACTION",
            "CUPY_GPU_MEMORY_LIMIT",
            "TF_FORCE_GPU_ALLOW_GROWTH",
        )
        return [visible(0), *map(os.environ.get, names)]

    places = at_once("shares", 4, Resources(gpus=0.25, device="hostb:1"), caps)
    assert places == [("hostb", ["1", "0.2250", "25%", "true"])] * 4
    at_once("by size", 3, Resources(gpu_memory="5 GB", device="hosta:0"))


def check_two_gpus_in_one_process():
    places = at_once("pairs", 2, Resources(gpus=2), lambda _: len(fake_cuda.visible_uuids()))
    assert places == [("hosta", 2), ("hostb", 2)]


def check_requires_and_what_beats_it():
    @requires(gpus=0)
    def plain(_):
        return len(context().gpu_ids)

    @requires(lambda size: Resources(gpus=size))
    def sized(_):
        return len(context().gpu_ids)

    assert pool.map(plain, [0]) == pool.map(functools.partial(plain), [0]) == [0]
    assert pool.map(plain, [0], resources=Resources()) == [1]
    assert pool.map(sized, [2, 0, 1]) == [2, 0, 1]


def check_refusals_come_before_anything_runs():
    with raises(UnschedulableError, "gpus=3", "2 GPUs of 16GiB"):
        pool.map_async(lambda _: Path("ran").touch(), [1, 3], resources=lambda n: Resources(gpus=n))
    assert not Path("ran").exists()


@charm4py_only
def check_several_gpus_are_refused_in_the_worker_pe():
    with raises(ConfigError, "needs a runner"):
        pool.map(visible, [0], resources=Resources(gpus=2), isolate=False)


def check_a_group_with_a_head_that_has_no_gpu():
    def rank(_):
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"
        return (
            context().rank,
            context().world_size,
            len(context().gpu_ids),
            *map(os.environ.get, names),
        )

    group = PlacementGroup([Resources(gpus=0, cpus=1)] + [Resources()] * 4)
    (ranks,) = pool.map(rank, [0], resources=group)
    assert [r[:6] for r in ranks] == [(n, 5, min(n, 1), str(n), "5", "0") for n in range(5)]
    assert len({r[6:] for r in ranks}) == 1


def check_mpi_allreduce_in_two_groups_at_once():
    def allreduce(offset):
        here = context()
        meet("mpi", f"{offset}.{here.rank}", 4)
        total = np.zeros(1)
        here.comm.Allreduce(np.array([offset + here.rank], float), total)
        return here.comm.rank, here.comm.size, total[0], here.host, os.environ["MASTER_PORT"]

    group = PlacementGroup([Resources()] * 2, "STRICT_SPREAD", mpi=True)
    results = pool.map(allreduce, [10, 20], resources=group)
    for ranks, total in zip(results, [21, 41], strict=True):
        assert [rank[:3] for rank in ranks] == [(0, 2, total), (1, 2, total)]
        assert {rank[3] for rank in ranks} == {"hosta", "hostb"}


def check_an_mpi_group_is_retried_as_one():
    def gather(_):
        here = context()
        if here.rank == 2 and not here.attempt:
            os._exit(1)
        return here.comm.allgather(here.attempt)

    group = PlacementGroup([Resources()] * 4, "SPREAD", mpi=True)
    assert pool.map(gather, [0], resources=group) == [[[1] * 4] * 4]


def check_a_ranks_exception_stops_the_others():
    def fail(_):
        return 1 / 0 if context().rank else until(lambda: False)

    with raises(ZeroDivisionError, "rank 1"):
        pool.map(fail, [0], resources=PlacementGroup([Resources()] * 2))


def check_put_arrives_wherever_it_sits_with_one_copy_for_each_host():
    array = np.arange(2**19)
    handle = pool.put(array)

    def describe(nested, bound):
        seen = [nested[0]["a"], bound, handle, context().state]
        meet("put", context().index, 4)
        return {(int(value.sum()), value.flags.writeable) for value in seen}

    task = functools.partial(describe, bound=handle)
    options = {"initializer": np.asarray, "initargs": [handle]}
    assert pool.map(task, [[{"a": handle}]] * 4, **options) == [{(array.sum(), True)}] * 4
    assert len(memory_files()) == 2


def check_put_data_is_freed_with_its_handle():
    def touch(array):
        meet("freed", context().index, 4)
        return array[0]

    handle = pool.put(np.ones(2**19))
    assert pool.map(touch, [handle] * 4) == [1] * 4
    assert pool.apply_async(functools.partial(len, handle)).get() == 2**19
    assert memory_files()
    del handle
    until(lambda: not memory_files(), sleep, timeout=10)


def check_large_items_and_results_cross_hosts_and_are_freed():
    gc.disable()  # A collection would hide a cycle that holds them.
    arrays = [np.random.default_rng(seed).random(400_001) for seed in range(8)]
    results = pool.map(np.negative, arrays, resources=lambda _: Resources(device="hostb"))
    assert all(np.array_equal(-sent, back) for sent, back in zip(arrays, results, strict=True))
    assert pool.map(lambda n: b"x" * n, [70_000] * 600) == [b"x" * 70_000] * 600
    del results
    until(lambda: not memory_files(), sleep, timeout=10)
    gc.enable()


@charm4py_only  # It looks for those of its own PE.
def check_runners_have_no_rank_variables():
    (names,) = pool.map(lambda _: set(os.environ), [0], resources=Resources(device="hostb"))
    assert not names & {"NETSTART", "CmiMyNode", "PMI_RANK", "SLURM_PROCID", "SLURM_NTASKS"}
    assert "PMI_RANK" in os.environ and "mpi4py.MPI" not in sys.modules


run_checks()
