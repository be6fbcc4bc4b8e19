"""The job that `doctor` runs. It only observes: launch/job_checks.py judges what it reports.

Its argument is the plan, as JSON. Each step ends with a line of JSON.
"""

import ctypes
import functools
import importlib.util
import json
import math
import os
import pkgutil
import resource
import time
from collections.abc import Callable
from typing import Any
from uuid import UUID

import pynvml
from charm4py import Chare, charm

import charm_gpusched

from ... import PlacementGroup, Resources, context

_LARGE_BYTES = 4 << 20
_LEAST_FREE_BYTES = 2 << 30
"""A framework's context takes hundreds of megabytes, which another's job might then lack."""
_NO_GPU = functools.partial(Resources, gpus=0, cpus=0.01)


class Witness(Chare):  # type: ignore[misc]
    """Plain Charm4py, so that it works before the pool has sent anything."""

    def echo(self, data: bytes) -> bytes:
        return data

    def describe_host(self, folder: str) -> dict[str, object]:
        try:
            pynvml.nvmlInit()
            driver = pynvml.nvmlSystemGetDriverVersion()
        except pynvml.NVMLError:
            driver = None
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
        return {"driver": driver, "descriptors": descriptors, "sees": os.path.isdir(folder)}


def ask_cuda(_: object = None) -> list[str] | str:
    """The UUIDs that CUDA sees here, without their prefix; or what went wrong."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return str(error)
    count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if code := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return f"initialising CUDA gave error {code}"
    # Only the newer call tells MIG slices apart.
    get_uuid = getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid
    uuids = []
    for ordinal in range(count.value):
        if code := cuda.cuDeviceGet(ctypes.byref(device), ordinal) or get_uuid(raw, device):
            return f"asking for a UUID gave error {code}"
        uuids.append(str(UUID(bytes=raw.raw)))
    return uuids


def describe_build(framework: str) -> dict[str, object]:
    module = importlib.import_module(framework)
    if framework == "torch":
        has_cuda = bool(module.version.cuda)
    elif framework == "jax":
        plugins = importlib.util.find_spec("jax_plugins")
        folders = (plugins and plugins.submodule_search_locations) or []
        has_cuda = any("cuda" in plugin.name for plugin in pkgutil.iter_modules(folders))
    else:
        has_cuda = True
    return {"version": str(module.__version__), "has_cuda": has_cuda}


def allocate(framework: str, _: object) -> list[str] | str | None:
    """Computes on the framework's default GPU, and answers for it as `ask_cuda` does.

    None if the GPU is too full to try.
    """
    if _is_nearly_full(context().gpu_uuids[0]):
        return None
    module = importlib.import_module(framework)
    if framework == "torch":
        ones = module.ones(1000, device="cuda")
        ordinal = ones.device.index
    elif framework == "jax":
        device = module.devices("cuda")[0]
        ones = importlib.import_module("jax.numpy").ones(1000, device=device)
        ordinal = device.local_hardware_id
    else:
        ones = module.ones(1000)
        ordinal = ones.device.id
    if (total := float(ones.sum())) != 1000:
        return f"the sum of 1000 ones came out as {total}"
    seen = ask_cuda()
    return seen if isinstance(seen, str) else seen[ordinal : ordinal + 1]


def _is_nearly_full(uuid: str) -> bool:
    try:
        pynvml.nvmlInit()
        memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid))
    except pynvml.NVMLError:
        return False
    return bool(memory.free < min(_LEAST_FREE_BYTES, memory.total / 2))


def count_ranks(_: object) -> int:
    return int(context().comm.allreduce(1))


class Steps:
    """Runs steps and reports them. One that hangs ends the job, as a message cannot be recalled."""

    def __init__(self) -> None:
        self._current = "", "", math.inf
        self._began = 0.0
        self._watch()

    def run(self, name: str, subject: str, seconds: float, work: Callable[[], object]) -> Any:
        self._current, self._began = (name, subject, seconds), time.monotonic()
        try:
            self._report(answer=(answer := work()))
            return answer
        except Exception as error:
            self._report(error=_describe(error))
            return None

    def _watch(self) -> None:
        if time.monotonic() - self._began > (seconds := self._current[2]):
            self._report(error=f"no answer in {seconds:g} s", hung=True)
            charm.abort("A step hung.")  # charm.exit() would wait for every PE.
        charm.scheduleCallableAfter(self._watch, 1)

    def _report(self, **outcome: object) -> None:
        name, subject, _ = self._current
        print("\ndoctor", json.dumps({"step": name, "subject": subject, **outcome}), flush=True)


def _describe(error: BaseException) -> str:
    lines = [f"{type(error).__name__}: {error}"]
    if isinstance(error, charm_gpusched.TaskCrashedError) and error.__cause__:
        lines += str(error.__cause__).splitlines()[2:12]  # Its last words, or its stack.
    return "\n".join(lines)


def _is_installed(package: str) -> bool:
    spec = importlib.util.find_spec(package)
    return bool(spec and spec.origin)  # Any folder of that name has a spec, but no origin.


def main(args: list[str]) -> None:
    plan = json.loads(args[-1])
    pool, gpus, hosts, seconds = charm_gpusched.pool, plan["gpus"], plan["hosts"], plan["seconds"]
    # The user's settings are for the user's tasks.
    once: dict[str, Any] = {"retries": 0, "timeout": seconds, "maxtasksperchild": 1}

    def visit(pe: int) -> object:
        witness, data = Chare(Witness, onPE=pe), os.urandom(_LARGE_BYTES)
        is_intact = witness.echo(data, ret=True).get() == data
        facts = witness.describe_host(plan["folder"], ret=True).get()
        return {"bytes": len(data), "intact": is_intact, **facts}

    def on_each_gpu(function: Callable[[str], object]) -> object:
        futures = [
            pool.apply_async(function, (gpu,), resources=Resources(device=gpu), **once)
            for gpu in gpus
        ]
        answers = {}
        for gpu, future in zip(gpus, futures, strict=True):
            try:
                answers[gpu] = future.get()
            except Exception as error:
                answers[gpu] = _describe(error)
        return answers

    def on_cpu(function: Callable[[Any], object], item: object, resources: Any) -> object:
        return pool.apply_async(function, (item,), resources=resources, **once).get()

    step = Steps().run
    for host, pe in hosts.items():
        step("host", host, plan["transfer_seconds"], functools.partial(visit, pe))
    step("pool", "", seconds, lambda: len(pool.map(abs, range(pool.size), timeout=seconds)))
    step("cuda", "", 2 * seconds, lambda: on_each_gpu(ask_cuda))
    for name in filter(_is_installed, plan["frameworks"]):
        describe = functools.partial(on_cpu, describe_build, name, _NO_GPU())
        if (build := step("build", name, 2 * seconds, describe)) and build["has_cuda"]:
            probe = functools.partial(allocate, name)
            step("allocate", name, 2 * seconds, functools.partial(on_each_gpu, probe))
    if plan["mpi"] and _is_installed("mpi4py"):
        places = [*hosts] * (2 if len(hosts) == 1 else 1)
        group = PlacementGroup([_NO_GPU(device=host) for host in places], mpi=True)
        step("mpi", "", seconds, lambda: on_cpu(count_ranks, None, group))
    charm.exit()


charm.start(main)
