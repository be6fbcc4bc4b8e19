"""Turns an exception into a `Failure`, recognising GPU errors without importing any framework."""

import contextlib
import os
import re
import signal
import sys
import traceback
from collections.abc import Iterator

from ..base.errors import ConfigError, SerializationError
from ..base.model.attempts import Cause, Failure, shell_status
from ..base.program import rerun
from ..base.program.user_code import PACKAGE_FOLDER
from ..base.text import describe_exit
from ..hosts.cuda import context_status
from ..values.serialize import INLINE_BYTES, pack, parts_of, unpack

# These patterns are compiled at the first failure, which most runners never have.

# What PyTorch, Triton, NCCL and PyCUDA put before CUDA's own description of an error.
_CUDA_SAYS = (
    r"(?i:CUDA[ _](driver |runtime )?error|Triton Error \[CUDA\]|Cuda failure|\bcu\w+ failed)"
)
_OUT_OF_MEMORY_TYPES = (
    r"(torch|cupy)\b.*\.OutOfMemoryError|(pycuda|pyopencl)\b.*\.MemoryError"
    r"|tensorflow\b.*\.ResourceExhaustedError"
)
_OUT_OF_MEMORY_TEXTS = (
    rf"CUDA out of memory|{_CUDA_SAYS}.{{0,20}}out of memory"
    r"|CU(BLAS|DNN|FFT|RAND|SOLVER|SPARSE)_\w*ALLOC(ATION)?_FAILED"
    r"|CU(BLAS|DNN)_STATUS_NOT_INITIALIZED|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY"
    r"|RESOURCE_EXHAUSTED: .*(Out of memory|allocat)|OOM when allocating tensor"
    r"|Dst tensor is not initialized|MEM_OBJECT_ALLOCATION_FAILURE|failed: OUT_OF_RESOURCES"
    r"|Failed to CUDA [cm]alloc"  # NCCL
    r"|std::bad_alloc: (out_of_memory|RMM failure)|RMM_ERROR_OUT_OF_MEMORY"
    r"|BFCArena::Alloc.*(Failed to allocate memory|smaller than requested bytes)"  # ONNX Runtime
    # vLLM keeps the cause in another process. Mostly an earlier engine still holds the memory.
    r"|Engine core initialization failed|less than desired GPU memory utilization"
    r"|No available memory for the cache blocks"
    # On a MIG slice, PyTorch fails while it asks NVML for the figures of its usual message.
    r"|NVML_SUCCESS == r INTERNAL ASSERT FAILED.*CUDACachingAllocator"
)
_LONGEST_PICKLE = 1 << 30
"""The size of the largest exception that travels. Charm++ fails on messages of 2 GiB."""
_TYPE_IN_TRACEBACK = r"([\w.]{1,100}Error): "
# After these the CUDA context is dead, or the GPU is: only a new process can go on.
_BROKEN_CODES = {46, 214, 220, 226, 700, 702, 710, *range(714, 720), 721, 810, 911}
_BROKEN_NAMES = (
    "Contained|Illegal_?Address|Launch_?Timeout|Assert|Hardware_?Stack_?Error"
    "|Illegal_?Instruction|Misaligned_?Address|Invalid_?Address_?Space|Invalid_?Pc"
    "|Launch_?Fail(ed|ure)|Tensor_?Memory_?Leak|Mps_?Client_?Terminated|External_?Device"
    "|ECC_?Uncorrectable|Nvlink_?Uncorrectable|Devices?_?Unavailable"
)
_BROKEN_TEXTS = (
    rf"(?i)cuda_?Error_?({_BROKEN_NAMES})\b"
    rf"|{_CUDA_SAYS}.*(illegal memory access|device-side assert|launch timed out"
    r"|hardware stack error|illegal instruction|misaligned address|invalid program counter"
    r"|not supported on global/shared address space|unspecified launch failure"
    r"|uncorrectable (ECC|NVLink) error|busy or unavailable|unknown error)"
    # These are how CUDA's libraries, and vLLM, pass such an error on.
    r"|CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_(EXECUTION_FAILED|MAPPING_ERROR|INTERNAL_ERROR\b)"
    r"|CUFFT_EXEC_FAILED|EngineCore encountered an issue"
)
# CUDA starts once in a process, and a failure then is final for that process too.
_CANNOT_START_TEXTS = (
    r"(?i)CUDA unknown error|No CUDA GPUs are available|CUDA driver initialization failed"
    r"|Unexpected error from cudaGetDeviceCount|Found no NVIDIA driver"
    r"|NVIDIA driver on your system is too old|on a CUDA device but torch.cuda.is_available"
    r"|no CUDA-capable device|Unable to initialize backend 'cuda'|Error at driver init"
    r"|cuInit(\(0\))? failed|cuda_?Error_?(No_?Device|Unknown|Insufficient_?Driver"
    r"|System_?Not_?Ready|System_?Driver_?Mismatch)\b"
)


