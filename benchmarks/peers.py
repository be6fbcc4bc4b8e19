"""Other pools, behind the few calls that the workloads make."""

import functools
import os

WORKERS = 4


class Base:
    no_op_tasks = 30_000

    def one(self, function, item):
        return self.map(function, [item])[0]

    def share(self, value):
        return value


class ExecutorPool(Base):
    def map(self, function, items):
        return list(self._executor.map(function, items))

    def executor(self):
        return self._executor


class Loky(ExecutorPool):
    no_op_tasks = 10_000

    def __init__(self):
        import loky

        self._executor = loky.ProcessPoolExecutor(WORKERS)

    def one(self, function, item):
        return self._executor.submit(function, item).result()


class Mpi(ExecutorPool):
    def __init__(self):
        from mpi4py.futures import MPIPoolExecutor

        self._executor = MPIPoolExecutor()


class Ray(Base):
    no_op_tasks = 5000

    def __init__(self):
        import ray

        own = {"num_cpus": WORKERS, "num_gpus": WORKERS, "include_dashboard": False}
        ray.init(log_to_driver=False, **({} if "RAY_ADDRESS" in os.environ else own))
        self._ray, self.share = ray, ray.put
        self._remote = functools.cache(lambda f, n: ray.remote(num_gpus=1, max_calls=n)(f))

    def map(self, function, items, maxtasksperchild=0):
        remote = self._remote(function, maxtasksperchild)
        return self._ray.get([remote.remote(item) for item in items])

    def map_groups(self, function, items, size):
        """Each item on `size` GPUs at once, in fresh processes."""
        from ray.util import placement_group, remove_placement_group
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        def run(item):
            group = placement_group([{"CPU": 1, "GPU": 1}] * size)
            strategy = PlacementGroupSchedulingStrategy(group)
            remote = self._remote(function, 1).options(scheduling_strategy=strategy)
            results = self._ray.get([remote.remote(item) for _ in range(size)])
            remove_placement_group(group)
            return results

        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(WORKERS // size) as threads:
            return list(threads.map(run, items))


class Dask(Base):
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


class TorchMultiprocessing(Base):
    """It moves the tensors it sends into shared memory, where tasks see each other's writes."""

    def __init__(self):
        import torch.multiprocessing

        self._pool = torch.multiprocessing.get_context("spawn").Pool(WORKERS)

    def map(self, function, items):
        return self._pool.map(function, items, chunksize=1)


BY_NAME = {"loky": Loky, "mpi4py.futures": Mpi, "Ray": Ray, "Dask": Dask}
BY_NAME["torch.multiprocessing"] = TorchMultiprocessing
