"""Libraries that need a GPU to make an array are stood in for. test_frameworks.py has real ones."""

import numpy as np
import pytest

from charm_gpusched import SerializationError
from charm_gpusched.values.serialize import pack, parts_of, unpack
from charm_gpusched.worker.failures import from_exception

DATA = np.arange(3)
CUDA_ARRAY = {"__cuda_array_interface__": property(lambda self: {"version": 3})}
ON_GPU = {"__dlpack_device__": lambda self: (2, 0)}


def delivered(value):
    return unpack(b"".join(parts_of(pack(value, to_cpu=True))))


def array_of(module, **members):
    """Its own way to be unpickled fails the test."""
    own = {"__module__": module, "__reduce__": lambda self: (pytest.fail, ("it took a GPU",))}
    return type("Array", (), own | members)()


def data(self):
    return DATA


def export(self, *, dl_device=None, **options):
    if dl_device != (1, 0):
        raise BufferError("on another device")
    return DATA.__dlpack__()


@pytest.mark.parametrize(
    "array",
    [
        array_of("cupy", get=data, **CUDA_ARRAY),
        array_of("cupyx.scipy.sparse._csr", get=data),
        array_of("pycuda.gpuarray", get=data, **CUDA_ARRAY),
        array_of("numba.cuda.cudadrv.devicearray", copy_to_host=data, **CUDA_ARRAY),
        array_of("tensorflow.python.framework.ops", numpy=data),
        array_of("keras.src.layers.layer", get_weights=data),
        array_of("cudf.core.dataframe", to_pandas=data, get=lambda self, key: None),
        array_of("other", numpy=data, **CUDA_ARRAY),
        array_of("other", asnumpy=data, **ON_GPU),
        pytest.param(
            array_of("other", __dlpack__=export, **ON_GPU),
            marks=pytest.mark.skipif(
                np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="DLPack copies need NumPy 2.1"
            ),
        ),
    ],
    ids=lambda array: type(array).__module__,
)
def test_an_array_arrives_as_numpy_wherever_it_sits(array):
    boxed = np.empty(1, object)
    boxed[0] = array
    result = delivered({"a": [(array,)], "b": boxed, "c": lambda: array})
    assert result["a"][0][0] is result["b"][0] is result["c"]()
    assert result["c"]().tolist() == [0, 1, 2]

    raised = ValueError("diverged", array)
    raised.weights = array
    error = unpack(from_exception(raised).error)
    assert error.args[1].tolist() == error.weights.tolist() == [0, 1, 2]


@pytest.mark.parametrize("protocol", [CUDA_ARRAY, ON_GPU])
def test_an_array_that_cannot_be_copied_is_refused_by_name(protocol):
    array = array_of("other", get=lambda self, key: None, **protocol)
    with pytest.raises(SerializationError, match=r"other\.Array in GPU memory.*NumPy"):
        delivered([array])
    assert unpack(from_exception(ValueError("diverged", array)).error).args[0] == "diverged"


class OnEither:
    @property
    def __cuda_array_interface__(self):
        raise RuntimeError("this one is on the CPU")


def test_arrays_on_the_cpu_keep_their_type():
    for array in OnEither(), np.ma.masked_array(DATA, [0, 1, 0]):
        assert type(delivered(array)) is type(array)
