"""PyTorch's tensors through our pickler, with its CPU build."""

import io
import os
from importlib.util import find_spec

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from charm_gpusched import SerializationError
from charm_gpusched.checkpoint.stored_names import unpack_saved
from charm_gpusched.values import blobs, tensors
from charm_gpusched.values.serialize import pack, parts_of, unpack
from support.conditions import require


@pytest.fixture(scope="module")
def torch():
    require(find_spec("torch"), "this test needs torch")
    import torch

    return torch


def pickled(value, **options):
    return b"".join(parts_of(pack(value, **options)))


def round_trip(value, **options):
    return unpack(pickled(value, **options))


def mapped(value, writable=True):
    packed = pack(value)
    file = blobs.file_holding(packed.parts)
    try:
        return [blobs.map_file(file, packed.size, writable) for _ in range(2)]
    finally:
        os.close(file)


def test_a_view_takes_only_its_own_elements(torch):
    matrix = torch.rand(1000, 1000)
    views = matrix[5], matrix[:, 5], matrix[::100, ::10].T, matrix[7].expand(500, -1)
    for view in views:
        assert len(pickled(view)) < 4500
        assert torch.equal(round_trip(view), view)
    for apart in (matrix[0], matrix[-1]), (matrix[:, 0], matrix[:, 1]):
        assert len(pickled(apart)) < 9000


def test_a_large_tensor_is_neither_copied_when_packed_nor_when_unpacked(torch):
    whole = torch.rand(8, 3, 200, 200).to(memory_format=torch.channels_last)
    batch = whole[2:4]
    assert np.frombuffer(pack(batch).parts[-1], "u1").ctypes.data == batch.data_ptr()
    assert whole.untyped_storage().resizable()
    view, other = mapped(batch)
    copy = unpack(view)
    assert 0 < copy.data_ptr() - np.frombuffer(view, "u1").ctypes.data < 1000
    assert torch.equal(copy, batch) and copy.stride() == batch.stride()
    copy.zero_()
    assert torch.equal(unpack(other), batch)


def test_a_tensor_from_read_only_memory_can_be_written(torch):
    assert unpack(mapped(torch.ones(100_000), writable=False)[0]).add_(1).sum() == 200_000


def kinds(torch):
    numbers = torch.arange(6.0).view(2, 3)
    types = torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.uint16, torch.complex128
    return [
        *(numbers.to(dtype) for dtype in types),
        *(torch.tensor(1.5), torch.empty(0, 3), numbers[2:], numbers.clone().requires_grad_()),
        *((numbers * 1j).conj(), (numbers * 1j).conj().imag, numbers.unfold(1, 2, 1)),
        *(numbers.to_sparse(), numbers.to_sparse_csr(), numbers.to("meta")),
        torch.nn.Parameter(numbers.to_sparse()),
        torch.quantize_per_tensor(numbers, 0.5, 0, torch.qint8),
        torch.nested.nested_tensor([numbers[0], numbers[1, :2]]),
        *(numbers.untyped_storage(), torch.device("cuda"), torch.nn.LazyLinear(2).weight),
        torch.nn.LSTM(2, 2).requires_grad_(False).apply(zero_weights).state_dict(),
    ]


def zero_weights(module):
    for weight in module.parameters():
        weight.zero_()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("to_cpu", [False, True])
def test_each_kind_arrives_as_it_is_and_equal_content_gives_equal_bytes(torch, to_cpu):
    for value, twin in zip(kinds(torch), kinds(torch), strict=True):
        data = pickled(value, to_cpu=to_cpu)
        assert data == pickled(twin, to_cpu=to_cpu)
        for copy in unpack(data), unpack_saved(data):
            assert (type(copy), repr(copy)) == (type(value), repr(value))


SLICES = st.tuples(st.slices(6), st.slices(8), st.booleans(), st.sampled_from(["int32", "uint8"]))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(SLICES, min_size=2, max_size=4))
def test_a_write_to_one_view_shows_in_the_others_as_in_a_plain_call(torch, slices):
    def forwards(part):
        return slice(part.start, part.stop, abs(part.step or 1))

    matrix, views = torch.arange(48, dtype=torch.int32).view(6, 8), []
    for rows, columns, is_turned, dtype in slices:
        view = matrix.view(getattr(torch, dtype))[forwards(rows), forwards(columns)]
        views.append(view.T if is_turned else view)
    copies = round_trip(views)
    for view, copy in zip(views, copies, strict=True):
        view += 1
        copy += 1
        assert all(map(torch.equal, views, copies))


def test_tied_weights_stay_one_and_are_sent_once(torch):
    model = torch.nn.Sequential(torch.nn.Embedding(100, 100), torch.nn.Linear(100, 100, False))
    model[1].weight = model[0].weight
    data = pickled((model, model.state_dict(), model[0].weight.data[3]))
    copy, weights, row = unpack(data)
    assert len(data) < 45_000 and copy[0].weight is copy[1].weight
    row.fill_(7)
    assert copy[0].weight[3, 0] == weights["0.weight"][3, 0] == weights["1.weight"][3, 0] == 7


