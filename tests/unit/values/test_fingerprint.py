import collections
import copy
import dataclasses
import datetime
import decimal
import enum
import functools
import os
import pickle
import re
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from charm_gpusched.base.errors import CheckpointError
from charm_gpusched.values.identity.fingerprint import code_digests, digest


@dataclasses.dataclass
class Config:
    rate: float
    tags: frozenset = frozenset()

    @functools.cached_property
    def doubled(self):
        return 2 * self.rate

    def scaled(self, x):
        return self.rate * x


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


class Tags(set):
    pass


class Node:
    def __init__(self, name):
        self.name, self.links = name, set()


Point = collections.namedtuple("Point", "x y")


def defined(source, file="script.py"):
    """The `f` of a script."""
    namespace = {"__name__": "script"}
    exec(compile(textwrap.dedent(source), file, "exec"), namespace)
    return namespace["f"]


def test_values_that_differ_get_different_digests():
    values = [
        *(None, 0, 1, -1, 1.0, True, False, 0.0, -0.0, 1j, float("nan"), 10**5000),
        *("", "1", b"1", bytearray(b"1"), "\ud800", "x" * 32, "x" * 33, ..., range(3), slice(3)),
        *((), [], {}, set(), frozenset(), (1,), [1], {1}, ((),), ("a", "b"), ("ab",), (1, 2)),
        *({1: 2}, {2: 1}, {1: 2, 3: 4}, {1: 4, 3: 2}, Point(1, 2), Tags({1}), Tags({2})),
        *(collections.OrderedDict(a=1, b=2), collections.OrderedDict(b=2, a=1)),
        *(collections.defaultdict(list), collections.defaultdict(int), collections.deque([1])),
        *(Path("1"), Colour.RED, Colour.BLUE, Colour, Config, int, len, os, np.sin, np.cos),
        *(Config(1), Config(2), Slotted(1), Slotted(2), Config(1).scaled, Config(2).scaled),
        *(functools.partial(max, 1), functools.partial(max, 2), functools.partial(max, key=1)),
        *(re.compile("a"), re.compile("b"), decimal.Decimal(1), datetime.date(2020, 1, 1)),
        *("a".upper, "b".upper, np.random.default_rng(1), np.random.default_rng(2)),
        *(np.int64(1), np.int32(1), np.float64(1), np.array(1), np.array([1]), np.array([[1]])),
        *(np.zeros(2), np.zeros(2, int), np.zeros((0, 2)), np.zeros((2, 0)), np.str_("1")),
        *(np.array([1], object), np.array(["a"]), np.array([1], "M8[s]"), np.array([1], "M8[D]")),
        *(np.zeros(1, [("a", "i4")]), np.zeros(1, [("b", "i4")]), np.longdouble(1)),
        np.longdouble(1) + np.finfo(np.longdouble).eps,
        *(np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 2], mask=[1, 0])),
    ]
    seen = {}
    for position, value in enumerate(values):
        assert seen.setdefault(digest(value), position) == position


def test_identity_and_order_of_insertion_do_not_count():
    shared = ["a" * 40]
    assert digest([shared, shared]) == digest([["a" * 40], ["".join(["a"] * 40)]])
    assert digest({"a": 1, "b": 2}) == digest({"b": 2, "a": 1})
    assert digest({0, 8, 16}) == digest({16, 8, 0})
    assert digest(Tags([0, 8])) == digest(Tags([8, 0]))
    first, second = (collections.defaultdict(int, x) for x in ({1: 1, 2: 2}, {2: 2, 1: 1}))
    assert digest(first) == digest(second)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(VALUES, VALUES)
def test_a_copy_has_the_same_digest_and_an_unequal_value_another(value, other):
    assert digest(pickle.loads(pickle.dumps(value))) == digest(value)
    if value != other and repr(value) != repr(other) and "nan" not in repr(value):
        assert digest(value) != digest(other)


def test_an_arrays_layout_and_padding_do_not_count(tmp_path):
    array = np.arange(24.0).reshape(4, 6)
    np.save(tmp_path / "array.npy", array)
    assert digest(array) == digest(np.asfortranarray(array))
    assert digest(array) == digest(np.load(tmp_path / "array.npy", mmap_mode="r"))
    assert digest(array[::2, ::-3]) == digest(array[::2, ::-3].copy())
    padded = np.dtype([("a", "i1"), ("b", "i8")], align=True)
    dirty = np.full(16, 255, np.uint8).view(padded)
    dirty["a"] = dirty["b"] = 0
    assert digest(dirty) == digest(np.zeros(1, padded))


def test_tensors_and_models_count_by_their_values():
    torch = pytest.importorskip("torch")
    tensor = torch.arange(6.0).reshape(2, 3)
    assert digest(tensor.T) == digest(tensor.T.contiguous())
    assert digest(tensor[:1, 1]) == digest(torch.tensor([1.0]))
    different = [tensor, tensor + 1, tensor.T, tensor.bfloat16(), tensor.numpy(), tensor[0, 0]]
    different += [tensor.to_sparse(), (tensor + 1).to_sparse(), tensor[:0], tensor > 1]
    assert len(set(map(digest, different))) == len(different)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    assert code_digests(model) == code_digests(copy.deepcopy(model))
    assert digest(model) != digest(torch.nn.Sequential(torch.nn.Linear(2, 2)))


def test_lazily_cached_attributes_do_not_count():
    config, path = Config(1.5), Path("a/b")
    before = code_digests([config, path, Slotted(1)])
    assert (config.doubled, path.parts, hash(path)) == (3, ("a", "b"), hash(Path("a/b")))
    copy.copy(Slotted(1))  # This leaves __slotnames__ on the class.
    assert code_digests([config, path, Slotted(1)]) == before


