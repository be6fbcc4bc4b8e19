from types import SimpleNamespace

import psutil
import pytest

from charm_gpusched.base.model.readings import MemoryReading
from charm_gpusched.hosts.limits import Cgroups, cpu_limit, memory_limit

MIB = 2**20


def cgroups(root, membership, mounts, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    (root / "cgroup").write_text(membership)
    lines = [f"1 2 0:3 {inside} {root / at} rw - {kind}" for inside, at, kind in mounts]
    (root / "mountinfo").write_text("\n".join(lines))
    return Cgroups(root)


def test_version_2_takes_the_least_limit_up_the_path(tmp_path):
    files = {
        "v2/job/memory.max": 100 * MIB,
        "v2/job/memory.current": 70 * MIB,
        "v2/job/memory.stat": f"anon 1\ninactive_file {20 * MIB}\nactive_file {10 * MIB}",
        "v2/job/cpu.max": "50000 100000",
        "v2/job/task/memory.max": "max",
        "v2/job/task/cpu.max": "max 100000",
    }
    found = cgroups(tmp_path, "0::/job/task", [("/", "v2", "cgroup2 cgroup2 rw")], files)
    assert found.memory()[1:] == [MemoryReading(available=60 * MIB, limit=100 * MIB)]
    assert cpu_limit(found, {}) == 0.5 and memory_limit(found, {}) == 100 * MIB


def test_a_quick_reading_follows_known_limits_and_leaves_new_ones_to_the_next_search(tmp_path):
    files = {"v2/job/memory.max": 100 * MIB, "v2/job/task/memory.max": "max"}
    found = cgroups(tmp_path, "0::/job/task", [("/", "v2", "cgroup2 cgroup2 rw")], files)

    def limits(seek):
        return [reading.limit // MIB for reading in found.memory(seek_new_limits=seek)[1:]]

    assert limits(seek=False) == [100]
    (tmp_path / "v2/job/memory.max").write_text(str(90 * MIB))
    (tmp_path / "v2/job/task/memory.max").write_text(str(50 * MIB))
    assert limits(seek=False) == [90]
    assert limits(seek=True) == limits(seek=False) == [50, 90]


def test_reclaimable_kernel_caches_count_as_free(tmp_path):
    files = {
        "v2/memory.max": 100 * MIB,
        "v2/memory.current": 95 * MIB,
        "v2/memory.stat": f"slab_reclaimable {80 * MIB}\nslab_unreclaimable {MIB}\nslab {81 * MIB}",
    }
    found = cgroups(tmp_path, "0::/", [("/", "v2", "cgroup2 cgroup2 rw")], files)
    assert found.memory()[1].available == 85 * MIB


@pytest.mark.parametrize(("cached", "available"), [(60, 55), (4, 5)])
def test_zfs_cache_counts_as_free_down_to_its_minimum(tmp_path, monkeypatch, cached, available):
    rows = {"hits": 99, "c_min": 10, "c_max": 70, "size": cached, "l2_size": 900}
    lines = [f"{name:32}4    {value * MIB}" for name, value in rows.items()]
    (tmp_path / "arcstats").write_text("\n".join(["name   type data", *lines]))
    monkeypatch.setattr("charm_gpusched.hosts.limits._ZFS_STATISTICS", tmp_path / "arcstats")
    machine = SimpleNamespace(available=5 * MIB, total=100 * MIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    assert Cgroups(tmp_path).memory() == [MemoryReading(available * MIB, 100 * MIB)]


def test_version_1_in_a_container_that_mounts_only_its_own_part(tmp_path):
    files = {
        "memory/memory.limit_in_bytes": 200 * MIB,
        "memory/inner/memory.limit_in_bytes": 2**63 - 4096,
        "cpu/cpu.cfs_quota_us": 25000,
        "cpu/cpu.cfs_period_us": 100000,
        "cpu/inner/cpu.cfs_quota_us": -1,
    }
    mounts = [
        ("/box", "memory", "cgroup cgroup rw,memory"),
        ("/box", "cpu", "cgroup x cpu,cpuacct"),
    ]
    found = cgroups(tmp_path, "4:memory:/box/inner\n2:cpu,cpuacct:/box/inner", mounts, files)
    assert cpu_limit(found, {}) == 0.25 and memory_limit(found, {}) == 200 * MIB


@pytest.mark.parametrize(
    ("variables", "mebibytes"),
    [
        ({"SLURM_MEM_PER_NODE": "300"}, 300),
        ({"SLURM_MEM_PER_CPU": "50", "SLURM_CPUS_ON_NODE": "4"}, 200),
        ({"SLURM_MEM_PER_NODE": "9", "SLURM_MEM_PER_CPU": "50", "SLURM_CPUS_ON_NODE": "4"}, 200),
        ({"SLURM_MEM_PER_GPU": "50", "SLURM_GPUS_ON_NODE": "2"}, 100),
    ],
)
def test_slurm_limits_hold_without_a_cgroup(tmp_path, variables, mebibytes):
    none = Cgroups(tmp_path)
    assert memory_limit(none, variables) == mebibytes * MIB
    assert memory_limit(none, {"SLURM_MEM_PER_NODE": "0"}) == none.memory()[0].limit
    assert cpu_limit(none, {"SLURM_CPUS_ON_NODE": "1"}) == 1
