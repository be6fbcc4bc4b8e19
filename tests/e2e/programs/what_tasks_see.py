"""What a task sees, on one host with two GPUs."""

import contextlib
import dataclasses
import enum
import functools
import importlib.util
import io
import logging
import mmap
import multiprocessing
import os
import pickle
import sys
import threading
import time
import xml.dom.minidom
from fractions import Fraction
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np
import own_module

from charm_gpusched import (
    CheckpointError,
    ConfigError,
    Resources,
    SerializationError,
    context,
    pool,
)
from support.cases import raises
from support.forms import IS_PLAIN, run_checks

os.environ["REMOVED_LATER"] = "from the top level"
with open("top_level_runs", "a") as runs:
    print(os.getpid(), file=runs)

SCALE = 1
RATE = 1
CONFIG = {"rate": 1}
LARGE = np.zeros(500_000)
OUT = f"out-{time.time_ns()}"
LOCK = threading.Lock()
MARKER = object()
STATE = {}
NAME = "first"
model = table = weights = optimizer = None
counter = 0


class Settings:
    rate = 1


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Point:
    x: int

    def scaled(self):
        return self.x * SCALE


class Refused(Exception):
    pass


def scale(x):
    return SCALE * x


@functools.cache
def cached_scale(x):
    return scale(x)


def decorated(function):
    return lambda x: function(x)


@decorated
def hidden_scale(x):
    return SCALE * x


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)


def said_by(action):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        result = action()
    return result, said.getvalue()


def check_a_global_that_the_caller_assigns():
    global SCALE
    assert pool.map(scale, [1, 2]) == [1, 2]
    SCALE = 10
    for function in scale, cached_scale, hidden_scale, lambda x: next(scale(x) for _ in "."):
        assert pool.map(function, [1, 2]) == [10, 20]
    assert pool.map(lambda point: point.scaled(), [Point(1)]) == [10]
    assert pool.apply_async(lambda function: function(3), [scale]).get() == 30
    shared = pool.put(Point(4))
    assert pool.map(lambda point: point.scaled(), [shared]) == [40]
    SCALE = 1
    assert pool.map(scale, [1, 2]) == [1, 2]


def check_a_call_that_is_repeated_sees_each_change():
    def read():
        return SCALE, CONFIG["rate"], own_module.RATE, os.environ.get("ROUND"), offset

    global SCALE
    futures, expected, offset = [], [], 0
    with pool.executor() as executor:
        for step in range(30):
            if step == 5:
                SCALE = 2
            elif step == 10:
                CONFIG["rate"] = 7
            elif step == 15:
                own_module.RATE = 2
            elif step == 20:
                os.environ["ROUND"] = "late"
            elif step == 25:
                offset = 1
            futures.append(executor.submit(read))
            expected.append(read())
    assert [future.result() for future in futures] == expected
    SCALE = CONFIG["rate"] = own_module.RATE = 1
    del os.environ["ROUND"]


def check_changes_in_place_in_a_class_and_in_a_module():
    def read(_):
        return CONFIG["rate"], Settings.rate, own_module.RATE, own_module.rate()

    assert pool.map(read, [0]) == [(1, 1, 1, 1)]
    CONFIG["rate"], Settings.rate, own_module.RATE = 2, 3, 4
    assert pool.map(read, [0]) == [(2, 3, 4, 4)]
    assert pool.apply_async(own_module.rate).get() == 4
    own_module.RATE = 1


def check_a_class_attribute_that_changes_back_and_forth():
    class Local:
        rate = 1

    def read(_):
        return Settings.rate

    Settings.rate = 1
    old = pool.put(Settings())
    assert pool.map(read, range(4)) == [1] * 4
    Settings.rate = Local.rate = 2
    assert pool.map(lambda item: item.rate, [Settings(), Local()] * 2) == [2] * 4
    assert pool.map(read, [old] * 4) == [2] * 4
    Settings.rate = 1
    assert pool.map(read, range(4)) == [1] * 4
    own = pool.map(lambda item: item.rate, [Settings()] * 4, initializer=set_own_rate)
    assert own == [9] * 4


def set_own_rate():
    Settings.rate = 9


