"""Gives every task random numbers of its own, which repeat if the program is seeded.

Before a task, each generator is seeded with a hash of its state in the caller, the call and the
item. Nothing depends on the runner, and the caller's generators are only read.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ..base.program.interpreter import after_import

_MOST_REMEMBERED = 10_000
_TORCH_WORDS = slice(24, 24 + 624 * 8)
"""Where a saved state of PyTorch's generator has the words of its Mersenne Twister."""
_TWISTER_BYTES = 625 * 4
"""The size of NumPy's Mersenne Twister: its words, and the position among them."""


class Seeds(NamedTuple):
    """What the random numbers of a call, or of one task, follow from."""

    key: bytes = b""
    states: dict[str, bytes] = {}  # noqa: RUF012
    """A digest of the global generator of each library that the caller has imported."""

    def of(self, part: object) -> "Seeds":
        """Return the seeds of a part of this work, such as an item or a rank."""
        return Seeds(b"%b/%a" % (self.key, part), self.states)


class TaskGenerator(NamedTuple):
    """A generator object that tasks share, with a digest of the state in which it came."""

    generator: Any
    digest: bytes


class _GlobalGenerator(NamedTuple):
    """Reads, writes, digests and seeds a library's global generator, given the module."""

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]
    digest: Callable[[Any], bytes]
    seed: Callable[[Any, bytes], object]


def _hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


_hash_of_state = functools.lru_cache(4)(_hash)
"""Most calls find the same states, and hashing one would let other threads take the GIL."""


def _words(seed: bytes) -> list[int]:
    return memoryview(seed).cast("I").tolist()


def _seed_torch_generator(generator: Any, seed: bytes) -> None:
    generator.manual_seed(int.from_bytes(seed[:8], "little") >> 1)
    if generator.device.type == "cpu":
        # That uses only 32 bits of a seed, so two of 100,000 tasks would likely draw alike.
        state = generator.get_state()
        words = memoryview(state.numpy())[_TORCH_WORDS]
        words[:] = hashlib.shake_128(seed).digest(len(words))
        generator.set_state(state)


def _seed_torch(torch: Any, seed: bytes) -> None:
    _seed_torch_generator(torch.default_generator, seed)
    if torch.version.cuda:
        torch.cuda.manual_seed_all(torch.initial_seed())


_LIBRARIES = {
    "random": _GlobalGenerator(
        lambda random: random.getstate(),
        lambda random, state: random.setstate(state),
        lambda random: b"%d" % hash(random.getstate()[1]),
        lambda random, seed: random.seed(int.from_bytes(seed, "little")),
    ),
    "numpy.random": _GlobalGenerator(
        lambda random: random.get_state(legacy=False),
        lambda random, state: random.set_state(state),
        lambda random: _hash_of_state(_numpy_state(random.get_bit_generator())),
        lambda random, seed: random.seed(_words(seed)),
    ),
    "torch": _GlobalGenerator(
        lambda torch: torch.default_generator.get_state(),
        lambda torch, state: torch.default_generator.set_state(state),
        lambda torch: _hash_of_state(torch.default_generator.get_state().numpy().tobytes()),
        _seed_torch,
    ),
}


def _numpy_state(generator: Any) -> bytes:
    """Read the usual generator's memory, as its `state` takes longer than a call's other steps."""
    if type(generator) is not sys.modules["numpy.random"].MT19937:
        return pickle.dumps(generator.state)
    import ctypes

    return ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES)


def _imported() -> Iterator[tuple[str, _GlobalGenerator, ModuleType]]:
    for name, library in _LIBRARIES.items():
        module = sys.modules.get(name)
        if module and not getattr(module.__spec__, "_initializing", False):
            yield name, library, module


def read_states() -> dict[str, bytes]:
    return {name: library.digest(module) for name, library, module in _imported()}


