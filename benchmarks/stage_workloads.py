"""Two stages with a PyTorch model each, of which one feeds the other.

Sleeping fills a load, with the import of PyTorch, up to 3 s, and a task up to its stage's time. The
figure is the busy share from the end of the fourth load to the end of the last task. Ray's actors
and torch.multiprocessing's pools are divided by hand. This pool and Ray Data divide by themselves.
"""

import contextlib
import time

import peers

WORKERS = peers.WORKERS
ITEMS, WIDTH = 300, 256
LOAD_SECONDS = 3
EQUAL, UNEQUAL = (0.2, 0.2), (0.1, 0.3)
LONG = {"equal_stages", "unequal_stages", "equal_stages_by_ray_data", "unequal_stages_by_ray_data"}


class Stage:
    def __init__(self, seconds):
        began = time.time()
        import torch

        self.seconds, self.model = seconds, torch.nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        torch.nn.init.eye_(self.model.weight)
        torch.nn.init.ones_(self.model.bias)
        time.sleep(max(0, began + LOAD_SECONDS - time.time()))
        self.loaded = time.time()

    def __call__(self, item):
        """Add 1 to the item's values, and this task's load, start and end to its times."""
        start = time.time()
        values = self.model(self.model.bias.new_tensor(item["values"])).numpy()
        time.sleep(max(0, start + self.seconds - time.time()))
        return {"values": values, "times": [*item["times"], self.loaded, start, time.time()]}


def _load(seconds, _position=0):
    """The position gives two stages of the same speed an initializer each."""
    global _stage
    _stage = Stage(seconds)


def _run(item):
    return _stage(item)


def _by_hand(stages):
    """Each stage's seconds, with its best number of workers."""
    return [(seconds, round(WORKERS * seconds / sum(stages))) for seconds in stages]


def _on_our_pool(pool, items, stages):
    for position, seconds in enumerate(stages):
        items = pool.imap(_run, items, initializer=_load, initargs=(seconds, position))
    return list(items)


def _on_ray_actors(_, items, stages):
    import ray

    actor = ray.remote(num_gpus=1)(Stage)
    teams = [[actor.remote(seconds) for _ in range(size)] for seconds, size in _by_hand(stages)]
    for team in teams:
        items = [team[n % len(team)].__call__.remote(item) for n, item in enumerate(items)]
    return ray.get(items)


def _on_ray_data(_, items, stages):
    import ray.data

    data = ray.data.from_items(items, override_num_blocks=len(items))
    for seconds in stages:
        actors = ray.data.ActorPoolStrategy(min_size=1, max_size=WORKERS - 1)
        data = data.map(Stage, fn_constructor_args=[seconds], num_gpus=1, compute=actors)
    return data.take_all()


def _on_torch_pools(_, items, stages):
    import torch.multiprocessing

    new_pool = torch.multiprocessing.get_context("spawn").Pool
    with contextlib.ExitStack() as pools:
        for seconds, size in _by_hand(stages):
            items = pools.enter_context(new_pool(size, _load, [seconds])).imap(_run, items)
        return list(items)


def _busy_share(pool, stages, pipeline=None):
    of_peers = {peers.Ray: _on_ray_actors, peers.TorchMultiprocessing: _on_torch_pools}
    pipeline = pipeline or of_peers.get(type(pool), _on_our_pool)
    items = [{"values": [float(number)] * WIDTH, "times": []} for number in range(ITEMS)]
    results = pipeline(pool, items, stages)
    assert sorted(result["values"][-1] for result in results) == list(range(2, ITEMS + 2))
    tasks = [result["times"][at : at + 3] for result in results for at in (0, 3)]
    since = sorted({loaded for loaded, _, _ in tasks})[:WORKERS][-1]
    busy = sum(max(0, end - max(start, since)) for _, start, end in tasks)
    return 100 * busy / (WORKERS * (max(end for *_, end in tasks) - since))


def equal_stages(pool):
    return _busy_share(pool, EQUAL)


def unequal_stages(pool):
    return _busy_share(pool, UNEQUAL)


def equal_stages_by_ray_data(pool):
    return _busy_share(pool, EQUAL, _on_ray_data)


def unequal_stages_by_ray_data(pool):
    return _busy_share(pool, UNEQUAL, _on_ray_data)
