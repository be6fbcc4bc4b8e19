"""With the machine's own driver. These skip without a GPU, in CI too."""

import importlib.util
import os

import pytest

from charm_gpusched.base.settings.fields import Settings
from charm_gpusched.hosts.binding.gpu_choice import usable_gpus
from charm_gpusched.hosts.survey import survey
from support.apps import app, shown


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


def test_torch_results_come_on_the_cpu_and_out_of_memory_is_retried(run_on_real_gpus):
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs torch")
    assert run_on_real_gpus("""
        def task(_):
            import torch

            return torch.ones(1 if context().attempt else 2**42, device="cuda")

        (tensor,) = pool.map(task, [0])
        show([tensor.device.type, tensor.tolist()])
    """) == [["cpu", [1.0]]]
