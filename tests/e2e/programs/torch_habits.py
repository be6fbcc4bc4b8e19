"""What PyTorch's users ordinarily write, on one host with two GPUs."""

import functools
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

from charm_gpusched import CheckpointError, Resources, SerializationError, pool
from support.cases import raises
from support.forms import run_checks

torch.manual_seed(0)
np.random.seed(0)
GENERATOR = torch.Generator().manual_seed(0)
MODEL = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
ACTIVATIONS = {}
SHIFT = 0
shared = None


class Noisy(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return index + SHIFT, torch.rand((), dtype=torch.float64), np.random.rand(), random.random()


LOADER = DataLoader(Noisy(), 12, shuffle=True, num_workers=2)


def set_seed(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    torch.cuda.manual_seed_all(seed)
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False


def draw(generator=None):
    return torch.rand((), generator=generator, dtype=torch.float64).item()


def seeded(seed):
    set_seed(seed)
    return draw(), np.random.rand(), random.random(), torch.backends.cudnn.deterministic


def epoch(loader):
    """Return the order of the samples, and all the noise that the workers have drawn."""
    order, *noise = (torch.cat(column).tolist() for column in zip(*loader, strict=True))
    return tuple(order), [number for column in noise for number in column]


def check_the_usual_set_seed_in_a_task_and_in_the_initializer():
    with torch.backends.cudnn.flags(deterministic=False):
        fresh = {"initializer": set_seed, "initargs": [3], "maxtasksperchild": 1}
        found = pool.apply(lambda: (draw(), torch.backends.cudnn.deterministic), **fresh)
        assert pool.map(seeded, [1, 2, 1]) == [seeded(1), seeded(2), seeded(1)]
        assert found == (seeded(3)[0], True)


def check_generators_give_each_task_its_own_numbers_on_any_runner():
    def draws(_, bound):
        return draw(), draw(GENERATOR), draw(bound)

    before = torch.get_rng_state(), GENERATOR.get_state()
    work = functools.partial(draws, bound=torch.Generator().manual_seed(1))
    numbers = [number for _ in range(2) for row in pool.map(work, range(6)) for number in row]
    assert len(set(numbers)) == 36
    assert all(map(torch.equal, before, (torch.get_rng_state(), GENERATOR.get_state())))

    def on_gpu(device):  # Calls into one checkpoint have the same streams.
        options = {"checkpoint": "saved", "resources": Resources(device=device)}
        return pool.map(draw_and_fail, range(3), return_exceptions=True, retries=0, **options)

    def draw_and_fail(item):
        raise ValueError(draw(), draw(GENERATOR))

    first, second = ([error.args for error in on_gpu(device)] for device in (0, 1))
    assert first == second and len(set(first)) == 3


def check_a_generator_for_each_item_draws_as_in_a_plain_call():
    own = [torch.Generator().manual_seed(seed) for seed in range(3)]
    assert pool.map(draw, own) == list(map(draw, own))


def check_a_loader_with_workers_shuffles_anew_for_each_task():
    with_generator = DataLoader(Noisy(), 12, shuffle=True, num_workers=2, generator=GENERATOR)
    epochs = pool.map(lambda _: epoch(LOADER), range(4))
    epochs += pool.map(lambda _: epoch(with_generator), range(4))
    assert len({order for order, _ in epochs}) == 8
    assert len({number for _, noise in epochs for number in noise}) == 8 * 24 * 3


def check_a_loader_in_a_task_that_seeds_itself_gives_the_serial_batches():
    global SHIFT

    def run(seed, start_method=None):
        set_seed(seed)
        options = {"num_workers": 1, "multiprocessing_context": start_method}
        return epoch(DataLoader(Noisy(), 12, shuffle=True, **options))

    SHIFT = 100
    spawned = pool.apply(run, [1, "spawn"])
    found = pool.map(run, [1, 2])
    set_seed(1)  # Without workers the order is the same, though the noise is not.
    order, _ = epoch(DataLoader(Noisy(), 12, shuffle=True))
    SHIFT = 0
    assert spawned == found[0] != found[1] and spawned[0] == order and min(order) == 100


def check_a_tensor_in_shared_memory_is_refused_wherever_it_sits():
    global shared
    shared = own = torch.zeros(4).share_memory_()
    for call in (
        lambda: pool.map(torch.Tensor.zero_, [own]),
        lambda: pool.map(lambda at: own[at].fill_(1), [0]),
        lambda: pool.map(lambda at: shared[at].fill_(1), [0]),
        lambda: pool.map(abs, [0], initializer=len, initargs=[own[:2]]),
        lambda: pool.put(nn.Linear(1, 1).share_memory()),
        lambda: pool.map(lambda row: row.fill(1), [own.numpy()]),
    ):
        with raises(SerializationError, "shared memory"):
            call()
    shared = None


def check_a_global_model_is_as_the_caller_has_left_it():
    def infer(_):
        output = MODEL(torch.ones(2))
        return output.tolist(), ACTIVATIONS["first"].tolist()

    MODEL.eval()[0].register_forward_hook(lambda _, x, y: ACTIVATIONS.update(first=y.detach()))
    optimizer = torch.optim.SGD(MODEL.parameters(), 0.1)
    for _ in range(3):
        assert pool.map(infer, range(3)) == [infer(0)] * 3
        MODEL(torch.ones(2)).sum().backward()
        optimizer.step()
    MODEL[0].weight.data.zero_()
    assert pool.map(infer, range(3)) == [infer(0)] * 3


class Trainer:
    def __init__(self):
        self.model = nn.Linear(100, 100)
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 1)

    def fit(self, steps):
        for _ in range(steps):
            loss = self.model(torch.ones(100)).square().sum()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self.schedule.step()
        return loss.item()


def check_no_task_goes_on_from_anothers_weights():
    trainer = Trainer()
    found = pool.map(trainer.fit, [3] * 4)
    found += pool.starmap(Trainer.fit, [(pool.put(trainer), 3)] * 4)
    assert found == [trainer.fit(3)] * 8


def check_a_view_that_replaces_an_equal_copy():
    global shared

    def write():
        shared[1][0] = 1
        return shared[0][0].item()

    whole = torch.zeros(4)
    for part, expected in (whole[:2].clone(), 0), (whole[:2], 1), (whole[1:3], 0):
        shared = [whole, part]
        assert pool.apply(write) == expected


def check_a_patched_method_that_only_torch_calls():
    def run(model):
        return model(torch.zeros(2)).tolist()

    for cls, name in (nn.Linear, "forward"), (nn.Module, "__call__"):
        stock = vars(cls)[name]
        setattr(cls, name, functools.wraps(stock)(lambda _, inputs: inputs + 7))
        try:
            assert pool.map(run, [nn.Sequential(nn.Linear(2, 2))]) == [[7, 7]]
            assert pool.apply(lambda: run(nn.Linear(2, 2))) == [7, 7]
        finally:
            setattr(cls, name, stock)
        assert pool.map(run, [model := nn.Linear(2, 2)] * 4) == [run(model)] * 4


def check_a_global_tensor_and_its_array_stay_joined():
    global shared, as_array

    def write():
        shared[0] = 1
        return as_array[0]

    shared = torch.zeros(100_000)
    for as_array, expected in (shared.numpy(), 1), (shared.numpy().copy(), 0):  # noqa: B007
        assert pool.apply(write) == expected


def check_a_checkpoint_refuses_another_precision():
    def third():
        return pool.apply(lambda: (torch.ones(()) / 3).item(), checkpoint="thirds")

    saved = third()
    torch.set_default_dtype(torch.float64)
    try:
        with raises(CheckpointError, "The setting torch.get_default_dtype(),"):
            third()
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.no_grad(), np.printoptions(precision=2):
        assert third() == saved


def check_a_patched_function_of_torch():
    stock, F.gelu = F.gelu, lambda x: x + 7
    try:
        assert pool.apply(lambda: F.gelu(torch.zeros(())).item()) == 7
    finally:
        F.gelu = stock
    assert pool.map(lambda _: F.gelu(torch.zeros(())).item(), range(4)) == [0] * 4


run_checks()