def saved_states() -> Callable[[], None]:
    """Return a function that puts the global generators back as they are now."""
    states = [(library, module, library.read(module)) for _, library, module in _imported()]
    counter = calls

    def restore() -> None:
        global calls
        calls = counter
        for library, module, state in states:
            library.write(module, state)

    return restore


# In the caller.


class CallCounter:
    """Tells calls apart by their order. A process has one, and so has a task that makes calls."""

    def __init__(self, key: bytes = b"") -> None:
        self._key = key
        self._calls: Counter[str] = Counter()
        self._checkpoints: dict[tuple[str, object], bytes] = {}

    def next(self, function: str, checkpoint: object = None) -> bytes:
        """Return a call's key. Calls into one checkpoint share one, and differ by their items."""
        if checkpoint is not None:
            if (function, checkpoint) not in self._checkpoints:
                self._checkpoints[function, checkpoint] = self.next(f"{function} saved")
            return self._checkpoints[function, checkpoint]
        self._calls[function] += 1
        return b"%b%a %d" % (self._key, function, self._calls[function])


calls = CallCounter()
_passed: OrderedDict[int, tuple[object, object]] = OrderedDict()
"""The generators that were given to single tasks, by id, each with a mark of the first of those."""


def is_first_use(task: object, generator: object) -> bool:
    """Return True if no other task was given this generator. This one may then draw as it is."""
    _, first = _passed.setdefault(id(generator), (generator, task))
    _passed.move_to_end(id(generator))
    if len(_passed) > _MOST_REMEMBERED:
        _passed.popitem(last=False)
    return first is task


def is_generator(kind: type) -> bool:
    return _seeder(kind) is not None


@functools.lru_cache(1024)
def _seeder(kind: type) -> Callable[[Any, bytes], object] | None:
    """Return the function that seeds objects of this class, if they are random generators."""
    bases = {
        (base.__module__.partition(".")[0], base.__name__): base
        for base in kind.__mro__
        if isinstance(base.__module__, str)
    }
    if ("random", "Random") in bases and ("random", "SystemRandom") not in bases:
        return lambda generator, seed: generator.seed(int.from_bytes(seed, "little"))
    if ("torch", "Generator") in bases:
        return _seed_torch_generator
    if ("numpy", "Generator") in bases:
        return lambda generator, seed: generator.bit_generator.__init__(_words(seed))
    if ("numpy", "SeedSequence") in bases:
        return _skip_children
    # Constructing it again also renews what `spawn` starts from.
    if base := bases.get(("numpy", "RandomState")) or (("numpy", "BitGenerator") in bases and kind):
        return lambda generator, seed: base.__init__(generator, _words(seed))  # type: ignore[misc]
    return None


def _skip_children(sequence: Any, seed: bytes) -> None:
    """Have a `SeedSequence` spawn other children. What it seeds directly stays the same."""
    sequence.__init__(**sequence.state | {"n_children_spawned": _words(seed)[0] >> 1})


# In the runner.


def for_tasks(generator: Any) -> TaskGenerator:
    state = getattr(generator, "bit_generator", generator)
    if hasattr(state, "getstate"):
        return TaskGenerator(generator, _hash(repr(state.getstate()).encode()))
    state = state.get_state() if hasattr(state, "get_state") else state.state
    return TaskGenerator(
        generator, _hash(pickle.dumps(state.tolist() if hasattr(state, "tolist") else state))
    )


def generators_in(values: Iterable[object]) -> list[TaskGenerator]:
    """Search values that cannot be pickled, or should not be, for generators of their own."""
    import gc

    waiting, found = list(values), []
    seen = {id(vars(module)) for module in list(sys.modules.values()) if type(module) is ModuleType}
    seen.update(id(library_own) for library_own in _global_generators())
    while waiting:
        if id(value := waiting.pop()) not in seen:
            seen.add(id(value))
            if is_generator(kind := type(value)):
                found.append(for_tasks(value))
            elif kind is FunctionType:
                waiting += [value.__closure__, value.__defaults__]  # type: ignore[attr-defined]
            elif not issubclass(kind, type | ModuleType):
                waiting += gc.get_referents(value)
    return found


