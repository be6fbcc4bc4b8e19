from dataclasses import replace

import pytest

from charm_gpusched import ConfigError
from charm_gpusched.base.model.cluster import CpuPlace, Gpu, Survey
from charm_gpusched.base.settings.fields import Settings
from charm_gpusched.hosts.binding.bind import bind
from charm_gpusched.hosts.binding.visible_devices import allowed_gpus, visible_gpus
from support.simulation import gpus, surveys

CARDS = [
    Gpu(index, uuid) for index, uuid in enumerate(["GPU-aa11", "GPU-aa22", "GPU-bb", "GPU-cc"])
]
SLICES = [
    Gpu(0, f"MIG-{name}", slice=n, aliases=("GPU-dd", f"MIG-GPU-dd/{n + 1}/0"))
    for n, name in enumerate(["ee", "ff"])
]
JOB = {"SLURM_JOB_ID": "5"}


def bound(hosts, **settings):
    cluster, notices = bind(hosts, Settings(**settings))
    names = {d.id: (d.pe, d.gpu and d.cuda_names[d.gpu.uuid]) for d in cluster.devices}
    return names, " ".join(notices)


def one_host(cards, pes, **traits):
    return [[Survey(pe, "a", tuple(cards), **traits) for pe in range(pes)]]


@pytest.mark.parametrize(
    ("value", "indices"),
    [
        (None, [0, 1, 2, 3]),
        ("", []),
        ("2,1", [2, 1]),
        ("0,2,-1,1", [0, 2]),
        ("-1", []),
        ("1,4,2", [1]),
        ("0,0", []),
        ("0, 1", [0, 1]),
        ("1gpu2", [1]),
        ("NoDevFiles", []),
        ("GPU-bb,GPU-aa2", [2, 1]),
        ("GPU-cc,GPU-aa,GPU-bb", [3]),
        ("0,GPU-bb,1", [0]),
        ("GPU-bb,0,GPU-cc", [2]),
    ],
)
def test_the_visible_device_list_is_read_as_the_driver_reads_it(value, indices):
    assert [gpu.index for gpu in visible_gpus(value, CARDS)] == indices


@pytest.mark.parametrize(
    ("value", "slices"),
    [("MIG-ff", [1]), ("MIG-GPU-dd/1/0", [0]), ("0", [0, 1]), ("GPU-d", [0, 1])],
)
def test_mig_slices_by_each_of_their_names(value, slices):
    assert [gpu.slice for gpu in visible_gpus(value, SLICES)] == slices


