"""What frameworks raise, return and do to a GPU, with the CPU builds of JAX and PyTorch."""

import re
import sys
from importlib.util import find_spec

import pytest

from support.apps import app, script, shown, start_in
from support.cases import FORMS, in_both_forms
from support.conditions import require

CANNOT_START = """
    TEXTS = [
        "CUDA unknown error - this may be due to an incorrectly set up environment",
        "No CUDA GPUs are available",
        "CUDA driver initialization failed, you might not have a CUDA gpu.",
        "Unexpected error from cudaGetDeviceCount(). Error 101: invalid device ordinal",
    ]

    def start_cuda(number=0):
        if context().gpu_ids in ([2], []):
            Path(f"failed.{os.getpid()}.{context().task_id}.{context().attempt}").touch()
            raise RuntimeError(TEXTS[number % 4])

    def train(number):
        start_cuda(number)
        if not context().attempt:  # Or the healthy GPUs could finish before the bad one starts.
            until(lambda: len(list(Path().glob("failed.*"))) >= 3)
        return number
"""

MODELS = """
    import torch

    WIDTH = 512

    class Model(torch.nn.Sequential):
        def __init__(self, weights):
            super().__init__(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(3)))
            for weight in self.parameters() if weights == "loaded" else ():
                torch.nn.init.ones_(weight)

    LOADED, RANDOM, IMPORTED = Model("loaded"), Model("random"), Model("random")
"""


@pytest.fixture(scope="module")
def checks(local_checks):
    return local_checks("frameworks.py")


@pytest.mark.parametrize(("form", "name"), in_both_forms("frameworks.py"))
def test_check(checks, form, name):
    checks[form].verify(name)


@pytest.fixture(scope="module")
def tensor_checks(local_checks):
    require(find_spec("torch"), "this test needs torch")
    return local_checks("tensors.py", {"models.py": MODELS})


@pytest.mark.slow
@pytest.mark.parametrize(("form", "name"), in_both_forms("tensors.py"))
def test_tensors(tensor_checks, form, name):
    tensor_checks[form].verify(name)


@pytest.mark.parametrize("form", FORMS)
def test_a_caller_in_a_container_is_not_taken_for_a_stranger(local, form):
    local.driver.set(1)
    body = """
        fake_cuda.allocate(12 * 2**30, kind="contained")
        show(pool.map(abs, [-1]))
    """
    program = start_in(form, local, body).wait(check=True)
    assert shown(program) == [[1]]


def test_a_caller_that_starts_its_own_pool_is_told_from_its_runners(local):
    local.driver.set(1)
    body = """
        def take(_):
            fake_cuda.allocate(2 * 2**30)
            until(lambda: Path("release").exists())

        fake_cuda.allocate(12 * 2**30)
        with Pool(gpu_policy="exclusive") as pool:
            taking = pool.apply_async(take, [0])
            until(lambda: pool.status()["gpus"][0]["memory_used"] == 14 * 2**30)
            with raises(UnschedulableError, "calls the pool holds 12GiB of the 16GiB"):
                pool.apply(abs, [0], resources=Resources(gpu_memory="8GiB"))
            Path("release").touch()
            show(taking.get())
    """
    local.write("own.py", script(body))
    assert shown(local.spawn(sys.executable, "own.py").wait(check=True)) == [None]


@pytest.mark.parametrize("options", ["", "initializer=start_cuda"])
def test_a_gpu_on_which_cuda_cannot_start_costs_no_task_and_is_quarantined(local, options):
    local.driver.set(4)
    program = local.run(app(f"show(pool.map(train, range(100), {options}))", CANNOT_START), 5)

    assert shown(program) == [list(range(100))]
    assert re.findall(r"GPU \S+:(\d) is quarantined", program.output) == ["2"]
    runners = [path.name.split(".")[1] for path in local.directory.glob("failed.*")]
    assert len(set(runners)) == len(runners) >= 3


@pytest.mark.parametrize(("gpus", "options"), [(1, "resources=Resources(gpus=0)"), (0, "")])
def test_a_task_without_a_gpu_that_wants_cuda_just_fails(local, gpus, options):
    local.driver.set(gpus)
    body = f"show(list(map(repr, pool.map(train, range(4), return_exceptions=True, {options}))))"
    (errors,) = shown(local.run(app(body, CANNOT_START), 2))

    assert [error.partition("(")[0] for error in errors] == ["RuntimeError"] * 4
    assert len(list(local.directory.glob("failed.*"))) == 4  # None was retried.