def check_each_call_sees_the_values_of_its_own_submission():
    global SCALE
    gate = pool.map_async(wait_for, ["submitted"] * 2)
    futures = []
    for number in range(30):
        SCALE = number // 3
        futures += pool.apply_async(scale, [1]), pool.apply_async(Point.scaled, [Point(1)])
        futures.append(pool.apply_async(lambda point: point.scaled(), [Point(1)]))
    SCALE = 1
    Path("submitted").touch()
    assert [future.get() for future in futures] == [number // 9 for number in range(90)]
    gate.get()


class Trainer:
    steps = 0

    def fit(self, steps):
        self.steps += steps
        return self.steps * SCALE


def check_each_task_has_its_own_copy_of_what_is_bound():
    global SCALE
    trainer = Trainer()
    with pool.executor() as executor:
        for fit in trainer.fit, functools.partial(Trainer.fit, trainer), lambda n: trainer.fit(n):
            found = [pool.apply(fit, [8]) for _ in range(3)] + pool.map(fit, [8] * 3)
            assert found + [executor.submit(fit, 8).result() for _ in range(3)] == [8] * 9
        futures = []
        for SCALE in range(8):  # noqa: B007
            futures.append(executor.submit(lambda each: each.fit(1), Trainer()))
    SCALE = 1
    assert [future.result() for future in futures] == list(range(8))


def check_a_large_global_is_sent_once_and_again_when_it_changes():
    def read(_):
        LARGE[1] = 5  # It is writable, and the runner's own copy.
        return LARGE[0]

    connection = pool._client().connection
    kept, keep = [], connection.keep
    connection.keep = lambda parts: kept.extend([1] * (sum(map(len, parts)) > 1e6)) or keep(parts)
    for value in 1, 2:
        LARGE[0] = value
        assert [pool.apply_async(read, [n]).get() for n in range(5)] == [value] * 5
        assert pool.map(read, range(9)) == [value] * 9 and len(kept) == value
    del connection.keep
    assert LARGE[1] == 0
    earlier_view = LARGE[:]
    LARGE.setflags(write=False)
    for earlier_view[0] in 3, 4:
        assert pool.map(lambda _: LARGE[0], [0]) == [earlier_view[0]]


def check_arrays_are_not_sent_again_when_only_their_holder_changes():
    global table
    table = {"data": np.ones(500_000), "rate": 1}
    connection = pool._client().connection
    sizes, keep = [], connection.keep
    connection.keep = lambda parts: sizes.append(sum(map(len, parts))) or keep(parts)
    for table["rate"] in 1, 2, 3:
        assert pool.apply(lambda: table["rate"] * table["data"][0]) == table["rate"]
    del connection.keep
    assert sum(size > 1e6 for size in sizes) == 1


def check_a_large_global_is_read_once_when_a_small_one_beside_it_changes():
    global table, weights, optimizer

    class Counted:
        def __reduce__(self):
            print(end=".")
            return int, ()

    def read(item=None):
        return (
            table["row"] is weights["row"],
            weights["rate"],
            table["row"][0],
            item is table["row"],
        )

    table = {f"word {number}": number for number in range(50_000)} | {"row": [0], "_": Counted()}
    weights = {"row": [0], "rate": 0}
    pool.apply(read)
    for weights["rate"] in 1, 2, 2, 3:
        with contextlib.redirect_stdout(io.StringIO()) as pickles:
            assert pool.apply(read) == (False, weights["rate"], 0, False)
        assert pickles.getvalue() == "."
    assert pool.apply(read, [table["row"]]) == (False, 3, 0, True)
    for weights["row"] in table["row"], table["row"], [0], [0], table["row"], [0]:
        assert pool.apply(read) == read()
    table["row"][0] = 1
    assert pool.apply(read) == read()

    def write():
        optimizer[0][0] = 1
        return weights[0]

    weights = np.zeros(100_000)
    for optimizer in [np.zeros(2)], [np.zeros(2)], [weights[:2]]:
        assert pool.apply(write) == (optimizer[0].base is weights)


def check_globals_that_hold_one_object_still_do():
    global weights, optimizer, table
    weights = [np.zeros(3)]
    optimizer, table = {"parameters": weights[0]}, pool.put([7])
    assert pool.map(lambda _: (optimizer["parameters"] is weights[0], table), [0]) == [(True, [7])]
    assert pool.map(lambda _, default=MARKER: default is MARKER, [0]) == [True]


def load():
    global model
    model = threading.Lock()
    STATE["name"] = NAME
    os.chdir("/")
    os.environ["CHOSEN"] = "by the initializer"


def check_what_the_initializer_sets_is_the_runners_own():
    global model, NAME

    def read(_):
        return model.locked(), STATE["name"], os.getcwd(), os.environ["CHOSEN"]

    for model, NAME in (None, "first"), (threading.Lock(), "first"), (3, "second"):
        os.environ["CHOSEN"] = f"by the caller, with {model}"
        expected = False, NAME, "/", "by the initializer"
        assert pool.map(read, range(4), initializer=load) == [expected] * 4


def check_what_a_task_assigns_is_the_runners_own():
    global counter

    def count(_):
        global counter
        counter += 1
        return os.getpid(), counter

    counter = 100
    counts = pool.map(count, range(6))
    counts += pool.map(lambda _: count(_), range(6))
    for runner in {pid for pid, _ in counts[:6]}:
        own = sorted(number for pid, number in counts if pid == runner)
        assert own == list(range(101, 101 + len(own)))
    counter = 200
    assert pool.apply(count, [0])[1] == 201


def rename(name):
    global NAME
    NAME = name


def check_what_a_task_has_assigned_gives_way_to_the_callers_next_value():
    for name in "a", "b", NAME:
        assert pool.map(lambda _: rename("by a task") or time.sleep(0.1), range(4))
        rename(name)
        assert pool.map(lambda _: NAME, range(4)) == [name] * 4


def check_a_cache_lasts_until_a_global_that_it_reads_changes():
    global SCALE, RATE

    def ask(_):
        return cached_scale(7), own_module.cached_rate(), RATE

    def misses(_):
        return own_module.cached_rate.cache_info().misses, own_module.cached_rate.cache_info().hits

    for SCALE in 2, 3, 1:
        own_module.RATE = SCALE
        assert pool.map(ask, range(4)) == [(7 * SCALE, SCALE, 1)] * 4
    RATE = 2
    assert {result for result, _ in pool.map(lambda _: (ask(_), misses(_)), range(4))} == {
        (7, 1, 2)
    }
    assert max(hits for _, hits in pool.map(misses, range(4))) > 0
    RATE = 1


def move_weights():
    weights["device"] = "cuda"
    return os.getpid()


def check_what_the_initializer_changes_in_place_outlasts_an_alias():
    global weights, optimizer, table
    weights = {"device": "cpu", "values": [0], "point": Point(1)}
    optimizer, table = [weights["values"]], Point(2)
    options = {"initializer": move_weights}
    assert pool.map(lambda _: weights["device"], range(4), **options) == ["cuda"] * 4
    assert pool.map(lambda _: optimizer and weights["device"], range(4), **options) == ["cuda"] * 4

    def runner_of(function):
        return pool.apply_async(function, resources=Resources(device=0), **options).get()

    assert runner_of(lambda: context().state) == runner_of(lambda: table and context().state)


def check_a_task_can_pickle_what_it_is_given():
    global table
    table = {"colour": Colour.RED}
    assert pickle.loads(pool.map(pickle.dumps, [Point(1)])[0]) == Point(1)
    assert pickle.loads(pool.apply_async(lambda: pickle.dumps(table)).get()) == table


def check_tasks_write_into_a_mapped_file():
    global weights, table
    weights = np.memmap("mapped", "i4", "w+", offset=8, shape=(4, 3), order="F")
    table = weights[::-1, 2]

    def write(row):
        weights[row, 0], table[row] = 1, row
        table.flush()

    pool.map(write, range(4))
    assert weights.tolist() == [[1, 0, 3], [1, 0, 2], [1, 0, 1], [1, 0, 0]]
    rows = np.asarray(weights)
    pool.map(lambda row: row.fill(5), rows[:2])
    pool.map(lambda at: rows[at].fill(6), [2])
    pool.apply(lambda: context().state.fill(7), initializer=lambda row: row, initargs=[rows[3]])
    assert weights.tolist() == [[5] * 3, [5] * 3, [6] * 3, [7] * 3]
    result = pool.apply(lambda: weights[0])
    os.remove("mapped")
    assert result.tolist() == [5] * 3
    with raises(SerializationError, "global", "weights", "would be lost"):
        pool.map(write, [0])


def check_other_shared_memory_is_refused():
    array = np.frombuffer(mmap.mmap(-1, 64))
    with raises(SerializationError, "shared memory", "copy()"):
        pool.apply(np.sum, [array])
    with raises(SerializationError, "own_module.TOTAL"):
        pool.apply(lambda: own_module.TOTAL.value)
    assert pool.apply(np.sum, [array.copy()]) == 0
    block = SharedMemory(create=True, size=8)
    with raises(SerializationError, "shared memory", "memmap"):
        pool.apply(lambda: block.buf[0])
    block.unlink()


@functools.singledispatch
def kind_of(value):
    return "other"


kind_of.register(int, lambda _: "int")


def check_idioms_of_multiprocessing():
    global table
    table = threading.local()
    own = pool.map(lambda _: table.value, [0], initializer=lambda: setattr(table, "value", 3))
    assert own == [3] and pool.map(kind_of, [1, ""]) == ["int", "other"]
    if IS_PLAIN:
        with multiprocessing.Manager() as manager:
            queue = manager.Queue()
            pool.map(queue.put, [5])
            assert queue.get() == 5


def check_a_global_that_cannot_travel():
    global LOCK, table
    if not IS_PLAIN:
        assert pool.map(lambda _: LOCK.locked(), [0]) == [False]
    LOCK, table = threading.Lock(), {"lock": threading.Lock()}
    with raises(SerializationError, "global LOCK", "initializer"):
        pool.map(lambda _: LOCK.locked(), [0])
    assert pool.apply(lambda: globals()["Point"](2)) == Point(2)
    with raises(SerializationError, "global table", "lock"):
        pool.apply(lambda: len(globals()["table"]))


def check_a_modules_own_object_serves_while_it_is_like_the_callers():
    global table, SCALE
    table = own_module.STORE

    def count(_):
        table.count += 1
        return table.count, table is own_module.STORE, SCALE

    for SCALE in 2, 3, 1:  # Each change needs the store as the import made it.
        assert pool.apply(count, [0], resources=Resources(device=0), retries=0) == (1, True, SCALE)
    table.count = 5
    with raises(SerializationError, "own_module.STORE", "differs"):
        pool.apply(count, [0])
    table.count = 0


def check_a_modules_own_object_does_not_serve_once_it_shows_another_state():
    mode, lines, scores = own_module.MODE, own_module.LINES, own_module.SCORES
    for read, change in (
        (lambda: own_module.MODE.get(), lambda: mode.set("exact")),
        (lambda: own_module.LINES.tell(), lines.readline),
        (
            lambda: own_module.SCORES.execute("SELECT * FROM scores").fetchall(),
            lambda: scores.execute("INSERT INTO scores VALUES (1)"),
        ),
    ):
        assert pool.apply(read) == read()
        change()
        with raises(SerializationError, "own_module.", "differs"):
            pool.apply(read)


def check_a_cached_property_comes_as_the_caller_has_it():
    class Local:
        rate = functools.cached_property(lambda _: own_module.RATE)

    used = [Local(), own_module.Box()]
    assert [each.rate for each in used] == [1, 1]
    own_module.RATE = 2
    assert pool.map(lambda each: each.rate, [*used, Local(), own_module.Box()]) == [1, 1, 2, 2]
    own_module.RATE = 1


def check_all_runners_order_a_set_alike():
    orders = pool.map(lambda _: "".join(set("abcdefghijkl")), range(3), maxtasksperchild=1)
    assert len(set(orders)) == 1


def check_a_folder_named_by_the_time():
    assert said_by(lambda: set(pool.map(lambda _: OUT, range(8)))) == ({OUT}, "")
    if IS_PLAIN:
        assert Path("top_level_runs").read_text().split() == [str(os.getpid())]


def get_model():
    global model
    model = model or (NAME, os.urandom(8))
    return model


def check_a_lazy_model_stays_across_functions_until_the_caller_changes_something():
    global model, NAME
    model, NAME, here = None, "first", {"resources": Resources(device=0)}
    loaded = pool.apply(get_model, **here)
    assert pool.apply(lambda: CONFIG and get_model(), **here) == loaded
    assert pool.apply(lambda item: item.x and get_model(), [Point(1)], **here) == loaded
    NAME = "second"
    assert pool.apply(get_model, **here)[0] == "second"


def check_initargs_are_built_once_and_stay_the_globals_that_they_are():
    global weights
    weights = {"device": "cpu"}
    options = {"initializer": lambda own: own.update(device="cuda") or own, "initargs": [weights]}
    found = pool.map(lambda _: (weights["device"], context().state is weights), range(4), **options)
    assert found == [("cuda", True)] * 4
    changed = pool.map(lambda own: own.pop("device"), [weights] * 3, retries=0, **options)
    assert changed == ["cuda"] * 3


def check_a_function_and_its_item_share_what_they_did():
    layers = [[0], [0]]
    grow = functools.partial(lambda whole, part: part.append(1) or whole, layers)
    assert pool.map(grow, layers) == [[[0, 1], [0]], [[0], [0, 1]]]


def check_an_item_that_changes_as_it_is_drawn_arrives_as_it_was_then():
    global SWEPT
    SWEPT = {"rates": [0], "weights": np.zeros(2)}

    def by_rate():
        for SWEPT["rates"][0] in range(3):
            yield SWEPT

    def by_weight():
        for SWEPT["weights"][0] in range(3):
            yield SWEPT

    def read(item):
        return item["rates"][0] + item["weights"][0], item is SWEPT

    for each_of in pool.imap, pool.map, pool.executor().map:
        SWEPT["rates"][0] = SWEPT["weights"][0] = 0
        assert list(each_of(read, by_rate())) == [(0, True), (1, False), (2, False)]
        assert list(each_of(read, by_weight())) == [(2, True), (3, False), (4, False)]


def check_views_of_one_array_stay_joined():
    def write(whole, part):
        part[0] = 1
        return whole.tolist()

    whole = np.zeros((2, 2), int)
    assert pool.apply(write, [whole, whole[:, 1]]) == [[0, 1], [0, 0]]
    assert pool.apply(write, [whole[0], whole[:, 1]]) == [0, 1]
    assert pool.apply(lambda pair: write(*pair), [pool.put((whole[0], whole[:, 1]))]) == [0, 1]

    def write_globals():
        return write(weights, optimizer)[-1]

    global weights, optimizer
    data = np.zeros(100_000)
    weights = data[:60_000]
    for optimizer in data[59_999:], data[59_999:].copy(), data[59_999:]:
        assert pool.apply(write_globals) == (optimizer.base is data)


def check_each_task_has_its_own_copy_of_a_shared_value():
    def spoil(value):
        value["steps"] += 1
        value["data"][0] += 1
        return value["steps"], value["data"][0]

    shared = pool.put({"steps": 0, "data": np.zeros(100_000)})
    assert pool.map(spoil, [shared] * 6) == [(1, 1)] * 6


class SlowToCopy:
    def __reduce__(self):
        return time.sleep, (0.3,)


def check_slow_copies_are_pointed_out_once():
    _, said = said_by(lambda: pool.map(functools.partial(lambda *_: 0, SlowToCopy()), range(10)))
    assert said.count("only read in the initializer") == 1


def check_a_member_of_a_library_that_the_caller_has_replaced():
    def ask():
        return xml.dom.minidom.parse("<a/>"), np.cos(0), np.pi

    stock = xml.dom.minidom.parse, np.cos, np.pi
    xml.dom.minidom.parse, np.cos, np.pi = functools.wraps(stock[0])(lambda _: SCALE), abs, 3
    try:
        assert pool.apply(ask, resources=Resources(device=0)) == (1, 0, 3)
    finally:
        xml.dom.minidom.parse, np.cos, np.pi = stock
    assert pool.apply(lambda: (np.cos(0), np.pi), resources=Resources(device=0)) == (1, np.pi)


def check_a_replaced_member_travels_however_its_library_is_reached():
    class Holder:
        library, own = np, own_module

    def in_closure(library):
        return lambda: library.cos(0)

    def cosine(library):
        return library.cos(0)

    def simplest(number):
        return number.limit_denominator() - 5

    stock = np.cos, Fraction.limit_denominator
    np.cos, Fraction.limit_denominator, own_module.RATE = abs, lambda _: 5, 0
    try:
        for function, *args in (
            [in_closure(np)],
            [lambda library=np: library.cos(0)],
            [cosine, np],
            [lambda: cosine(np)],
            [lambda libraries: libraries["best"].cos(0), {"best": np}],
            [lambda handle: handle.cos(0), pool.put(np)],
            [lambda: Holder.library.cos(0)],
            [lambda: Holder.own.RATE],
            [simplest, Fraction(1)],
            [lambda: simplest(Fraction(1))],
        ):
            assert pool.apply(function, args, maxtasksperchild=1) == 0
    finally:
        np.cos, Fraction.limit_denominator, own_module.RATE = *stock, 1


def check_a_method_of_a_librarys_class_that_the_caller_has_replaced():
    def ask(_):
        return Fraction(1).limit_denominator()

    stock, Fraction.limit_denominator = Fraction.limit_denominator, lambda _: 5
    try:
        assert pool.map(ask, range(4)) == [5] * 4
    finally:
        Fraction.limit_denominator = stock
    assert pool.map(ask, range(4)) == [1] * 4


def shifted(x):
    return x + SCALE


def check_a_tasks_own_children_see_the_callers_globals():
    def in_child(method):
        with multiprocessing.get_context(method).Pool(1) as children:
            return children.apply(shifted, [1])

    global SCALE
    SCALE = 10
    found = pool.map(in_child, ["fork", "spawn", "forkserver"])
    SCALE = 1
    assert found == [11] * 3


def check_a_module_that_only_tasks_import_sees_the_callers_other_modules():
    def ask():
        import imported_late

        return imported_late.rate()

    own_module.RATE = 7
    assert pool.apply(ask) == 7 and "imported_late" not in sys.modules
    own_module.RATE = 1


def check_directory_path_variables_and_arguments():
    def read(_):
        import found_later

        variables = [os.environ.get(name) for name in ("SET_LATER", "REMOVED_LATER")]
        return Path("name").read_text(), found_later.VALUE, variables, sys.argv[1:]

    Path("inner").mkdir()
    Path("name").write_text("outer")
    Path("inner/name").write_text("inner")
    Path("inner/found_later.py").write_text("VALUE = 3")
    home, visible = os.getcwd(), os.environ.get("CUDA_VISIBLE_DEVICES")
    sys.path.append(os.path.abspath("inner"))
    os.chdir("inner")
    os.environ.update(SET_LATER="yes", CUDA_VISIBLE_DEVICES="7")
    del os.environ["REMOVED_LATER"]
    try:
        for options in [{}] if IS_PLAIN else [{}, {"isolate": False}]:
            assert pool.map(read, [0], **options) == [("inner", 3, ["yes", None], sys.argv[1:])]
        assert pool.map(lambda _: os.environ["CUDA_VISIBLE_DEVICES"], [0]) != ["7"]
    finally:
        os.chdir(home)
        del os.environ["SET_LATER"], os.environ["CUDA_VISIBLE_DEVICES"]
        os.environ.update({"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    assert pool.map(lambda _: (os.getcwd(), os.getenv("SET_LATER")), [0, 1]) == [(home, None)] * 2


def check_tasks_in_the_worker_pe():
    global SCALE
    SCALE = 5
    if IS_PLAIN:
        with raises(ConfigError, "isolate=False", "do not run your script"):
            pool.map(scale, [1], isolate=False)
    else:
        assert pool.map(scale, range(4), isolate=False) == [0, 5, 10, 15]
        nested = pool.map(lambda x: pool.map(scale, [x])[0] + SCALE, [1], isolate=False)
        assert nested == [10]
    SCALE = 1


def check_results_and_exceptions_are_of_the_callers_classes():
    def refuse(_):
        raise Refused("no")

    method = Point.scaled
    assert pool.map(lambda x: (Point(x), Colour.RED), [1]) == [(Point(1), Colour.RED)]
    with raises(Refused, 'raise Refused("no")'):
        pool.map(refuse, [0])
    assert Point.scaled is method
    assert pool.map(lambda _: xml.dom.minidom.parseString("<a/>").firstChild.tagName, [0]) == ["a"]


def check_a_redefined_helper_is_used_at_once():
    original = scale
    for factor in 2, 3:
        exec(f"def scale(x): return {factor} * x", globals())
        assert pool.map(lambda x: scale(x), [1, 2]) == [factor, 2 * factor]
    globals()["scale"] = original


def check_a_module_that_runners_cannot_import():
    Path("hidden").mkdir()
    Path("hidden/unlisted.py").write_text(Path(own_module.__file__).read_text())
    spec = importlib.util.spec_from_file_location("unlisted", "hidden/unlisted.py")
    module = sys.modules["unlisted"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.RATE = 8
    assert pool.apply_async(module.rate).get() == 8
    assert type(pool.apply_async(lambda: module.Box()).get()) is module.Box


def check_a_reloaded_module_is_used_at_once():
    path = Path("reloaded.py")
    path.write_text("def value(_): return 1")
    importlib.invalidate_caches()
    module = importlib.import_module("reloaded")
    assert pool.map(module.value, range(4)) == [1] * 4
    path.write_text("def value(_): return 22")
    importlib.reload(module)
    assert pool.map(module.value, range(4)) == [22] * 4


def log(count):
    logging.debug("too fine")
    for number in range(count):
        logging.getLogger("training").info("step %d", number, extra={"point": Point(1)})
    try:
        raise ValueError("logged")
    except ValueError:
        logging.exception("it failed")


def check_records_are_in_the_callers_file_when_the_call_returns():
    logging.basicConfig(filename="log", level=logging.INFO, format="%(name)s %(message)s")
    for options in [{}] if IS_PLAIN else [{}, {"isolate": False}]:
        os.truncate("log", 0)
        pool.map(log, [2, 3000], **options)
        lines = Path("log").read_text().splitlines()
        assert lines.count("training step 1") == 2 and "training step 2999" in lines
        assert lines.count("ValueError: logged") == 2 and "root too fine" not in lines
    logging.root.handlers.clear()


def check_a_slow_handler_holds_up_only_the_task_that_logs():
    class Stuck(logging.Handler):
        seen = 0

        def emit(self, record):
            released.wait()
            self.seen += 1

    def flood():
        for number in range(1000):
            logging.warning("x" * 10_000)
            Path("flooded").write_text(str(number))

    released, handler = threading.Event(), Stuck()
    logging.root.addHandler(handler)
    future = pool.apply_async(flood)
    while not os.path.exists("flooded"):
        pool.map(abs, [0])
    for _ in range(100):
        assert pool.map(abs, [-1]) == [1]
    assert int(Path("flooded").read_text() or 0) < 500
    released.set()
    future.get()
    assert handler.seen == 1000
    logging.root.handlers.clear()


def rated(x):
    return Point(own_module.double(x) * RATE)


def check_checkpoints_see_a_changed_global_and_the_module_that_tasks_get():
    global RATE

    def resume(*words):
        if words:
            with raises(CheckpointError, *words, "checkpoint_version"):
                pool.map(rated, [1], checkpoint="saved")
        else:
            results, said = said_by(lambda: pool.map(rated, [1], checkpoint="saved"))
            assert results == [Point(2)] and not said, said

    source = Path(own_module.__file__)
    text = source.read_text()
    resume()
    source.write_text(f'"""Documented."""\n# And commented.\n{text}')
    resume()
    RATE = 2
    resume("global RATE")
    assert pool.map(rated, [1], checkpoint="saved", checkpoint_version="2") == [Point(4)]
    RATE = 1
    source.write_text(text.replace("2 * x", "3 * x"))
    resume()  # Tasks still get the text that this run has loaded.
    source.write_text(text)
    resume()


run_checks()
