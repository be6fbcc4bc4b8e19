"""Measures this pool beside its peers: run.py [--only POOL...] [--workloads NAME...].

Everything runs inside the tests' two hosts, which are network namespaces without a route out, so
it needs root. The peers' telemetry is also switched off.
"""

import argparse
import contextlib
import json
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))

import core_scaling  # noqa: E402

from support.driver import build_libraries  # noqa: E402
from support.machines import TwoHosts  # noqa: E402
from support.network import Network  # noqa: E402

OURS, STOCK = "charm_gpusched", "charm.pool"
POOLS = (OURS, STOCK, "mpi4py.futures", "Ray", "Dask")
QUIET = {"RAY_USAGE_STATS_ENABLED": 0, "RAY_DISABLE_IMPORT_WARNING": 1, "DO_NOT_TRACK": 1}

# Each row: the workload, the number of hosts, what the figure is, and the pools that run it.
ROWS = [
    ("no_op_rate", 1, "no-op tasks a second", POOLS),
    ("no_op_rate_at_best_chunksize", 1, "the same, at the best `chunksize`", [STOCK]),
    ("busy_1ms", 1, "busy share, 1 ms tasks (%)", POOLS),
    ("busy_10ms", 1, "busy share, 10 ms tasks (%)", POOLS),
    ("busy_10ms", 2, "the same, on two hosts (%)", [OURS, STOCK]),
    ("round_trip", 1, "one task, round trip (ms)", POOLS),
    ("shared_array", 1, "a 64 MiB array to 8 tasks (s)", [OURS, "Ray", "Dask"]),
    ("array_traffic", 1, "8 MiB items and results (MB/s)", [OURS, STOCK, "Ray"]),
    ("array_traffic", 2, "the same, on two hosts (MB/s)", [OURS, STOCK]),
    ("waiting_cpu", 1, "CPU of the hungriest waiting PE (%)", [OURS, STOCK]),
    ("first_result", 1, "launch to first result (s)", POOLS),
    ("stragglers", 1, "5,000 instant tasks, then 8 of 1 s (s)", [OURS]),
    ("slow_consumer", 1, "busy share, `main()` 20 ms on each 200 ms task (%)", [OURS]),
    ("long_pauses", 1, "busy share, `main()` 2 s in Python on each 8th 1 s task (%)", [OURS]),
    ("partials_growth", 1, "CPU, 10,000 `apply_async` of own partials over 1,000", [OURS]),
    ("partials_over_one_function", 1, "the same 10,000, over as many of one function", [OURS]),
    ("maps_growth", 1, "CPU, 10,000 `map_async` of own lambdas over 1,000", [OURS]),
    ("maps_over_one_function", 1, "the same 10,000, over as many of one function", [OURS]),
    ("checkpoint_growth", 1, "CPU, 10,000 `map_async` into one checkpoint over 1,000", [OURS]),
    ("cancel_order", 1, "CPU, cancelling 20,000 futures newest first over oldest first", [OURS]),
    ("stream_time_ratio", 1, "`imap`, time of 1,000,000 items over 100,000", [OURS]),
    ("stream_memory_ratio", 1, "`imap`, memory at 1,000,000 items over 100,000", [OURS]),
]


def measure(machines, pool, hosts, workloads, repeats):
    """Four workers in all. The stock pool has no PE to reserve on the second host."""
    machines.driver.set(4 // hosts)
    script = [HERE / "pools.py", pool, repeats, *workloads]
    if pool == "mpi4py.futures":
        command = ["mpiexec", "-n", 5, sys.executable, "-m", "mpi4py.futures", *script]
    elif pool in (OURS, STOCK):
        pes = 4 + (hosts if pool == OURS else 1)
        where = ["++local"] if hosts == 1 else ["++nodelist", machines.nodelist]
        command = ["charmrun", f"+p{pes}", *script, *where]
    else:
        command = [sys.executable, *script]
    env = {**QUIET, "LAUNCHED": time.time(), "PYTHONPATH": HERE}
    if pool not in (OURS, STOCK):
        env["LD_LIBRARY_PATH"] = None  # The fake driver knows only this pool's queries.
    output = machines.spawn(*command, env=env).wait(1200, check=True).output
    machines.close()
    return dict(map(json.loads, re.findall(r"^FIGURE (.*)$", output, re.MULTILINE)))


def measure_all(machines, pools, rows, repeats):
    figures = {}
    for pool in pools:
        for hosts in 1, 2:
            names = [name for name, h, _, takers in rows if h == hosts and pool in takers]
            print(f"{pool} on {hosts} host(s): {', '.join(names) or 'nothing'}", file=sys.stderr)
            if warm := [name for name in names if name != "first_result"]:
                found = measure(machines, pool, hosts, warm, repeats)
                figures |= {(name, hosts, pool): found[name] for name in warm}
            if "first_result" in names:
                launches = [
                    measure(machines, pool, 1, [], 1)["first_result"] for _ in range(repeats)
                ]
                figures["first_result", 1, pool] = statistics.median(launches)
    return figures


def cell(figure):
    return "" if figure is None else f"{figure:,.0f}" if figure >= 1000 else f"{figure:.3g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=POOLS, default=POOLS)
    parser.add_argument("--workloads", nargs="+", choices=["core", *(row[0] for row in ROWS)])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    rows = [row for row in ROWS if not args.workloads or row[0] in args.workloads]
    with tempfile.TemporaryDirectory() as folder, Network(root := Path(folder)) as network:
        (root / "libraries").mkdir()
        build_libraries(root / "libraries")
        with contextlib.closing(TwoHosts(root, root / "libraries", network)) as machines:
            figures = measure_all(machines, args.only, rows, args.repeats)
    print(f"| | {' | '.join(args.only)} |\n|{' --- |' * (len(args.only) + 1)}")
    for name, hosts, title, _ in rows:
        print(f"| {title} | {' | '.join(cell(figures.get((name, hosts, p))) for p in args.only)} |")
    if not args.workloads or "core" in args.workloads:
        print("", *core_scaling.table(), sep="\n")


if __name__ == "__main__":
    main()