def _global_generators() -> Iterator[object]:
    for name, _, module in _imported():
        yield (
            module.default_generator
            if name == "torch"
            else module.seed.__self__
            if name == "random"
            else module.mtrand._rand
        )


class Seeder:
    """Seeds the generators of the process that runs tasks."""

    def __init__(self, makes_calls: bool) -> None:
        """`makes_calls` is True where tasks can use the pool themselves."""
        self._makes_calls = makes_calls
        self._seeds = Seeds()
        self._awaited: set[str] = set()
        self._generators: Iterable[TaskGenerator] = ()
        self._of_modules: list[TaskGenerator] = []
        """The generators in the modules that only tasks import."""
        self._after_imports: dict[str, bytes] = {}
        """The digests after the first of those imports, for libraries that the caller lacks."""
        self._import_states: dict[str, Any] = {}
        """Each library's state at the end of the latest import."""
        self._being_imported: list[ModuleType] | None = None

    def seed(self, seeds: Seeds, generators: Iterable[TaskGenerator]) -> None:
        global calls
        self._seeds, self._generators = seeds, generators
        if self._makes_calls:
            calls = CallCounter(seeds.key)
        for name in _LIBRARIES:
            if module := sys.modules.get(name):
                self._seed_library(module)
            elif name in seeds.states and name not in self._awaited:
                self._awaited.add(name)
                after_import(name, self._on_library_imported)
        self._seed_objects(generators)
        self._seed_objects(self._of_modules)

    @contextlib.contextmanager
    def importing(self, module: ModuleType, is_repeat: bool) -> Iterator[None]:
        """Run a module's top level on a stream that all top levels share, and no task does.

        Otherwise a seed in it would give the first task of each runner the same numbers.
        """
        own = [] if is_repeat else [module]
        if self._being_imported is not None:
            self._being_imported += own
            yield
        elif threading.current_thread() is not threading.main_thread():
            yield  # The task may be drawing meanwhile.
        else:
            self._being_imported = own
            try:
                with self._stream_of_imports():
                    yield
            finally:
                self._being_imported = None
            known = {id(each.generator) for each in (*self._generators, *self._of_modules)}
            found = generators_in(value for each in own for value in vars(each).values())
            self._seed_objects(new := [each for each in found if id(each.generator) not in known])
            self._of_modules += new

    @contextlib.contextmanager
    def _stream_of_imports(self) -> Iterator[None]:
        resume_task, imported = saved_states(), {name for name, _, _ in _imported()}
        for name, library, module in _imported():
            if name in self._import_states:
                library.write(module, self._import_states[name])
            else:
                self._seed_for_imports(module)
        try:
            yield
        finally:
            self._import_states = {name: lib.read(module) for name, lib, module in _imported()}
            self._after_imports = read_states() | self._after_imports
            resume_task()
            for name, _, module in _imported():
                if name not in imported:
                    self._seed_library(module)

    def _on_library_imported(self, module: ModuleType) -> None:
        if self._being_imported is None:
            self._seed_library(module)
        else:
            self._seed_for_imports(module)

    def _seed_for_imports(self, module: ModuleType) -> None:
        name, states = module.__name__, self._seeds.states
        _LIBRARIES[name].seed(module, states.get(name) or states.get("random") or os.urandom(16))

    def _seed_objects(self, generators: Iterable[TaskGenerator]) -> None:
        for generator, digest in generators:
            _seeder(type(generator))(generator, _hash(digest + self._seeds.key))  # type: ignore[misc, arg-type]

    def _seed_library(self, module: ModuleType) -> None:
        name = module.__name__
        state = self._seeds.states.get(name) or self._after_imports.get(name) or os.urandom(16)
        _LIBRARIES[name].seed(module, _hash(state + self._seeds.key))
