"""Types and texts are those that the frameworks' sources and bug reports show."""

import pytest

from charm_gpusched.base.model.attempts import Cause
from charm_gpusched.worker.failures import gpu_cause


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
        RuntimeError("CUDA driver error: out of memory"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError(
            "NCCL error: unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'"
        ),
        RuntimeError("Cuda failure 'out of memory'"),
        RuntimeError(
            "cusolver error: CUSOLVER_STATUS_ALLOC_FAILED, when calling `cusolverDnCreate`"
        ),
        RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
        RuntimeError("CUSPARSE_STATUS_ALLOC_FAILED"),
        RuntimeError(
            'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":838'
        ),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("ncclUnhandledCudaError: ...\nLast error:\nFailed to CUDA calloc 64 bytes"),
        RuntimeError("Engine core initialization failed. See root cause above."),
        MemoryError("std::bad_alloc: out_of_memory: RMM failure at:x: Maximum pool size exceeded"),
        MemoryError("std::bad_alloc: RMM failure at:x: Maximum pool size exceeded"),
        Exception("BFCArena::AllocateRawInternal(size_t) Failed to allocate memory for requested"),
        Exception("BFCArena::Alloc Available memory of 0 is smaller than requested bytes"),
        Exception("[ONNXRuntimeError] : 1 : FAIL : CUDA failure 2: out of memory ; GPU=0"),
        Exception("cuMemAlloc failed: out of memory"),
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
        RuntimeError("CUDA driver error: an illegal memory access was encountered"),
        RuntimeError("Triton Error [CUDA]: an illegal memory access was encountered"),
        RuntimeError("Cuda failure 700 'an illegal memory access was encountered'"),
        RuntimeError("cudaErrorMisalignedAddress"),
        RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"),
        Exception("EngineCore encountered an issue. See stack trace (above) for the root cause."),
        Exception("cuCtxSynchronize failed: an illegal memory access was encountered"),
        error("numba.cuda.cudadrv.driver.CudaAPIError", Exception, code=719),
    ],
)
def test_a_broken_context(raised):
    assert gpu_cause(raised) is Cause.BROKEN_CONTEXT


@pytest.mark.parametrize(
    "text",
    [
        "CUDA unknown error - this may be due to an incorrectly set up environment",
        "No CUDA GPUs are available",
        "CUDA driver initialization failed, you might not have a CUDA gpu.",
        "Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized",
        "Unexpected error from cudaGetDeviceCount(). Error 2: out of memory",
        "Attempting to deserialize object on a CUDA device but torch.cuda.is_available() is False",
        "cudaErrorNoDevice: no CUDA-capable device is detected",
        "cudaErrorUnknown: unknown error",
        "Unable to initialize backend 'cuda': FAILED_PRECONDITION: No visible GPU devices.",
        "Error at driver init: Call to cuInit results in CUDA_ERROR_NO_DEVICE (100)",
    ],
)
def test_cuda_that_cannot_start_is_the_gpus_fault_only_if_there_is_one(text, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert gpu_cause(RuntimeError(text)) is Cause.BROKEN_CONTEXT
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpu_cause(RuntimeError(text)) is None


@pytest.mark.parametrize(
    "raised",
    [
        MemoryError(),
        MemoryError("std::bad_alloc"),
        RuntimeError("CUDA error: CUBLAS_STATUS_INVALID_VALUE when calling `cublasSgemm`"),
        OSError(2, "No such file"),
        SystemExit(2),
        ValueError("illegal instruction in line 3"),
        RuntimeError("RESOURCE_EXHAUSTED: quota exceeded"),
        RuntimeError("CUDA error: invalid device ordinal"),
        RuntimeError("Triton Error [CUDA]: invalid argument"),
        RuntimeError("sqlite: out of memory"),
        RuntimeError('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "PeerToPeerAccess.cpp":83'),
    ],
)
def test_ordinary_errors(raised, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert gpu_cause(raised) is None