def test_cycles_end_and_their_shape_counts():
    def ring(*names):
        nodes = [Node(name) for name in names]
        for node, following in zip(nodes, nodes[1:] + nodes[:1], strict=True):
            node.links.add(following)
        return nodes

    assert len({digest(set(ring(*"abc"))) for _ in range(20)}) == 1
    assert digest(ring(*"abc")[0]) != digest(ring(*"acb")[0])


def test_much_sharing_does_not_multiply_the_work():
    value = []
    for _ in range(80):
        value = [value, value]
    assert digest(value) == digest(copy.deepcopy(value))
    calls = " + ".join(f"g{n}()" for n in range(30))
    source = "".join(f"def g{n}(): return {calls}\n" for n in range(30)) + "f = g0"
    assert digest(defined(source)) == digest(defined(source))


def test_what_cannot_be_identified_is_refused(monkeypatch):
    monkeypatch.setattr("charm_gpusched.values.identity.fingerprint._MAX_REVISITS", 1000)
    deep = functools.reduce(lambda inner, _: [inner], range(5000), [])
    tangle = [[] for _ in range(30)]
    for node in tangle:
        node += tangle
    for value, reason in [
        ({"lock": threading.Lock()}, "_thread.lock"),
        ((x for x in "a"), "generator"),
        (deep, "nested too deeply"),
        (tangle, "too many ways"),
    ]:
        with pytest.raises(CheckpointError, match=reason):
            digest(value)


def test_an_object_may_stand_for_a_digest():
    class Handle:
        def __init__(self, value):
            self.lock, self.value = threading.Lock(), value

        def __content_digest__(self, _):
            return digest(self.value)

    assert digest([Handle(1)]) == digest([Handle(1)]) != digest([Handle(2)])


def test_names_of_files_lines_comments_and_docstrings_do_not_count():
    plain = "def f(x):\n    class Local: pass\n    return [y + 1 for y in x]"
    annotated = '''

    def f(x):
        """Adds one."""
        # To each.
        class Local: pass
        return [y + 1 for y in x]
    '''
    assert digest(defined(plain)) == digest(defined(annotated, "moved.py"))


@pytest.mark.parametrize(
    "source",
    [
        "def f(x): return x + @",
        "def f(x): return x.a@",
        "def f(x=@): return x",
        "def f(*, x=@): return x",
        "def f(x): return x in {'a', @}",
        "def f(x): return lambda: [@ for _ in x]",
        "f = (lambda k: lambda x: k * x)(@)",
        "def h(): return @\ndef g(): return h()\ndef f(): return [g() for _ in 'a']",
        "def g(): return f() + @\ndef f(): return g()",
        "class A:\n def m(self): return @\ndef f(): return A().m()",
        "class A:\n rate = @\nclass B(A): pass\ndef f(): return B.rate",
        "class A:\n @property\n def p(self): return @\ndef f(): return A().p",
        "class A:\n @staticmethod\n def s(): return @\ndef f(): return A.s()",
        "class A:\n def __call__(self): return @\nf = A()",
        "class A:\n def m(self): return self.n()\n def n(self): return @\nf = A().m",
        "def make(k):\n class A:\n  def m(self): return k\n return A()\nf = make(@)",
        "import enum\nclass E(enum.Enum):\n A = @\ndef f(): return E.A",
        "from typing import NamedTuple\nclass P(NamedTuple):\n x: int = @\ndef f(): return P()",
        "from dataclasses import *\n@dataclass\nclass C:\n x: int = @\ndef f(): return C()",
        "import functools\n@functools.lru_cache\ndef f(): return @",
        "import functools\n@functools.cache\ndef g(): return @\ndef f(): return g()",
        "import functools\n@functools.singledispatch\ndef f(x): pass\nf.register(int, lambda x: @)",
        "import contextlib\n@contextlib.contextmanager\ndef g(): yield @\ndef f(): return g()",
        "import numpy\n@numpy.vectorize\ndef f(x): return @",
        "def twice(g): return lambda: 2 * g()\n@twice\ndef f(): return @",
        "from functools import partial\ndef g(x): pass\nh = partial(g, @)\ndef f(): return h()",
    ],
)
def test_a_change_in_what_a_function_runs_counts(source):
    one, same, other = (defined(re.sub(r"@(?![a-z])", value, source)) for value in "112")
    assert code_digests(one) == code_digests(same) != code_digests(other)


def test_data_globals_are_not_seen():
    one, other = (defined(f"RATE = {rate}\ndef f(): return RATE") for rate in (1, 2))
    assert digest(one) == digest(other)


def test_digests_do_not_depend_on_the_hash_seed(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        textwrap.dedent("""
        import dataclasses, enum, functools, sys
        from charm_gpusched.checkpoint.store import Checkpoint
        from charm_gpusched.values.identity.fingerprint import code_digests, digest

        @dataclasses.dataclass(frozen=True)
        class Config:
            tags: frozenset = frozenset("defaults")

        Mode = enum.Enum("Mode", "fast slow exact")

        def f(x, known={"p", "q", "r"}):
            return x in {"alpha", "beta", "gamma", ("delta", 1)} and Config(), Mode

        words = set("the quick brown fox".split())
        item = [words, dict.fromkeys(words), {Config(frozenset(word)) for word in words}, set(Mode)]
        print(digest(item).hex(), code_digests(functools.partial(f, item)))
        assert not {"numpy", "torch", "rich", "charm4py"} & set(sys.modules)
        """)
    )
    outputs = {
        subprocess.check_output(
            [sys.executable, script], env={**os.environ, "PYTHONHASHSEED": seed}, timeout=60
        )
        for seed in "0123"
    }
    assert len(outputs) == 1
