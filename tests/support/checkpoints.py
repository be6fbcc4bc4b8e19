"""Whole runs on a checkpoint, each in one call."""

import contextlib

import pytest

from charm_gpusched.base.errors import CheckpointError
from charm_gpusched.checkpoint.store import CheckpointStore
from charm_gpusched.runs.records.record import new_run_id


def add(a, b):
    return a + b


@contextlib.contextmanager
def opened(folder, function=abs, run=None, notify=print, trusted=(), **options):
    with contextlib.closing(CheckpointStore(run or new_run_id(), notify, trusted)) as store:
        yield store.open(folder, function, **options)


def claim(checkpoint, *items):
    keys = list(map(checkpoint.key, items))
    checkpoint.claim(keys)
    return keys


def fill(folder, results, function=abs, **options):
    with opened(folder, function, **options) as checkpoint:
        checkpoint.save((checkpoint.key(item), value) for item, value in results.items())


def read(folder, items, function=abs, **options):
    with opened(folder, function, **options) as checkpoint:
        found = {key: checkpoint.load(key) for key in map(checkpoint.key, items)}
        checkpoint.claim([key for key, value in found.items() if value is None])
        return list(found.values())


def refusal(folder, function=abs, items=(), **options):
    with pytest.raises(CheckpointError) as caught:
        read(folder, items, function, **options)
    return str(caught.value)
