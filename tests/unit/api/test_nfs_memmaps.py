"""The refusal of a writable memmap on NFS. The mount table is made up, and nothing is mounted."""

import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from charm_gpusched import SerializationError
from charm_gpusched.api.calls.workers import KnownWorkers
from charm_gpusched.base.model.cluster import Cluster
from charm_gpusched.caller_state.nfs_memmaps import lies_on_nfs
from support.memory_connection import MemoryConnection

MOUNTS = [("/home", "autofs"), ("/home", "nfs4"), ("/", "ext4"), ("/home/me/local", "xfs")]
MOUNTS += [("/old data", "nfs"), ("/proc/fs/nfsd", "nfsd")]
ROWS = None


@pytest.mark.parametrize(
    ("path", "is_on_nfs"),
    [
        ("/home/me/rows", True),
        ("/old data/rows", True),
        ("/home/me/local/rows", False),
        ("/home2/rows", False),
        ("/proc/fs/nfsd/rows", False),
    ],
)
def test_the_deepest_and_latest_mount_decides(path, is_on_nfs):
    assert lies_on_nfs(path, MOUNTS) == is_on_nfs


@pytest.fixture
def rows(tmp_path, monkeypatch):
    """A writable memmap, opened through a link into a folder that passes for an NFS mount."""
    (tmp_path / "nfs").mkdir()
    (tmp_path / "link").symlink_to("nfs")
    mount = SimpleNamespace(mountpoint=str(tmp_path / "nfs"), fstype="nfs4")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [mount])
    monkeypatch.setattr(MemoryConnection, "is_in_process", False)  # Or no globals are read.
    monkeypatch.setattr(
        sys.modules[__name__], "ROWS", np.memmap(f"{tmp_path}/link/rows", "u1", "w+", shape=4)
    )
    return ROWS


def count_rows(_):
    return len(ROWS)


def test_a_call_on_two_hosts_is_refused_however_the_memmap_gets_there(new_pool, rows):
    pool = new_pool(other_hosts={"b": 1})
    for function, item in (count_rows, 0), (len, rows[:2]), (callable, count_rows):
        with pytest.raises(SerializationError, match=r'on NFS.*mode="r".*return the rows'):
            pool.map(function, [item])
    assert pool.map(len, [np.memmap(rows.filename, mode="r")]) == [4]


def test_workers_on_one_host_may_write_to_it(new_pool, rows):
    assert new_pool().map(len, [rows]) == [4]
    assert new_pool(gpus=0, other_hosts={"b": 2}).map(len, [rows]) == [4]


def test_allocations_may_bring_several_nodes():
    workers = KnownWorkers()
    workers.start(Cluster((SimpleNamespace(pes=[0], devices=[]),)), allocations=2)
    assert workers.may_span_nodes
