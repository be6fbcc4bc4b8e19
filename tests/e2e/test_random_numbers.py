"""A seeded program repeats, and no two of its tasks draw the same numbers."""

import numpy as np
import pytest

from support.apps import shown, start_in, started
from support.conditions import wait_until

TOP = """
    import functools, random
    import numpy as np
    from random import random as uniform
    import sampling

    SEED = json.loads(os.environ["SEED"])
    random.seed(SEED), np.random.seed(SEED)
    RNG, OLD_STYLE = np.random.default_rng(SEED), np.random.RandomState(SEED)
    OWN, SEQUENCE = random.Random(SEED), np.random.SeedSequence(SEED)

    def draw(item, bound=None):
        if item == 1 and os.environ.get("CRASH") and context().attempt == 0:
            os._exit(1)
        own = [each.random() for each in (bound, context().state) if each]
        child = RNG.spawn(1)[0]
        spawned = np.random.default_rng(SEQUENCE.spawn(1)[0])
        generators = np.random, RNG, OLD_STYLE, OWN, child, spawned
        return [uniform(), *(each.random() for each in generators), *own, sampling.draw(SEED)]

    def make_generator():
        return np.random.default_rng(SEED and SEED + 1)

    def seed_itself(item):
        np.random.seed(item)
        return np.random.random()
"""
SAMPLING = """
    import threading
    import numpy as np

    class Sampler:
        def __init__(self):
            self.lock, self.rng = threading.Lock(), np.random.default_rng(5)

    SAMPLER = Sampler()

    def draw(is_seeded):
        return SAMPLER.rng.random() if is_seeded else np.random.random()
"""
BODY = """
    before = random.getstate(), np.random.get_state()[1].tolist(), RNG.bit_generator.state
    shared = np.random.default_rng(SEED and SEED + 2)
    rows = pool.map(draw, range(4)) + pool.map(draw, range(4))
    assert pool.map(seed_itself, [3, 3]) == [np.random.RandomState(3).random()] * 2
    rows += pool.map(functools.partial(draw, bound=shared), range(3), initializer=make_generator)
    rows += pool.map(draw, range(2), maxtasksperchild=1)
    rows += pool.starmap(draw, [(0, pool.put(shared))] * 2)
    rows += [pool.apply(draw, [0, shared]) for _ in range(3)]
    with pool.executor() as executor:
        rows += executor.map(functools.partial(draw, bound=shared), range(3))
    saved = os.environ["SAVED"]
    if os.environ.get("CRASH"):  # An earlier run has got through some of the items.
        pool.map(draw, [3, 2], checkpoint=saved)
    rows += pool.map(draw, [0, 2, 2, 3], checkpoint=saved)
    first = np.random.default_rng(SEQUENCE).random()
    assert pool.apply(lambda: np.random.default_rng(SEQUENCE).random()) == first
    own = [np.random.default_rng(seed) for seed in range(3)]
    assert pool.map(lambda rng: rng.random(), own) == [rng.random() for rng in own]
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), RNG.bit_generator.state)
    show([number for row in rows for number in row])
"""


def numbers(machines, form, gpus, seed, **variables):
    machines.driver.set(gpus)
    machines.write("sampling.py", SAMPLING)
    saved = f"saved-{len(list(machines.directory.glob('saved-*')))}"
    machines.environment |= {"SEED": seed, "SAVED": saved, "CRASH": "", **variables}
    (found,) = shown(start_in(form, machines, BODY, TOP).wait(120, check=True))
    assert len(set(found)) == len(found) > 150
    return found


@pytest.mark.parametrize("form", ["plain", "charmrun"])
def test_a_seeded_program_repeats_on_any_number_of_gpus_and_through_retries(local, form):
    assert numbers(local, form, 1, "7") == numbers(
        local, form, 8 if form == "plain" else 3, "7", CRASH="1"
    )


def test_another_seed_or_none_gives_other_numbers(local):
    first, *others = (set(numbers(local, "plain", 1, seed)) for seed in ("null", "null", "8"))
    assert all(first.isdisjoint(other) for other in others)


def test_seeds_in_modules_that_only_tasks_import(local):
    local.write("seeding.py", "import numpy as np\nnp.random.seed(5)")
    local.write(
        "model.py", "import numpy as np\nW, RNG = np.random.rand(), np.random.default_rng(0)"
    )
    top = """
        import random
        random.seed(1)

        def draw(_):
            import seeding, model, numpy as np
            return model.W, np.random.rand(), model.RNG.random(), random.random()
    """
    runs = []
    for gpus in 1, 3:
        local.driver.set(gpus)
        body = "show(pool.map(draw, range(3), maxtasksperchild=1) + pool.map(draw, range(6)))"
        runs += shown(start_in("plain", local, body, top).wait(60, check=True))
    assert runs[0] == runs[1]
    assert {weight for weight, *_ in runs[0]} == {np.random.RandomState(5).rand()}
    assert len({number for row in runs[0] for number in row}) == 1 + 9 * 3


@pytest.mark.parametrize("library", ["random", "numpy.random"])
def test_a_library_that_a_module_imports_first_draws_alike_in_every_runner(local, library):
    local.driver.set(2)
    local.write("model.py", f"import {library}\nW = {library}.random()")
    local.write(
        "drawing.py",
        f"def draw(_):\n    import model, {library}\n    return model.W, {library}.random()",
    )
    top = f"import drawing, {library}\n{library}.seed(1)"
    body = "show(pool.map(drawing.draw, range(3), maxtasksperchild=1))"
    (first,), (second,) = (
        shown(start_in("plain", local, body, top).wait(60, check=True)) for _ in range(2)
    )
    assert first == second and len({number for row in first for number in row}) == 1 + 3


def test_a_lost_host_changes_no_number(two_hosts):
    top = "import random\nrandom.seed(1)\ndef draw(item): return hold(item), random.random()"
    results = []
    for loses_a_host in True, False:
        two_hosts.driver.set(1)
        program = start_in("plain", two_hosts, "show(pool.map(draw, range(4)))", top)
        if loses_a_host:
            wait_until(lambda: started(two_hosts, "*.hostb.*"))
            two_hosts.network.crash("hostb")
            (two_hosts.directory / "release").touch()
        results += shown(program.wait(120, check=True))
        two_hosts.network.restore("hostb")
    assert results[0] == results[1]
