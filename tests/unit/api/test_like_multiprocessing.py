"""What scripts written for multiprocessing.Pool rely on."""

import gc
import multiprocessing
import threading
import weakref

import pytest

from charm_gpusched import ConfigError, TaskCancelledError, as_completed
from charm_gpusched.base.background import Background
from support.conditions import wait_until


def test_its_calls_and_their_argument_names(pool):
    assert pool.apply(pow, (2, 3)) == pool.apply(func=pow, args=(2,), kwds={"exp": 3}) == 8
    assert pool.map(func=abs, iterable=[-1], chunksize=1) == [1]
    assert pool.starmap(func=pow, iterable=[(2, 3)]) == [8]
    assert pool.starmap_async(func=pow, iterable=[[2, 3], (3, 2)]).get() == [8, 9]
    assert pool.map_async(abs, iterable=[-1]).get() == [1]
    assert list(pool.imap(func=abs, iterable=[-1])) == [1]
    assert list(pool.imap_unordered(func=abs, iterable=[-1])) == [1]
    with pytest.raises(ZeroDivisionError):
        pool.apply(divmod, (1, 0))
    with pytest.raises(TypeError, match="another name"):
        pool.map(fn=abs, func=abs, items=[])


@pytest.mark.parametrize(
    ("call", "good", "bad", "result"),
    [
        ("apply_async", ((4, 2), {}), ((1, 0), {}), (2, 0)),
        ("starmap_async", ([(4, 2)], None), ([(1, 0), (2, 0)], None), [(2, 0)]),
    ],
)
def test_callbacks_by_position_are_called_once(pool, call, good, bad, result):
    results, errors = [], []
    futures = [getattr(pool, call)(divmod, *a, results.append, errors.append) for a in (good, bad)]
    for future in futures:
        future.wait()
    assert results == [result] and [type(error) for error in errors] == [ZeroDivisionError]
    assert [future.successful() for future in futures] == [True, False]


def test_the_fourth_argument_of_map_async_is_ncores_or_the_callback(pool, connection):
    seen = []
    assert pool.map_async(abs, [-1], None, 1, callback=seen.append).get() == [1]
    assert connection.sent[0].spec.ncores == 1
    assert pool.map_async(abs, [], None, seen.append).get() == []
    assert seen == [[1], []]
    with pytest.raises(ConfigError, match="without calling it"):
        pool.apply_async(abs, [1], callback=3)


def test_a_future_is_ready_only_after_its_callback_which_holds_nothing_up(pool):
    entered, release = threading.Event(), threading.Event()
    future = pool.apply_async(abs, [-1], callback=lambda _: (entered.set(), release.wait()))
    assert entered.wait(30)
    assert pool.map(abs, [-2]) == [2]
    assert not future.ready()
    with pytest.raises(TimeoutError):
        next(as_completed([future], timeout=0))
    release.set()
    assert next(as_completed([future])).get() == 1


def test_a_callback_may_use_the_pool_and_may_fail(pool, capsys):
    seen = []

    def callback(value):
        seen.append(pool.apply_async(abs, [-value - 1], callback=seen.append).get())
        raise SystemExit("from the callback")

    assert pool.apply_async(abs, [-1], callback=callback).get() == 1
    pool._client().callbacks.wait()
    assert seen == [2, 2] and "from the callback" in capsys.readouterr().err


def test_waits_that_run_out(pool, connection):
    connection.holds = lambda *_: True
    errors = []
    future = pool.apply_async(abs, [-1], error_callback=errors.append)
    results = pool.imap(abs, [-1, -2])
    future.wait(0.01)
    with pytest.raises(ValueError, match="not ready"):
        future.successful()
    for wait in future.get, results.next:
        with pytest.raises(multiprocessing.TimeoutError) as caught:
            wait(timeout=0.01)
        assert isinstance(caught.value, TimeoutError)
    assert future.cancel() and not future.wait() and not future.successful()
    assert [type(error) for error in errors] == [TaskCancelledError]
    connection.holds = lambda *_: False
    assert [results.next(30), results.next()] == [1, 2]


def test_a_background_thread_ends_with_its_owner():
    background = Background("short-lived")
    background.submit(background.wait)
    background.wait()
    thread, reference = background._thread, weakref.ref(background)
    del background
    wait_until(lambda: (gc.collect(), reference() is None and not thread.is_alive())[1])
