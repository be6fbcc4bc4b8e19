"""Runs workloads on one pool: pools.py POOL REPEATS WORKLOAD... Each figure is a line of JSON."""

import json
import os
import statistics
import sys
import time

import tasks

WORKERS = 4
NAME = sys.argv[1]


class Pool:
    no_op_tasks = 30_000

    def one(self, function, item):
        return self.map(function, [item])[0]

    def share(self, value):
        return value


class StockPool(Pool):
    def map(self, function, items, **options):
        return charm.pool.map(function, items, **options)

    def pe_pids(self):
        return charm.thisProxy.eval("os.getpid()", ret=True).get()


class OurPool(StockPool):
    def __init__(self):
        self.map, self.share = pool.map, pool.put
        self.imap, self.imap_unordered = pool.imap, pool.imap_unordered
        self.apply_async, self.map_async = pool.apply_async, pool.map_async

    def one(self, function, item):
        return pool.apply_async(function, [item]).get()


class MpiPool(Pool):
    def __init__(self):
        from mpi4py.futures import MPIPoolExecutor

        self._executor = MPIPoolExecutor()

    def map(self, function, items):
        return list(self._executor.map(function, items))


class RayPool(Pool):
    no_op_tasks = 5000

    def __init__(self):
        import ray

        ray.init(num_cpus=WORKERS, num_gpus=WORKERS, include_dashboard=False, log_to_driver=False)
        self._get, self.share = ray.get, ray.put
        remote = ray.remote(num_gpus=1, max_calls=0)
        self._remote = {f: remote(f) for f in vars(tasks).values() if callable(f)}

    def map(self, function, items):
        return self._get([self._remote[function].remote(item) for item in items])


class DaskPool(Pool):
    no_op_tasks = 5000

    def __init__(self):
        from dask.distributed import Client

        self._client = Client(
            n_workers=WORKERS, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        )

    def map(self, function, items):
        return self._client.gather(self._client.map(function, items, pure=False))

    def share(self, value):
        return self._client.scatter(value, hash=False)


def report(workload, figure):
    print("FIGURE", json.dumps([workload, figure]), flush=True)


def measure(kind):
    chosen = kind()
    chosen.one(tasks.nothing, 0)
    report("first_result", time.time() - float(os.environ.get("LAUNCHED", "nan")))
    repeats, *names = (word for word in sys.argv[2:] if not word.startswith("+"))
    if names:
        import workloads

        chosen.map(tasks.warm_up, list(range(4 * WORKERS)))
    for name in names:
        figures = [getattr(workloads, name)(chosen) for _ in range(int(repeats))]
        report(name, statistics.median(figures))


def main(args):
    measure(OurPool if NAME == "charm_gpusched" else StockPool)
    charm.exit()


if NAME.startswith("charm"):
    from charm4py import charm

    if NAME == "charm_gpusched":
        from charm_gpusched import pool
    charm.options.remote_exec = True  # To ask the PEs for their pids.
    charm.start(main)
elif __name__ == "__main__":
    measure({"mpi4py.futures": MpiPool, "Ray": RayPool, "Dask": DaskPool}[NAME])