def test_jax_results_do_not_start_jax_in_the_caller(local):
    require(find_spec("jax"), "this test needs jax")
    local.driver.set(1)
    top = """
        def make(fail):
            import jax
            import jax.numpy as jnp

            if fail:
                raise ValueError("diverged", jnp.ones(2))
            key = jax.random.key(7)
            return {
                "nested": [(jnp.arange(3),)],
                "scalar": jnp.float32(1.5),
                "half": jnp.full((2, 2), 0.5, jnp.bfloat16),
                "large": jnp.ones(100_000),
                "keys": jax.random.split(key, 3),
                "key": key,
                "drawn": jax.random.uniform(key),
            }

        def draw(key):
            import jax

            return jax.random.uniform(key)
    """
    body = """
        import numpy

        for _ in "computed", "from the checkpoint":
            got, error = pool.map(make, [False, True], return_exceptions=True, checkpoint="saved")
            arrays = got["nested"][0][0], got["scalar"], got["half"], error.args[1]
            assert all(type(a) is numpy.ndarray and a.flags.writeable for a in arrays)
            show([[str(a.dtype), a.astype(float).tolist()] for a in arrays])
            assert got["large"].sum() == 100_000 and got["keys"].shape == (3, 2)
        assert pool.map(draw, [got["key"]]) == [got["drawn"]]
        show("jax" in sys.modules)
    """
    arrays = [
        ["int32", [0, 1, 2]],
        ["float32", 1.5],
        ["bfloat16", [[0.5, 0.5], [0.5, 0.5]]],
        ["float32", [1, 1]],
    ]
    assert shown(local.run(app(body, top), 2, timeout=120)) == [arrays, arrays, False]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("place", ["shell", "module"])
def test_jax_platforms_keeps_only_the_caller_on_the_cpu(local, form, place):
    require(find_spec("jax"), "this test needs jax")
    local.driver.set(1)
    local.environment["JAX_PLATFORMS"] = "cpu" if place == "shell" else None
    module = """
        import os

        os.environ.setdefault("JAX_PLATFORMS", "cpu")

        import jax

        def platforms(_):
            return jax.config.jax_platforms, jax.numpy.ones(2).sum().item()
    """
    local.write("model.py", module)
    body = "show([model.platforms(0), *pool.map(model.platforms, [0])])"
    program = start_in(form, local, body, "import model").wait(120, check=True)
    assert shown(program) == [[["cpu", 2], ["", 2]]]


def test_torch_results_on_the_cpu_arrive_as_they_are(local):
    require(find_spec("torch"), "this test needs torch")
    local.driver.set(1)
    top = """
        def make(_):
            import torch

            model = torch.nn.Linear(2, 1, dtype=torch.bfloat16)
            optimizer = torch.optim.SGD(model.parameters())
            return model, optimizer, torch.eye(2).to_sparse(), torch.Generator().manual_seed(3)
    """
    body = """
        ((model, optimizer, sparse, generator),) = pool.map(make, [0])
        assert optimizer.param_groups[0]["params"][0] is model.weight
        show([str(model.weight.dtype), sparse.to_dense().tolist(), generator.initial_seed()])
    """
    assert shown(local.run(app(body, top), 2, timeout=120)) == [
        ["torch.bfloat16", [[1, 0], [0, 1]], 3]
    ]


def test_metrics_of_torch_and_jax_reach_the_caller_as_numbers(local):
    require(find_spec("torch") and find_spec("jax"), "this test needs torch and jax")
    local.driver.set(1)
    top = """
        def train(_):
            import jax.numpy as jnp
            import torch

            loss = torch.ones(2, dtype=torch.bfloat16, requires_grad=True).mean() / 4
            return context().report(torch.tensor(3), a=loss, b=jnp.bfloat16(0.5), c=jnp.int32(2))
    """
    body = """
        show(pool.map(train, [0], on_report=lambda report: repr([report.step, report.metrics])))
        show("jax" in sys.modules or "torch" in sys.modules)
    """
    program = local.run(app(body, top), 2, timeout=120)
    assert shown(program) == [["[3, {'a': 0.25, 'b': 0.5, 'c': 2}]"], False]