def test_a_task_gets_gradients_and_hooks_and_a_result_leaves_them_behind(torch):
    weight = torch.nn.Parameter(torch.ones(2))
    weight.register_hook(lambda gradient: gradient * torch.tensor([0, 1]))
    weight.sum().backward()
    copy = round_trip(weight)
    copy.sum().backward()
    assert copy.grad.tolist() == [0, 2]
    result, loss = round_trip((weight, weight.sum()), to_cpu=True)
    assert result.requires_grad and result.grad is None and loss.numpy() == 2


@pytest.fixture
def on_gpu_1(torch, monkeypatch):
    """The CPU build has no CUDA tensors. So all claim to be on GPU 1, and moves are recorded."""
    moves = []
    monkeypatch.setattr(tensors, "_gpu_of", lambda storage: 1)
    monkeypatch.setattr(torch.Tensor, "to", lambda self, device: moves.append(str(device)) or self)
    return moves


@pytest.mark.parametrize(("gpus", "device"), [(1, "cuda:0"), (2, "cuda:1")])
def test_an_argument_on_another_gpu_arrives_on_the_tasks(
    torch, on_gpu_1, monkeypatch, gpus, device
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    tensor, named = round_trip((torch.ones(2), torch.device("cuda:1")))
    assert tensor.tolist() == [1, 1] and on_gpu_1 == [str(named)] == [device]


def test_a_task_without_a_gpu_is_told_about_a_cuda_tensor(torch, on_gpu_1, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(SerializationError, match="CUDA tensor, and the task has no GPU"):
        round_trip(torch.ones(2))


def test_a_result_comes_on_the_cpu_with_its_class_and_attributes(torch, on_gpu_1):
    class Scaled(torch.nn.Parameter):
        def __new__(cls, *, scale):
            made = super().__new__(cls, torch.ones(2))
            made.scale, made.itself = torch.tensor(scale), made
            return made

    plain = torch.zeros(2)
    plain.unit = "m"
    weight, copy = round_trip((Scaled(scale=3), plain), to_cpu=True)
    assert type(weight) is Scaled and weight.is_leaf and weight.requires_grad
    assert (weight.scale, copy.unit) == (3, "m") and weight.itself is weight
    assert not on_gpu_1


def test_a_tensor_whose_writes_would_be_lost_is_refused(torch, tmp_path):
    file = np.memmap(tmp_path / "out", "f4", "w+", shape=2000)
    received = round_trip(torch.zeros(100_000))
    for shared in torch.zeros(4).share_memory_(), torch.from_numpy(file), received.share_memory_():
        with pytest.raises(SerializationError, match=r"shared memory.*would be lost.*clone"):
            pack({"out": shared[1:]})
        assert torch.equal(round_trip(shared.clone()), round_trip(shared, to_cpu=True))


@pytest.mark.parametrize("size", [0, 8])
def test_a_tensor_whose_storage_has_been_cut_short_is_refused(torch, size):
    tensor = torch.zeros(100)[50:]
    tensor.untyped_storage().resize_(size)
    with pytest.raises(SerializationError, match="cut short"):
        pack(tensor)


def test_a_data_loaders_batches_and_mapped_weights_are_just_copied(torch, tmp_path):
    (batch,) = torch.utils.data.DataLoader(torch.arange(4), batch_size=4, num_workers=1)
    assert batch.is_shared()
    torch.save(batch, tmp_path / "weights")
    for tensor in (
        batch,
        torch.load(tmp_path / "weights", mmap=True),
        torch.from_numpy(np.arange(4)),
    ):
        assert round_trip(tensor).tolist() == [0, 1, 2, 3]


def test_a_model_that_has_arrived_can_be_trained_resized_and_saved(torch):
    model, small = unpack(mapped((torch.nn.Linear(300, 300), torch.zeros(1)))[0])
    before = model.weight.detach().clone()
    model(torch.ones(300)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    torch.save(model.state_dict(), file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()))["weight"], before - 1)
    assert small.resize_(10_000).shape == (10_000,)


def test_the_form_in_which_checkpoints_hold_tensors_stays_readable(torch):
    stored = bytes.fromhex(
        "42020000000000000005010000000000000c0000000000000000000000000000000000000000000000000000"
        "0000000000000000000000000000000000000000800595fa000000000000008c1d636861726d5f6770757363"
        "6865642e76616c7565732e74656e736f7273948c1072656275696c645f737562636c6173739493948c12746f"
        "7263682e6e6e2e706172616d65746572948c09506172616d6574657294939468008c0e72656275696c645f74"
        "656e736f729493942868008c0f72656275696c645f73746f72616765949394974e869452948c05746f726368"
        "948c07666c6f617433329493944b004b0385944b01859474945294888794529468008c1472656275696c645f"
        "74656e736f725f737461746594939468147d948c04756e6974948c016d94734e8694865230680728680b680e"
        "4b014b0285944b0185947494529486942e000000000000000000000000000000000000000000000000000000"
        "0000000000000000000000000000000000000000000000000000000000000000000000000000803f00000040"
    )
    weight, tail = unpack_saved(stored)
    tail += 1
    assert (type(weight), weight.unit, weight.tolist()) == (torch.nn.Parameter, "m", [0, 2, 3])
