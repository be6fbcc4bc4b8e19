"""Calls whose items, results and bound values hold this package's own classes and functions.

Release 0.2.0 ran this from a checkout under Python 3.11, and left the folder `saved`. Any edit of
a function here changes its fingerprint. Each task that runs adds a line to the file `ran`.
"""

import dataclasses
import functools
import pickle
import sys

import numpy as np

import charm_gpusched
from charm_gpusched import PlacementGroup, Resources, TaskCrashedError, context, requires

SMALL = Resources(gpus=0, cpus=0.5, memory="1MiB")


class DivergedError(charm_gpusched.GpuSchedError):
    def __init__(self, step):
        super().__init__(f"at step {step}")
        self.step = step


@dataclasses.dataclass
class Trial:
    rate: float
    resources: Resources = SMALL


class Sealed:
    """Its state is a pickle inside the pickle."""

    def __getstate__(self):
        return pickle.dumps(SMALL)

    def __setstate__(self, state):
        self.content = pickle.loads(state)


def note_run():
    with open("ran", "a") as log:
        print("ran", file=log)


@requires(gpus=0)
def rich(item):
    note_run()

    class Local:
        def get(self):
            return item

    return {
        "array": np.arange(3, dtype=">i2"),
        "own": [SMALL, PlacementGroup([SMALL]), TaskCrashedError("lost"), Resources, requires],
        "context": context(),
        "error": DivergedError(7),
        "code": [Local(), lambda: 1, functools.cache(lambda: 2), object()],
        "trial": Trial(0.5),
        "sealed": Sealed(),
    }


def pair(first, second):
    note_run()
    return first, second


def count(item):
    note_run()
    return 1


def run_calls(pool):
    from charm_gpusched import ConfigError, context

    saved, held = {"checkpoint": "saved"}, SMALL

    def closure(item):
        note_run()
        return held.cpus, ConfigError.__name__, context().attempt

    for result in pool.map(rich, range(2), **saved):
        assert result["array"].dtype == ">i2" and result["array"].tolist() == [0, 1, 2]
        resources, group, error, *definitions = result["own"]
        assert (resources, group) == (SMALL, PlacementGroup([SMALL]))
        assert type(error) is TaskCrashedError and definitions == [Resources, requires]
        assert type(result["error"]) is DivergedError and result["error"].step == 7
        local, one, two, _ = result["code"]
        assert (local.get(), one(), two()) == (result["context"].index, 1, 2)
        assert result["trial"] == Trial(0.5) and result["sealed"].content == SMALL
    assert pool.map(closure, [0], **saved) == [(0.5, "ConfigError", 0)]
    assert pool.map(functools.partial(pair, SMALL), [1], **saved) == [(SMALL, 1)]
    items = [SMALL, PlacementGroup([SMALL]), Trial(0.1), DivergedError(1), Resources, closure]
    assert pool.map(count, [*items, pool.put([SMALL])], **saved) == [1] * 7
    if hasattr(charm_gpusched, "register_joblib"):
        import joblib

        charm_gpusched.register_joblib()
        with joblib.parallel_config("charm_gpusched", pool=pool, checkpoint="saved/joblib"):
            assert joblib.Parallel(batch_size=1)([joblib.delayed(count)(0)]) == [1]
    print("all is right")


def main(_):
    run_calls(charm_gpusched.pool)
    assert charm.pool.submit([(count, 0)], scheduler="per_host", checkpoint="saved") == [1]
    charm.exit()


if "charm4py" in sys.argv:
    from charm4py import charm

    charm.start(main)
elif __name__ == "__main__":
    with charm_gpusched.Pool(1) as plain_pool:
        run_calls(plain_pool)
