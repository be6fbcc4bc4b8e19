"""Measures this pool beside its peers: run.py [--only POOL...] [--workloads NAME...].

Everything runs inside the tests' hosts, which are network namespaces without a route out, so it
needs root. The peers' telemetry is also switched off.
"""

import argparse
import contextlib
import json
import re
import secrets
import statistics
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))

import allocations  # noqa: E402
import core_scaling  # noqa: E402
from rows import CHARM, COLD, COLUMNS, MPI, OURS, PLAIN, RAY, STOCK, WARM  # noqa: E402

from support.driver import build_libraries  # noqa: E402
from support.machines import TwoHosts  # noqa: E402
from support.network import ADDRESSES, FIVE_HOSTS, Network  # noqa: E402

QUIET = {"RAY_USAGE_STATS_ENABLED": 0, "RAY_DISABLE_IMPORT_WARNING": 1, "DO_NOT_TRACK": 1}
NO_DRIVER = {"LD_LIBRARY_PATH": None}
"""For the peers. The fake driver knows only this pool's queries."""
GPUS = {1: [4], 5: [0, 1, 1, 1, 1]}
ONE_IMPORT = """
import json, time, psutil
start, before = time.time(), psutil.Process().memory_full_info().pss
import heavy
print("FIGURE", json.dumps(["all_busy", time.time() - start]))
print("FIGURE", json.dumps(["memory", psutil.Process().memory_full_info().pss - before]))
"""


@contextlib.contextmanager
def cluster(gpus):
    """Hosts with these many GPUs each."""
    with tempfile.TemporaryDirectory() as folder:
        (libraries := Path(folder, "libraries")).mkdir()
        build_libraries(libraries)
        with (
            Network(Path(folder), FIVE_HOSTS[: len(gpus)]) as network,
            contextlib.closing(TwoHosts(Path(folder), libraries, network)) as machines,
        ):
            for host, count in zip(machines.hosts, gpus, strict=True):
                machines.driver.set(count, host)
            yield machines


def figures_of(machines, *command, **env):
    env = {**QUIET, "LAUNCHED": time.time(), "PYTHONPATH": HERE, **env}
    try:
        output = machines.spawn(*command, env=env).wait(1200, check=True).output
    finally:
        machines.close()
    return dict(map(json.loads, re.findall(r"^FIGURE (.*)$", output, re.MULTILINE)))


def run(machines, pool, *script, under_run=False, **env):
    hosts = len(machines.hosts)
    if pool == STOCK or (pool == CHARM and not under_run):
        command = ["charmrun", "+p5", *script, "++local"]
    elif pool == CHARM or (pool == PLAIN and hosts > 1):
        where = ["--nodelist", machines.nodelist] * (hosts > 1)
        command = ["charm-gpusched", "run", "--form", pool.lower(), *where, *script]
    elif pool == MPI:
        command = ["mpiexec", "-n", 5, sys.executable, "-m", "mpi4py.futures", *script]
    else:
        command = [sys.executable, *script]
    if pool == RAY:  # Or a later run would find this one's address in /tmp/ray, and connect to it.
        machines.environment["RAY_TMPDIR"] = str(machines.root)
    if pool == RAY and hosts > 1:
        env["RAY_ADDRESS"] = start_ray(machines)
    return figures_of(machines, *command, **env, **({} if pool in OURS else NO_DRIVER))


def start_ray(machines):
    address = f"{ADDRESSES[machines.hosts[0]]}:6379"
    machines.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    for host in machines.hosts:
        gpus = len(machines.driver.gpus(host))
        role = (
            ["--head", "--include-dashboard=false"] if host == "hosta" else ["--address", address]
        )
        command = ["ray", "start", "--block", *role, "--node-ip-address", ADDRESSES[host]]
        command += ["--num-cpus", gpus, "--num-gpus", gpus, "--object-store-memory", 1_500_000_000]
        env = {**QUIET, **NO_DRIVER, "PYTHONPATH": HERE, "PYTHONUNBUFFERED": 1}
        machines.spawn(*command, env=env, host=host).wait_for_output("Ray runtime started")
    return address


