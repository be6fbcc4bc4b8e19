"""Workloads like those of workloads.py, with real PyTorch, which only these import."""

import contextlib
import functools

import peers
import psutil
import tasks
from workloads import timed

SLICES, SLICE_ELEMENTS = 256, 2**20
LAYERS, WIDTH = 30, 2041
"""A model of 500 MB."""
LONG = {"model_copies"}

_kept = []


def _import_torch(_):
    import torch

    torch.ones(SLICE_ELEMENTS).sum()
    return tasks.warm_up(_)


def _on_every_worker(pool, function, item=None):
    pids = set()
    while len(pids) < peers.WORKERS:
        pids.update(pool.map(function, [item] * peers.WORKERS))


@functools.cache
def _warm_up(pool):
    _on_every_worker(pool, _import_torch)


def _total(part):
    """Sum with NumPy for both kinds, so that only the way there differs."""
    return tasks.total(part.numpy() if hasattr(part, "numpy") else part)


def _seconds_for_slices(pool, as_numpy):
    import torch

    _warm_up(pool)
    whole = torch.arange(float(SLICES)).repeat_interleave(SLICE_ELEMENTS)
    slices = (whole.numpy() if as_numpy else whole).reshape(SLICES, -1)
    # Ray would send the whole GiB with each, so it gets the cure that its users apply.
    cure = torch.clone if isinstance(pool, peers.Ray) else lambda part: part
    sums, seconds = timed(lambda: pool.map(_total, [cure(part) for part in slices]))
    assert sums == [number * SLICE_ELEMENTS for number in range(SLICES)]
    return seconds


def tensor_slices(pool):
    return _seconds_for_slices(pool, as_numpy=False)


def tensor_over_numpy(pool):
    """The two take turns, so that a change in the machine's load hits both."""
    seconds = [_seconds_for_slices(pool, as_numpy) for as_numpy in (False, True, True, False)]
    return (seconds[0] + seconds[3]) / (seconds[1] + seconds[2])


def _read_and_keep(model):
    assert all(weight.detach().numpy().min() == 1 for weight in model.parameters())
    _kept[:] = [model]
    return tasks.warm_up(None)


def _memory_of_host():
    """Bytes in all of the pool's processes. A page that several of them map counts once."""
    total = 0
    for process in tasks.processes_of_host():
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def model_copies(pool):
    """The copies beside the caller's own, once every worker holds the model."""
    import torch

    _warm_up(pool)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    size = sum(torch.nn.init.ones_(weight).nbytes for weight in model.parameters())
    before = _memory_of_host()
    shared = pool.share(model)
    _on_every_worker(pool, _read_and_keep, shared)
    return (_memory_of_host() - before) / size
