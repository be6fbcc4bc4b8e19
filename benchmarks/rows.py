"""The rows of the benchmark's table, and the floors that this pool must keep in them."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

CHARM, PLAIN, STOCK = "Charm4py", "plain", "charm.pool"
LOKY, MPI, RAY, DASK = "loky", "mpi4py.futures", "Ray", "Dask"
TORCH = "torch.multiprocessing"
OURS = CHARM, PLAIN
POOLS = *OURS, STOCK, LOKY, MPI, RAY, DASK
COLUMNS = *POOLS, TORCH


Floor = Callable[[float, Mapping[str, float]], bool]
"""Takes a figure of ours and those of the peers in the same run, and returns whether it will do."""


class Row(NamedTuple):
    """A function of workloads.py, which runs on a pool that has already started."""

    workload: str
    title: str
    pools: tuple[str, ...] = OURS
    floor: Floor | None = None
    hosts: int = 1
    """One, or five of which the first has no GPU."""


class ColdRow(NamedTuple):
    """A function of cold.py, which runs as a program of its own with a heavy import."""

    workload: str
    title: str
    pools: tuple[str, ...]
    floor: Floor | None = None
    heavy: str = "time"
    """What the import costs. See heavy.py."""
    runs_once: bool = False


def at_least(bound):
    return lambda ours, _: ours >= bound


def at_most(bound):
    return lambda ours, _: ours <= bound


def times_the_best_peer(factor):
    return lambda ours, peers: ours >= factor * max(peers.values(), default=0)


def under_ray(ours, peers):
    return ours < peers.get(RAY, math.inf)


LINEAR = at_most(13)
"""Ten times the work may cost ten times as much, and a little more for noise and caches."""

WARM = [
    Row("no_op_rate", "no-op tasks a second", POOLS, times_the_best_peer(5)),
    Row("no_op_rate_at_best_chunksize", "the same, at the best `chunksize`", (STOCK,)),
    Row(
        "submit_rate", "the same, by `executor.submit`", (*OURS, LOKY, MPI), times_the_best_peer(1)
    ),
    Row("busy_1ms", "busy share, 1 ms tasks (%)", POOLS),
    Row("busy_10ms", "busy share, 10 ms tasks (%)", POOLS, times_the_best_peer(1)),
    Row("long_pauses", "busy share, 1 s tasks beside a computing caller (%)", OURS, at_least(95)),
    Row("round_trip", "one task, round trip (ms)", POOLS, under_ray),
    Row("shared_array", "a 64 MiB array to 8 tasks (s)", (*OURS, LOKY, RAY, DASK)),
    Row(
        "items_to_hosts",
        "8 MiB items to four other hosts (% of plain TCP)",
        (*OURS, RAY),
        at_least(100 / 3),
        hosts=5,
    ),
    Row(
        "copies_sent",
        "one `put` value for them: copies that the first sends",
        (*OURS, RAY),
        at_most(1.05),  # Headers count too.
        hosts=5,
    ),
    Row("waiting_cpu", "CPU of the hungriest waiting PE (%)", (*OURS, STOCK)),
    Row("task_growth", "time, `imap` of 500,000 items over 50,000", OURS, LINEAR),
    Row("apply_growth", "CPU, 5,000 open `apply_async` over 500", OURS, LINEAR),
    Row("map_growth", "CPU, 5,000 open `map_async` over 500", OURS, LINEAR),
    Row("checkpoint_growth", "the same, into one checkpoint", OURS, LINEAR),
    Row(
        "equal_stages",
        "two stages of 200 ms that load for 3 s: busy share after the first loads (%)",
        (*OURS, RAY, TORCH),
        lambda ours, peers: ours >= max(95, peers.get(RAY, 0)),
    ),
    Row("equal_stages_by_ray_data", "the same, by Ray Data", (RAY,)),
    Row("unequal_stages", "two stages of 100 and 300 ms (%)", (*OURS, RAY, TORCH), at_least(90)),
    Row("unequal_stages_by_ray_data", "the same, by Ray Data", (RAY,)),
    # These come last, as they leave PyTorch imported.
    Row("tensor_slices", "256 slices of a 1 GiB tensor (s)", (*OURS, RAY, TORCH), under_ray),
    Row("tensor_over_numpy", "the same, over NumPy's time", OURS, at_most(1.2)),
    Row(
        "model_copies",
        "`put` of a 500 MB model for every worker: copies beside the caller's",
        (*OURS, RAY, TORCH),
        at_most(1.2),
    ),
]
COLD = [
    ColdRow(
        "all_busy",
        "slow import: launch to all GPUs busy (imports)",
        (*OURS, LOKY, RAY),
        at_most(2.8),
    ),
    ColdRow(
        "fresh_processes",
        "the same, 4 s tasks with `maxtasksperchild=1`: busy share (%)",
        (*OURS, RAY),
        at_least(95),
        runs_once=True,
    ),
    ColdRow("groups", "the same, in groups of two (%)", (*OURS, RAY), runs_once=True),
    ColdRow(
        "memory",
        "large import: the run's whole memory (copies)",
        (*OURS, LOKY, RAY),
        heavy="memory",
        runs_once=True,
    ),
]
