"""The table's rows."""

from typing import NamedTuple

CHARM, PLAIN, STOCK = "Charm4py", "plain", "charm.pool"
LOKY, MPI, RAY, DASK = "loky", "mpi4py.futures", "Ray", "Dask"
OURS = CHARM, PLAIN
POOLS = *OURS, STOCK, LOKY, MPI, RAY, DASK


class Row(NamedTuple):
    workload: str
    title: str
    pools: tuple[str, ...] = (CHARM,)
    hosts: int = 1
    """Of five, the first has no GPU."""


class ColdRow(NamedTuple):
    """A program of its own, from cold.py."""

    workload: str
    title: str
    pools: tuple[str, ...]
    heavy: str | None = "time"
    """See heavy.py."""
    gpus: int = 4
    is_long: bool = False
    """It then runs only once."""


WARM = [
    Row("no_op_rate", "no-op tasks a second", POOLS),
    Row("no_op_rate_at_best_chunksize", "the same, at the best `chunksize`", (STOCK,)),
    Row("submit_rate", "the same, by `executor.submit`", (*OURS, LOKY, MPI)),
    Row("checkpoint_cost", "1,000,000 no-ops with a checkpoint, over without", OURS),
    Row("busy_1ms", "busy share, 1 ms tasks (%)", POOLS),
    Row("busy_10ms", "busy share, 10 ms tasks (%)", POOLS),
    Row("busy_10ms", "the same, on two hosts (%)", (*OURS, STOCK, RAY), 2),
    Row("round_trip", "one task, round trip (ms)", POOLS),
    Row("shared_array", "a 64 MiB array to 8 tasks (s)", (*OURS, LOKY, RAY, DASK)),
    Row("array_traffic", "8 MiB items and results (MB/s)", (*OURS, STOCK, LOKY, RAY)),
    Row("array_traffic", "the same, on two hosts (MB/s)", (*OURS, STOCK, RAY), 2),
    Row("items_to_hosts", "8 MiB items to four other hosts (% of plain TCP)", (*OURS, RAY), 5),
    Row("copies_sent", "one `put` value for them: copies that the first sends", (*OURS, RAY), 5),
    Row("busy_with_items", "busy share there, 20 ms tasks with 1 MiB items (%)", (*OURS, RAY), 5),
    Row("waiting_cpu", "CPU of the hungriest waiting PE (%)", (*OURS, STOCK)),
    Row("first_result", "launch to first result (s)", POOLS),
    Row("stragglers", "5,000 instant tasks, then 8 of 1 s (s)", (*OURS, RAY)),
    Row("slow_consumer", "busy share, the caller 20 ms on each 200 ms task (%)", OURS),
    Row("long_pauses", "busy share, the caller 2 s in Python on each 8th 1 s task (%)", OURS),
    Row("partials_growth", "CPU, 10,000 `apply_async` of own partials over 1,000"),
    Row("partials_over_one_function", "the same 10,000, over as many of one function"),
    Row("maps_growth", "CPU, 10,000 `map_async` of own lambdas over 1,000"),
    Row("maps_over_one_function", "the same 10,000, over as many of one function"),
    Row("checkpoint_growth", "CPU, 10,000 `map_async` into one checkpoint over 1,000"),
    Row("cancel_order", "CPU, cancelling 20,000 futures newest first over oldest first"),
    Row("stream_time_ratio", "`imap`, time of 1,000,000 items over 100,000"),
    Row("stream_memory_ratio", "`imap`, memory at 1,000,000 items over 100,000"),
]
COLD = [
    ColdRow("all_busy", "slow import: launch to all GPUs busy (imports)", (*OURS, LOKY, RAY)),
    ColdRow(
        "fresh_processes",
        "the same, 4 s tasks with `maxtasksperchild=1`: busy share (%)",
        (*OURS, RAY),
        is_long=True,
    ),
    ColdRow("groups", "the same, in groups of two (%)", (*OURS, RAY), is_long=True),
    ColdRow(
        "memory",
        "large import: the run's whole memory (copies)",
        (*OURS, LOKY, RAY),
        "memory",
        is_long=True,
    ),
    ColdRow(
        "cpu_to_start", "64 GPUs: CPU time to start (s a PE)", (*OURS, LOKY, RAY), None, 64, True
    ),
]
