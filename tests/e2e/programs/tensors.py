"""PyTorch's tensors and models as items, shared values and globals. It runs on two GPUs."""

import functools
import gc
import os

import models
import torch
from models import IMPORTED, WIDTH, Model

from charm_gpusched import Resources, SerializationError, context, pool
from charm_gpusched.base.processes.mappings import mapped_ranges
from support.cases import meet, raises
from support.forms import run_checks

FIRST = Resources(device=0)
LOADED, RANDOM = Model("loaded"), Model("random")
TABLE = torch.zeros(4, 100_000)
COUNTS = torch.zeros(100_000).share_memory_()


def bytes_and_first(part):
    return part.untyped_storage().nbytes(), part[0, 0].item()


def check_a_slice_takes_only_its_own_elements():
    whole = torch.arange(8.0).repeat_interleave(50_000).reshape(8, -1)
    assert pool.map(bytes_and_first, whole.split(2)) == [(400_000, row) for row in (0, 2, 4, 6)]


def files_behind(model):
    meet("both", os.getpid(), 2)
    addresses = [layer.weight.data_ptr() for layer in model]
    return {next(each.name for each in mapped_ranges() if at < each.end) for at in addresses}


def check_the_workers_map_a_shared_model_instead_of_copying_it():
    one, other = pool.map(files_behind, [pool.put(Model("loaded"))] * 2)
    assert one == other and len(one) == 1 and "memfd" in one.pop()


def train(model):
    before = model[0].weight.sum().item()
    model(torch.ones(WIDTH)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    return before, model[0].weight.sum().item() != before


def add_one(tensor):
    return tensor.add_(1).sum().item()


def check_a_write_to_a_shared_value_reaches_no_other_task():
    model, tensor = pool.put(Model("loaded")), pool.put(torch.zeros(100_000))
    assert pool.map(train, [model] * 6) == [(WIDTH**2, True)] * 6
    assert pool.map(add_one, [tensor] * 6) == [100_000] * 6


def first_weights():
    every = LOADED, RANDOM, IMPORTED, models.LOADED, models.RANDOM
    return [model[0].weight[0, 0].item() for model in every]


def weights_and_copies(_):
    gc.collect()
    return first_weights(), sum(type(each) is Model for each in gc.get_objects())


def check_a_runner_has_one_copy_of_each_model_from_a_top_level():
    for _ in "as made", "after a change in place":
        assert pool.map(weights_and_copies, [0], resources=FIRST) == [(first_weights(), 5)]
        for model in LOADED, IMPORTED, models.LOADED:
            model[0].weight.data += 1


def write_and_read(table):
    table += 1
    return TABLE.sum().item()


def check_an_argument_that_is_a_global_still_is():
    assert pool.map(write_and_read, [TABLE] * 3, resources=FIRST) == [400_000] * 3


def count(index):
    COUNTS[index] += 1


def check_a_tensor_in_shared_memory_is_refused_on_every_way():
    for call in (
        lambda: pool.map(add_one, [COUNTS]),
        lambda: pool.put(COUNTS),
        lambda: pool.map(count, [0]),
        lambda: pool.map(functools.partial(torch.add, COUNTS), [0]),
        lambda: pool.map(abs, [0], initializer=add_one, initargs=[COUNTS]),
    ):
        with raises(SerializationError, "share_memory_()"):
            call()
    assert pool.map(add_one, [COUNTS.clone()]) == [100_000]


def state_sum(_):
    return context().state.sum().item()


def check_a_result_can_be_changed_and_sent_on():
    (made,) = pool.map(torch.ones, [100_000])
    made += 1
    assert pool.map(state_sum, [0], initializer=torch.neg, initargs=[made]) == [-200_000]


run_checks()
