"""Runs workloads on one pool: warm.py POOL REPEATS WORKLOAD... Each figure is a line of JSON."""

import json
import statistics
import sys

import peers
import stage_workloads
import tasks
import tensor_workloads
import workloads

NAME = sys.argv[1]
MODULES = workloads, tensor_workloads, stage_workloads


class Stock(peers.Base):
    def map(self, function, items, **options):
        return charm.pool.map(function, items, **options)


class Ours(peers.Base):
    def __init__(self, pool):
        self.map, self.share, self.executor = pool.map, pool.put, pool.executor
        self.imap, self.imap_unordered = pool.imap, pool.imap_unordered
        self.apply_async, self.map_async = pool.apply_async, pool.map_async

    def one(self, function, item):
        return self.apply_async(function, [item]).get()


def report(workload, figure):
    print("FIGURE", json.dumps([workload, figure]), flush=True)


def measure(chosen):
    chosen.one(tasks.nothing, 0)
    repeats, *names = (word for word in sys.argv[2:] if not word.startswith("+"))
    chosen.map(tasks.warm_up, list(range(4 * peers.WORKERS)))
    for name in names:
        module = next(module for module in MODULES if hasattr(module, name))
        runs = 1 if name in module.LONG else int(repeats)
        figures = [getattr(module, name)(chosen) for _ in range(runs)]
        report(name, statistics.median(figures))


def main(args):
    measure(Stock() if NAME == "charm.pool" else Ours(pool))
    charm.exit()


if NAME in ("Charm4py", "charm.pool"):
    from charm4py import charm

    if NAME == "Charm4py":
        from charm_gpusched import pool
    charm.start(main)
elif NAME == "plain":
    from charm_gpusched import pool

    measure(Ours(pool))
elif __name__ == "__main__":
    measure(peers.BY_NAME[NAME]())