@pytest.mark.parametrize(
    ("cards", "variables", "indices"),
    [
        (4, {}, []),
        (4, {"CUDA_VISIBLE_DEVICES": "0,1"}, []),
        (4, {"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_JOB_GPUS": "2,3"}, [2, 3]),
        (4, {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_JOB_GPUS": "2,3"}, [2, 3]),
        (4, {"CUDA_VISIBLE_DEVICES": "1", "SLURM_JOB_GPUS": "0", "SLURM_STEP_GPUS": "1"}, [1]),
        (4, {"SLURM_JOB_GPUS": "2,3"}, []),
        (2, {"SLURM_JOB_GPUS": "0,1", "SLURM_STEP_ID": "0"}, []),
        (2, {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_STEP_GPUS": "2,3"}, [0, 1]),
    ],
)
def test_a_slurm_job_uses_only_what_it_was_allocated(cards, variables, indices):
    assert [gpu.index for gpu in allowed_gpus(CARDS[:cards], JOB | variables)] == indices


def test_a_job_without_gpus_uses_those_that_devices_names():
    hosts = one_host(CARDS, 2, environment=JOB)
    assert "SLURM allocated no GPU" in bound(hosts)[1]
    assert bound(hosts, devices=("a:2",))[0] == {"a:2": (1, "2")}


@pytest.mark.parametrize("layout", [[[0, 1, 2], [3, 4, 5]], [[0, 2, 4], [1, 3, 5]]])
def test_the_first_pe_of_each_host_is_reserved(layout):
    hosts = [[Survey(pe, n, gpus(n, 2)) for pe in pes] for n, pes in zip("ab", layout, strict=True)]
    names, notices = bound(hosts)
    assert [pe for pe, _ in names.values()] == layout[0][1:] + layout[1][1:]
    assert list(names) == ["a:0", "a:1", "b:0", "b:1"] and not notices


def test_unequal_hosts():
    assert list(bound(surveys({"a": 1, "b": 3, "c": 0}))[0]) == ["a:0", "b:0", "b:1", "b:2"]


def test_too_few_pes_and_too_many():
    names, notice = bound(one_host(CARDS, 3))
    assert list(names) == ["a:0", "a:1"] and "a:2, a:3" in notice and "+p5" in notice
    names, notice = bound(one_host(CARDS, 7))
    assert len(names) == 4 and "2 PEs without a GPU" in notice


def test_each_pe_stays_inside_its_own_visible_devices():
    lists = ["3", "0,1", "0", "3"]
    host = [
        Survey(pe, "a", tuple(CARDS), None, {"CUDA_VISIBLE_DEVICES": f})
        for pe, f in enumerate(lists)
    ]
    assert bound([host])[0] == {"a:1": (1, "1"), "a:0": (2, "0"), "a:3": (3, "3")}


def test_pes_in_cgroups_of_their_own_each_call_their_gpu_zero():
    host = [Survey(pe, "a", (Gpu(0, f"GPU-{n}", bus_id=n),)) for pe, n in enumerate("bba")]
    assert bound([host])[0] == {"a:1": (1, "0"), "a:0": (2, "0")}


def test_uuids_are_written_where_an_index_would_not_do():
    inherited = one_host(CARDS, 2, environment={"CUDA_VISIBLE_DEVICES": "GPU-b"})
    assert bound(inherited)[0] == {"a:2": (1, "GPU-bb")}
    assert bound(one_host(SLICES, 3))[0] == {"a:0/0": (1, "MIG-ee"), "a:0/1": (2, "MIG-ff")}
    names, notice = bound(one_host([CARDS[0], Gpu(1, "", fault="GPU is lost"), CARDS[2]], 3))
    assert names == {"a:0": (1, "0"), "a:2": (2, "GPU-bb")} and "a:1 (GPU is lost)" in notice


def test_devices_and_exclude_devices():
    hosts = surveys({"a.example.org": 2, "b": 2})
    assert list(bound(hosts, devices=("a:1", "GPU-b-0"))[0]) == ["a.example.org:1", "b:0"]
    assert list(bound(hosts, exclude_devices=("0", "b"))[0]) == ["a.example.org:1"]
    assert "names c:0" in bound(hosts, exclude_devices=("c:0",))[1]


def test_without_any_gpu_the_workers_are_cpus():
    names, notice = bound(one_host([], 3))
    assert list(names) == ["a:cpu0", "a:cpu1"] and "tasks run on 2 CPU workers" in notice


@pytest.mark.parametrize(
    ("hosts", "settings", "words"),
    [
        (one_host(CARDS, 1), {}, r"charmrun \+p5 app.py"),
        (
            one_host(CARDS, 1, environment={"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "6"}),
            {},
            "Leave srun out",
        ),
        ([host[:1] for host in surveys({"a": 2, "b": 2})], {}, r"No PE is left.*\+p6"),
        (one_host([], 3), {"require_gpus": True}, "No NVIDIA GPU was found"),
        (one_host([], 3, environment=JOB | {"SLURM_GPUS_ON_NODE": "1"}), {}, "require_gpus"),
        (one_host([], 3, driver_fault="version mismatch"), {}, "does not work: version mismatch"),
        (one_host([replace(CARDS[0], fault="lost")], 3), {}, "No GPU works"),
        (one_host(CARDS, 3), {"devices": ("a:7",)}, "names a:7, but the GPUs here are: a:0"),
        (one_host(CARDS, 3, slurm_job_left_behind="5"), {}, "over ssh"),
        (surveys({"a": 1, "b": 1}, environment={"SLURMD_NODENAME": "a"}), {}, "mpiexec copied"),
    ],
)
def test_what_cannot_work_is_an_error_with_its_fix(hosts, settings, words):
    with pytest.raises(ConfigError, match=words):
        bound(hosts, **settings)


def test_the_default_policy_trusts_slurm():
    allocated = JOB | {"SLURM_JOB_GPUS": "0", "CUDA_VISIBLE_DEVICES": "0"}
    for environment, policy in ({}, "free_memory"), (allocated, "any"):
        cluster, _ = bind(one_host(CARDS, 2, environment=environment), Settings())
        assert cluster.devices[0].policy == policy


def test_a_step_with_fewer_gpus_than_the_batch_script_is_noticed():
    step = {"SLURM_STEP_ID": "0", "SLURM_STEP_GPUS": "0,1", "CUDA_VISIBLE_DEVICES": "0,1"}
    hosts = one_host(CARDS, 3, environment=JOB | step | {"SLURM_JOB_GPUS": "0,1,2,3"})
    assert "granted this job 4 GPUs, but the run can use only 2" in bound(hosts)[1]


def shares(near, cpus, places):
    cards = [Gpu(n, f"GPU-{n}", near_cores=frozenset(cpus)) for n, cpus in enumerate(near)]
    hosts = one_host(cards, len(cards) + 1, cores=frozenset(cpus), cpu_places=places)
    return [set(device.cores) for device in bind(hosts, Settings())[0].devices]


def test_a_dgx_a100_shares_out_whole_cores_near_ones_first():
    # Two sockets of four NUMA nodes of 16 cores. CPU n + 128 is the other thread of CPU n.
    places = {cpu: CpuPlace(cpu % 128 // 64, cpu % 128) for cpu in range(256)}
    nodes = 3, 3, 1, 1, 7, 7, 5, 5
    near = [{cpu for cpu in places if cpu % 128 // 16 == node} for node in nodes]
    found = shares(near, range(256), places)
    assert set().union(*found) == set(range(256))
    for share, close, node in zip(found, near, nodes, strict=True):
        assert (len(share), len(share & close)) == (32, 16)
        assert share == {cpu ^ 128 for cpu in share}
        assert {places[cpu].socket for cpu in share} == {node // 4}


@pytest.mark.parametrize(
    ("near", "cpus", "expected"),
    [
        ([[], []], range(4), [{0, 1}, {2, 3}]),
        ([[], []], range(6), [{0, 1}, {2, 3}]),
        ([[], [0, 1]], range(4), [{2, 3}, {0, 1}]),
        ([[], []], range(2), [{0}, {1}]),
        ([[], [], []], range(2), [{0, 1}] * 3),
    ],
)
def test_hyperthreads_are_parted_only_if_cores_are_too_few(near, cpus, expected):
    assert shares(near, cpus, {cpu: CpuPlace(0, cpu & ~1) for cpu in cpus}) == expected
