"""With the machine's own driver. These skip without a GPU, in CI too."""

import importlib.util
import os

import pytest

from charm_gpusched.base.settings.fields import Settings
from charm_gpusched.hosts.binding.gpu_choice import usable_gpus
from charm_gpusched.hosts.survey import survey
from support.apps import app, shown

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")


@pytest.fixture
def real_gpus():
    seen = survey()
    gpus = [] if seen.driver_fault else usable_gpus(seen, Settings())
    if not gpus:
        pytest.skip("needs a real GPU")
    env = {"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH"), **seen.environment}
    return len(gpus), {**env, "CHARM_GPUSCHED_GPU_POLICY": "any"}


@pytest.fixture
def run_on_real_gpus(local, real_gpus):
    count, env = real_gpus
    return lambda body: shown(local.run(app(body), count + 1, env=env, timeout=300))


def test_doctor_finds_each_installed_framework_on_the_assigned_gpu(local, real_gpus):
    assert "Ready to run." in local.cli("doctor", env=real_gpus[1], timeout=600).output


def test_the_cuda_driver_reports_the_assigned_gpu(run_on_real_gpus):
    (pairs,) = run_on_real_gpus("""
        def ask(number):
            meet("all", number, size)
            (assigned,) = context().gpu_uuids
            return assigned, fake_cuda.visible_uuids(assigned[:3])  # It loads any libcuda.so.1.

        size = pool.size
        show(pool.map(ask, range(size)))
    """)
    assert all(reported == [assigned] for assigned, reported in pairs)
    assert len({assigned for assigned, _ in pairs}) == len(pairs)


@needs_torch
def test_torch_results_come_on_the_cpu_and_out_of_memory_is_retried(run_on_real_gpus):
    assert run_on_real_gpus("""
        def task(_):
            import torch

            return torch.ones(1 if context().attempt else 2**42, device="cuda")

        (tensor,) = pool.map(task, [0])
        show([tensor.device.type, tensor.tolist()])
    """) == [["cpu", [1.0]]]


@needs_torch
def test_cuda_tensors_reach_the_tasks_gpu_and_come_back_whole(run_on_real_gpus):
    assert run_on_real_gpus("""
        import torch

        class Scaled(torch.nn.Parameter):
            pass

        def task(whole, row):
            row += 1
            weight = Scaled(whole)
            weight.scale = 3
            return str(whole.device), weight

        whole = torch.zeros(2, 2, device=torch.cuda.device_count() - 1)
        ((device, weight),) = pool.starmap(task, [(whole, whole[1])])
        show([device, type(weight) is Scaled, weight.scale, weight.is_cuda, weight.tolist()])
    """) == [["cuda:0", True, 3, False, [[0, 0], [1, 1]]]]


@needs_torch
def test_a_dead_context_is_noticed_behind_any_exception(run_on_real_gpus):
    assert run_on_real_gpus("""
        def task(_):
            import contextlib, torch

            if not context().attempt:
                with contextlib.suppress(RuntimeError):
                    torch.ones(2, device="cuda")[torch.tensor([5], device="cuda")].item()
                raise KeyError("nothing about CUDA")
            return torch.ones(1, device="cuda").item()

        show(pool.map(task, [0]))
    """) == [[1]]


@needs_torch
def test_the_callers_memory_is_the_runs_own_and_is_named(local, real_gpus):
    count, env = real_gpus
    body = """
        import torch

        def take(share):
            size = torch.cuda.get_device_properties(0).total_memory
            return torch.empty(int(share * size), dtype=torch.uint8, device="cuda")

        held = []
        for gpu in range(torch.cuda.device_count()):
            with torch.cuda.device(gpu):
                held.append(take(0.5))
        small, large = pool.map(lambda s: take(s).is_cuda, [0.1, 0.7], return_exceptions=True)
        show([small, "calls the pool holds" in str(large.__cause__)])
    """
    env = {**env, "CHARM_GPUSCHED_GPU_POLICY": "free_memory"}
    assert shown(local.run(app(body), count + 1, env=env, timeout=300)) == [[True, True]]


def test_managed_memory_is_the_runs_own(run_on_real_gpus):
    ((is_named, own),) = run_on_real_gpus("""
        def task(_):
            import ctypes
            from charm_gpusched.hosts import nvml, usage

            cuda, to, size = ctypes.CDLL("libcuda.so.1"), ctypes.byref, ctypes.c_size_t(2**30)
            handle, block = ctypes.c_void_p(), ctypes.c_void_p()
            assert not cuda.cuInit(0) and not cuda.cuDevicePrimaryCtxRetain(to(handle), 0)
            assert not cuda.cuCtxSetCurrent(handle)
            assert not cuda.cuMemAllocManaged(to(block), size, 1)
            assert not cuda.cuMemsetD8_v2(block, 1, size) and not cuda.cuCtxSynchronize()
            (gpu,) = (g for g in nvml.list_gpus().gpus if g.uuid in context().gpu_uuids)
            reading = usage.read_gpu(gpu, [os.getpid()])
            return reading.attributed, reading.own

        show(*pool.map(task, [0]))
    """)
    if not is_named:
        pytest.skip("NVML does not name this container's processes")
    assert own >= 2**30
