"""The joblib backend, over a connection in memory."""

import threading
from importlib.util import find_spec
from multiprocessing import TimeoutError

import pytest
from joblib import Parallel, delayed, effective_n_jobs, parallel_config

from charm_gpusched import (
    ConfigError,
    Pool,
    Resources,
    UnschedulableError,
    context,
    register_joblib,
    requires,
)
from charm_gpusched.scheduler import messages as m
from support.conditions import require, wait_until

register_joblib()


def task_id(_):
    return context().task_id


def test_a_pool_of_one_gpu_is_still_used(new_pool):
    with parallel_config(backend="charm_gpusched", pool=new_pool(gpus=1)):
        assert Parallel()(map(delayed(task_id), range(20))) == [f"1.{n}" for n in range(20)]


@pytest.mark.parametrize("return_as", ["list", "generator", "generator_unordered"])
def test_results_and_errors(pool, return_as):
    with parallel_config(backend="charm_gpusched", pool=pool):
        parallel = Parallel(return_as=return_as, batch_size=3)
        with pytest.raises(ZeroDivisionError):
            list(parallel(delayed(divmod)(1, n) for n in range(30, -30, -1)))
        # After an error, joblib would run the batches that the old one has left over.
        parallel = Parallel(return_as=return_as, batch_size=3)
        assert sorted(parallel(delayed(abs)(-n) for n in range(50))) == list(range(50))


def test_options_and_declarations_reach_the_scheduler(pool, connection):
    with parallel_config(backend="charm_gpusched", pool=pool, resources=Resources(gpus=0.25)):
        assert effective_n_jobs(-1) == 8
    with parallel_config(backend="charm_gpusched", pool=pool, retries=5):
        Parallel(n_jobs=2)([delayed(requires(gpus=0)(lambda: 1))()])
    opened, submitted = (
        e for e in connection.sent if isinstance(e, m.JobOpened | m.TasksSubmitted)
    )
    assert (opened.spec.function_name, opened.spec.retries, opened.spec.ncores) == (
        "<lambda>",
        5,
        2,
    )
    assert submitted.request == Resources(gpus=0)


def fit(data, lr):
    return lr


@pytest.mark.parametrize(
    ("batch_size", "options", "label", "parameters"),
    [
        (1, {}, "'iris', lr=1", {"data": "iris", "lr": 1}),
        (1, {"label": lambda args: args[0]}, "iris", None),
        (
            2,
            {},
            "{'data': 'iris', 'lr': 1}, {'data': 'iris', 'lr': 2}",
            {"0.data": "iris", "0.lr": 1, "1.data": "iris", "1.lr": 2},
        ),
    ],
)
def test_tasks_are_told_apart_by_their_arguments(
    pool, connection, batch_size, options, label, parameters
):
    with parallel_config(backend="charm_gpusched", pool=pool, **options):
        Parallel(batch_size=batch_size)(delayed(fit)("iris", lr=lr) for lr in range(1, 9))
    first = next(e for e in connection.sent if isinstance(e, m.TasksSubmitted))
    assert (first.labels[0], first.record["parameters"][0]) == (label, parameters)


@pytest.mark.slow
def test_the_fits_of_a_grid_search_are_named_by_their_parameters_and_split(pool, connection):
    require(find_spec("sklearn"), "needs sklearn")
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import SVC

    with parallel_config(backend="charm_gpusched", pool=pool):
        GridSearchCV(SVC(), {"C": [1, 2], "gamma": [3]}, cv=2).fit([[0], [1]] * 2, [0, 1] * 2)
    assert [e.labels[0] for e in connection.sent if isinstance(e, m.TasksSubmitted)] == [
        f"SVC(), parameters={{'C': {c}, 'gamma': 3}}, split_progress=({split}, 2)"
        for c in (1, 2)
        for split in (0, 1)
    ]


def state():
    return context().state


def test_parallel_takes_the_pool_and_options_too(pool):
    calls = [delayed(state)()]
    own = {"backend": "charm_gpusched", "pool": pool}
    assert Parallel(**own, initializer=str.upper, initargs=["a"])(calls) == ["A"]
    with parallel_config(**own, initializer=str.upper, initargs=["b"]):
        assert Parallel(initializer=list)(calls) == [[]]
        assert Parallel(max_nbytes=None)(calls) == ["B"]
        with pytest.raises(ConfigError, match="'retries'"):
            Parallel(retrys=1)(calls)


def test_a_refusal_after_the_first_tasks_reaches_the_caller(pool):
    calls = [*map(delayed(abs), range(30)), delayed(requires(gpus=9)(lambda: 1))()]
    with parallel_config(backend="charm_gpusched", pool=pool), pytest.raises(UnschedulableError):
        Parallel()(calls)
    with pytest.raises(ConfigError, match="give a charm_gpusched"):
        parallel_config(backend="charm_gpusched", pool=4)


def test_a_call_that_gives_up_cancels_its_tasks(pool, connection):
    connection.holds = lambda *_: True
    with parallel_config(backend="charm_gpusched", pool=pool), pytest.raises(TimeoutError):
        Parallel(timeout=0.05)(map(delayed(abs), range(30)))
    wait_until(lambda: pool.status()["tasks"]["cancelled"] == 4)


def test_under_debug_every_task_runs_on_the_callers_thread():
    with Pool(debug=True) as pool, parallel_config(backend="charm_gpusched", pool=pool):
        threads = Parallel()(delayed(threading.get_ident)() for _ in range(30))
    assert threads == [threading.get_ident()] * 30