def from_exception(
    error: BaseException, otherwise: Cause = Cause.ERROR, doing: str = ""
) -> Failure:
    """Describe an exception. Its cause is `otherwise`, unless it is a GPU error.

    The message begins with `doing`.
    """
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    message = doing + f"{type(error).__name__}: {_text(error)}"[:2000]
    code = getattr(error, "returncode", None) if _is_from_subprocess(error) else None
    status = shell_status(code) if isinstance(code, int) else 1
    cause = gpu_cause(error) or otherwise
    return Failure(cause, message, _shortened(text), _pickled(error), exit_status=status)


def gpu_cause(error: BaseException) -> Cause | None:
    """Return the kind of GPU error that this is, or that it wraps, or None if it is none."""
    if context_status() in _BROKEN_CODES:
        return Cause.BROKEN_CONTEXT  # Whatever the exception says, as it may be a late effect.
    chain = [(link, _full_text(link)) for link in _chain(error)]
    if any(re.search(_BROKEN_TEXTS, text) or _cuda_code(e) in _BROKEN_CODES for e, text in chain):
        return Cause.BROKEN_CONTEXT
    # A task that was given no GPU gets the same texts, through its own fault and on any worker.
    has_gpu = os.environ.get("CUDA_VISIBLE_DEVICES")
    if has_gpu and any(re.search(_CANNOT_START_TEXTS, text) for _, text in chain):
        return Cause.BROKEN_CONTEXT
    for link, text in chain:
        names = [f"{kind.__module__}.{kind.__name__}" for kind in type(link).__mro__]
        names += re.findall(_TYPE_IN_TRACEBACK, text)
        if (
            any(re.fullmatch(_OUT_OF_MEMORY_TYPES, name) for name in names)
            or re.search(_OUT_OF_MEMORY_TEXTS, text)
            or _cuda_code(link) == 2
        ):
            return Cause.OUT_OF_MEMORY
    return None


def from_exit(code: int, evidence: str) -> Failure:
    """Describe a runner that has ended by itself. `evidence` is its stack or its last output."""
    if rerun.RECIPE in evidence:
        return Failure(Cause.ERROR, rerun.RECIPE, "", _pickled(ConfigError(rerun.RECIPE)))
    how = describe_exit(code)
    if code == -signal.SIGKILL:
        how += ", which often means that the host ran out of memory"
    return Failure(Cause.CRASH, f"its process {how}", evidence, exit_status=shell_status(code))


def _chain(error: BaseException) -> Iterator[BaseException]:
    """Yield an exception, its causes and contexts, and the members of exception groups."""
    seen, waiting = set(), [error]
    while waiting:
        link = waiting.pop()
        if id(link) not in seen:
            seen.add(id(link))
            yield link
            waiting += filter(None, (link.__cause__, link.__context__))
            if type(link).__name__.endswith("ExceptionGroup"):
                waiting += getattr(link, "exceptions", ())


def _cuda_code(error: BaseException) -> int | None:
    attribute = {"CudaAPIError": "code", "CUDARuntimeError": "status", "CUDADriverError": "status"}
    code = getattr(error, attribute.get(type(error).__name__, ""), None)
    return code if isinstance(code, int) else None


def _full_text(error: BaseException) -> str:
    """Return an exception's text, with the end of what a failed subprocess has printed."""
    texts = [_shortened(_text(error))]
    if _is_from_subprocess(error):
        streams = (getattr(error, name, None) for name in ("stdout", "stderr"))
        outputs = (out for out in streams if isinstance(out, str | bytes))
        texts += (os.fsdecode(output[-INLINE_BYTES:]) for output in outputs)
    return "\n".join(texts)


def _is_from_subprocess(error: BaseException) -> bool:
    subprocess = sys.modules.get("subprocess")  # A runner starts sooner without it.
    return subprocess is not None and isinstance(error, subprocess.CalledProcessError)


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<unprintable>"


def _shortened(text: str) -> str:
    """Return the text without its middle, if it is long."""
    half = INLINE_BYTES // 2
    return text if len(text) <= INLINE_BYTES else f"{text[:half]}\n...\n{text[-half:]}"


def _pickled(error: BaseException) -> bytes | None:
    """Return the exception's pickle, without such attributes as prevent one, or else None."""
    if not isinstance(error, Exception):
        return None  # Raised in the caller, SystemExit or KeyboardInterrupt would end the program.
    with contextlib.suppress(Exception):
        return _checked_pickle(error)
    with contextlib.suppress(Exception):
        error.__dict__ = {
            k: v for k, v in vars(error).items() if type(v) in (str, int, float, bool)
        }
        error.args = tuple(a if type(a) in (str, int, float) else repr(a) for a in error.args)
        return _checked_pickle(error)
    return None


def _checked_pickle(error: Exception) -> bytes:
    data = b"".join(parts_of(pack(error, to_cpu=True)))
    if len(data) > _LONGEST_PICKLE or type(unpack(data)) is not type(error):
        raise SerializationError("the exception would not arrive as it is")
    return data
