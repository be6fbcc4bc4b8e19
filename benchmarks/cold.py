"""A program with a heavy import, measured from its launch: cold.py POOL WORKLOAD."""

import json
import os
import sys

import heavy
import peers

NAME, WORKLOAD = sys.argv[1:3]
WORKERS = peers.WORKERS
ROUNDS = 5


def all_busy(pool):
    starts = [start for start, _ in pool.map(heavy.kernel, [3] * WORKERS)]
    return max(starts) - float(os.environ["LAUNCHED"])


def _busy_share(spans):
    """From the start of the first task to the end of the last."""
    starts, ends = zip(*spans, strict=True)
    return 100 * (sum(ends) - sum(starts)) / (WORKERS * (max(ends) - min(starts)))


def fresh_processes(pool):
    return _busy_share(pool.map(heavy.kernel, [4] * WORKERS * ROUNDS, maxtasksperchild=1))


def groups(pool):
    items = [4] * (WORKERS // 2) * ROUNDS
    if NAME == "Ray":
        results = pool.map_groups(heavy.kernel, items, 2)
    else:
        from charm_gpusched import PlacementGroup, Resources

        results = pool.map(heavy.kernel, items, resources=PlacementGroup([Resources()] * 2))
    return _busy_share(span for by_rank in results for span in by_rank)


def memory(pool):
    from tasks import processes_of_host

    pool.map(heavy.kernel, [3] * WORKERS)
    return sum(process.memory_full_info().pss for process in processes_of_host())


def measure(pool):
    print("FIGURE", json.dumps([WORKLOAD, globals()[WORKLOAD](pool)]), flush=True)


def main(args):
    measure(pool)
    charm.exit()


if NAME == "Charm4py":
    from charm4py import charm

    from charm_gpusched import pool

    charm.start(main)
elif NAME == "plain":
    from charm_gpusched import pool

    measure(pool)
elif __name__ == "__main__":
    measure(peers.BY_NAME[NAME]())
