"""Arrays and tensors that overlap in the caller still do in a task."""

from importlib.util import find_spec

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from charm_gpusched import SerializationError
from charm_gpusched.caller_state.globals.pickling import CallPickler
from charm_gpusched.values.serialize import parts_of, unpack
from support.conditions import require


def library(name):
    require(find_spec(name), f"this test needs {name}")
    return __import__(name)


def pickled(value):
    return b"".join(parts_of(CallPickler().pack(value)))


def round_trip(value):
    return unpack(pickled(value))


def assert_writes_agree(matrix, slices):
    """Write to each view of the matrix and to its copy, and compare all of them each time."""
    views = []
    for rows, columns, is_turned, dtype in slices:
        view = matrix.view(dtype)[rows, columns]
        views.append(view.T if is_turned else view)
    copies = round_trip(views)
    for view, copy in zip(views, copies, strict=True):
        view += 1
        copy += 1
        assert copy.flags.aligned and all(map(np.array_equal, views, copies))


SLICES = st.tuples(st.slices(6), st.slices(8), st.booleans(), st.sampled_from(["i4", "u1", ">i8"]))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(SLICES, min_size=2, max_size=5))
def test_a_write_to_one_view_shows_in_the_others_as_in_a_plain_call(slices):
    assert_writes_agree(np.arange(48, dtype="i4").reshape(6, 8), slices)


def test_only_the_span_of_overlapping_views_is_sent():
    matrix = np.zeros((1000, 1000))
    for views in (
        [matrix[0], matrix[-1]],
        [matrix[:, 0], matrix[:, 1]],
        [matrix[500, :600], matrix[500, 400:], matrix[-1]],
        [matrix[500, :400], matrix[500, :400], matrix[:, -1]],
        [matrix[0, at : at + 500] for at in range(100)],
    ):
        assert len(pickled(views)) < 17_000
    assert len(pickled(list(matrix.T[:100]))) < 900_000


@pytest.mark.parametrize("dtype", ["f8", "M8[s]", "U3", "i1,f4"])
def test_overlapping_columns_are_sent_without_the_rest_of_their_matrix(dtype):
    matrix = np.arange(250_000).reshape(500, 500).astype(dtype)
    views = [matrix[:-1, 7], matrix[:0:-1, 7], matrix[3]]
    assert len(pickled(views)) < 2000 * matrix.itemsize
    copies = round_trip(round_trip(views))
    views[0][3] = copies[0][3] = matrix[0, 0]
    assert all(map(np.array_equal, views, copies))


@pytest.mark.filterwarnings("error")
def test_a_broadcast_view_is_joined_without_a_warning():
    row = np.zeros(3)
    row, (wide, _) = round_trip([row, np.broadcast_arrays(row, np.zeros((2, 1)))])
    row[0] = 1
    assert wide[1, 0] == 1


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_each_view_keeps_its_class_and_whether_it_can_be_written():
    whole = np.zeros((2, 2))
    writable, matrix = whole[0], np.asmatrix(whole)
    whole.flags.writeable = False
    whole, writable, matrix = round_trip((whole, writable, matrix))
    writable[1] = 1
    assert whole[0, 1] == matrix[0, 1] == 1 and type(matrix) is np.matrix
    assert not whole.flags.writeable


@pytest.mark.parametrize("size", [4, 100_000])
def test_a_tensor_and_its_array_stay_joined(size):
    torch = library("torch")
    tensor, array = torch.zeros(size), np.zeros(size)
    for pair in (
        (tensor, tensor.numpy()),
        (tensor.numpy()[2::-1], torch.nn.Parameter(tensor[1:2])),
        (array[:2], torch.from_numpy(array[1:])),
        (torch.from_numpy(array[:2]), torch.from_numpy(array[1:])),
    ):
        one, other = round_trip(pair)
        assert [type(one), type(other)] == list(map(type, pair))
        one[:] = 1
        assert 1 in other.tolist()


def test_tensors_that_overlap_by_a_part_of_an_element_are_refused():
    torch, data = library("torch"), bytearray(16)
    pair = [torch.frombuffer(data, dtype=torch.int32, count=2, offset=at) for at in (0, 1)]
    with pytest.raises(SerializationError, match=r"overlaps.*clone"):
        pickled(pair)


def test_empty_tensors_share_no_storage():
    torch = library("torch")
    one, other = round_trip([torch.empty(0), torch.empty(0)])
    one.resize_(2).fill_(1)
    other.resize_(2).fill_(2)
    assert one.tolist() == [1, 1]


def test_frames_that_share_their_data_until_a_write_still_part_then():
    frame = library("pandas").DataFrame(np.zeros((4, 2)))
    frames = [frame, frame.iloc[:3], frame.iloc[1:], frame[0]]
    copies = round_trip(frames)
    for number in range(3):
        frames[number].iloc[1, 0] = copies[number].iloc[1, 0] = number + 1
        assert all(copy.equals(each) for copy, each in zip(copies, frames, strict=True))


def test_a_joined_view_of_a_subclass_keeps_its_attributes():
    class Measured(np.ndarray):
        unit = "m"

    whole = np.zeros(4)
    (part := whole[1:].view(Measured)).unit = "km"
    whole, part = round_trip([whole, part])
    whole[1] = 1
    assert (part[0], part.unit) == (1, "km")


NARROW = st.tuples(st.slices(6), st.slices(5), st.booleans(), st.sampled_from(["i4", "u1", "i8"]))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(NARROW, min_size=2, max_size=5), st.sampled_from([0, 2, 30, 50]))
def test_views_of_a_few_columns_stay_joined_and_aligned(slices, left):
    matrix = np.arange(6 * 62, dtype="i4").reshape(6, 62)
    assert_writes_agree(matrix[:, left : left + 10], slices)


def test_lagged_columns_take_no_more_memory_in_a_task_than_they_need():
    matrix = np.zeros((1000, 1000))
    for columns, width in (7, 8), (slice(3, 6), 24):
        later, earlier = round_trip((matrix[1:, columns], matrix[:-1, columns]))
        assert later.strides[0] == width and np.shares_memory(later, earlier)