def tcp_rate(machines):
    tcp, others = [sys.executable, HERE / "tcp.py"], machines.hosts[1:]
    for host in others:
        machines.spawn(*tcp, host=host).wait_for_output("listening")
    return figures_of(machines, *tcp, *others)["tcp"]


def measure_warm(pool, hosts, names, repeats):
    with cluster(GPUS[hosts]) as machines:
        figures = run(machines, pool, HERE / "warm.py", pool, repeats, *names, under_run=hosts > 1)
        if "items_to_hosts" in names:
            tcp = statistics.median(tcp_rate(machines) for _ in range(repeats))
            print(f"{figures['items_to_hosts']:,.0f} MB/s, and TCP {tcp:,.0f}", file=sys.stderr)
            figures["items_to_hosts"] *= 100 / tcp
    return figures


def measure_cold(pool, row, repeats, uses_torch):
    heavy = "torch" if uses_torch else row.heavy
    script = HERE / "cold.py", pool, row.workload
    with cluster(GPUS[1]) as machines:
        unit = 1
        if row.workload in ("all_busy", "memory"):
            unit = figures_of(machines, sys.executable, "-c", ONE_IMPORT, HEAVY=heavy)[row.workload]
        return statistics.median(
            run(machines, pool, *script, under_run=True, HEAVY=heavy)[row.workload] / unit
            for _ in range(1 if row.runs_once else repeats)
        )


def measure_all(rows, args):
    """Each figure with its row and pool, as soon as it is known."""
    for pool in args.only:
        own = [row for row in rows if pool in row.pools]
        for hosts in GPUS:
            if warm := [row for row in own if row in WARM and row.hosts == hosts]:
                found = measure_warm(pool, hosts, [row.workload for row in warm], args.repeats)
                yield from ((row, pool, found[row.workload]) for row in warm)
        for row in (row for row in own if row in COLD):
            yield row, pool, measure_cold(pool, row, args.repeats, args.torch)


def cell(figure):
    return "" if figure is None else f"{figure:,.0f}" if figure >= 1000 else f"{figure:.3g}"


def missed_floors(figures):
    """Name each figure of ours that misses its floor, judged beside the peers that have run."""
    for (row, pool), figure in figures.items():
        peers = {p: found for (r, p), found in figures.items() if r == row and p not in OURS}
        if pool in OURS and row.floor and not row.floor(figure, peers):
            yield f"{row.workload} ({pool})"


def main():
    names = ["core", "allocations", *dict.fromkeys(row.workload for row in WARM + COLD)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=COLUMNS, default=COLUMNS)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--repeats", type=int, default=3, help="samples within one round")
    parser.add_argument(
        "--rounds",
        type=int,
        default=1,
        help="times that the pools take turns, so that a slow spell does not hit only one of them",
    )
    parser.add_argument("--torch", action="store_true", help="the heavy import is PyTorch")
    args = parser.parse_args()
    rows = [row for row in WARM + COLD if row.workload in args.workloads]
    by_round = {}
    for _ in range(args.rounds):
        for row, pool, figure in measure_all(rows, args):
            by_round.setdefault((row, pool), []).append(figure)
            print(f"{pool}, {row.workload}: {cell(figure)}", file=sys.stderr)
    figures = {key: statistics.median(found) for key, found in by_round.items()}
    print(f"| | {' | '.join(args.only)} |\n|{' --- |' * (len(args.only) + 1)}")
    for row in rows:
        print(f"| {row.title} | {' | '.join(cell(figures.get((row, p))) for p in args.only)} |")
    if figures and not args.torch:  # The floors are for imports that leave the cores free.
        print(f"\nFloors missed: {', '.join(missed_floors(figures)) or 'none'}.")
    if "allocations" in args.workloads:
        with cluster([0, allocations.JOBS]) as machines:
            print("", *allocations.table(machines), sep="\n")
    if "core" in args.workloads:
        print("", *core_scaling.table(), sep="\n")


if __name__ == "__main__":
    main()
