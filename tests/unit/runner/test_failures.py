"""Types and texts are those that the frameworks' sources and bug reports show."""

import pytest

from charm_gpusched.core.messages import Cause
from charm_gpusched.runner.failures import gpu_cause


def error(path, base, text="", **attributes):
    module, _, name = path.rpartition(".")
    return type(name, (base,), {"__module__": module, **attributes})(text)


@pytest.mark.parametrize(
    "raised",
    [
        error("torch.OutOfMemoryError", RuntimeError),
        error("torch.cuda.OutOfMemoryError", RuntimeError),
        error("torch.AcceleratorError", RuntimeError, "CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
        error("cupy.cuda.memory.OutOfMemoryError", MemoryError),
        error("cupy_backends.cuda.api.runtime.CUDARuntimeError", RuntimeError, status=2),
        ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1 bytes."),
        error("tensorflow.python.framework.errors_impl.ResourceExhaustedError", Exception),
        error("tensorflow.InternalError", Exception, "Dst tensor is not initialized."),
        error("numba.cuda.cudadrv.driver.CudaAPIError", Exception, code=2),
        error("pycuda._driver.MemoryError", Exception),
        error("pyopencl._cl.MemoryError", Exception),
        error("pyopencl._cl.RuntimeError", Exception, "clFinish failed: OUT_OF_RESOURCES"),
    ],
)
def test_out_of_memory_also_when_wrapped(raised):
    wrapper = KeyError("training failed")
    wrapper.__context__ = raised
    assert gpu_cause(raised) is gpu_cause(wrapper) is Cause.OUT_OF_MEMORY


@pytest.mark.parametrize(
    "raised",
    [
        RuntimeError("CUDA error: device-side assert triggered"),
        RuntimeError("CUDA error: unspecified launch failure"),
        RuntimeError("CUDA error: uncorrectable ECC error encountered"),
        RuntimeError("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory access"),
        RuntimeError("cudaErrorMisalignedAddress"),
        Exception("cuCtxSynchronize failed: an illegal memory access was encountered"),
        error("numba.cuda.cudadrv.driver.CudaAPIError", Exception, code=719),
    ],
)
def test_a_broken_context(raised):
    assert gpu_cause(raised) is Cause.BROKEN_CONTEXT


@pytest.mark.parametrize(
    "raised",
    [
        MemoryError(),
        OSError(2, "No such file"),
        SystemExit(2),
        ValueError("illegal instruction in line 3"),
        RuntimeError("RESOURCE_EXHAUSTED: quota exceeded"),
        RuntimeError("CUDA error: invalid device ordinal"),
    ],
)
def test_ordinary_errors(raised):
    assert gpu_cause(raised) is None
