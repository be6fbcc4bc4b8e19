"""Collects the user's code for a run: what the caller has loaded, and what tasks may import."""

import contextlib
import functools
import linecache
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib.machinery import PathFinder

from ..processes import environment
from . import sources
from .sources import Code, Source
from .user_code import is_users_file

_IMPORTS = re.compile(
    rb"(?:^|[:;])[ \t]*(?:from|import)[ \t](?:[^\n(]*\([^)]*|.*)|import\w*\(.*", re.MULTILINE
)
_DEFINITION = re.compile(rb"\b(def|class|lambda)\b")
_MOST_NAMED = 1000
"""A checkout of a large library counts as the user's code, and is not read to its end."""

_first_read: dict[str, bytes | None] = {}
"""The text of each file that this process has pinned without importing it."""
_loaders_at_start: dict[str, object] = {}
"""Each module's loader at `charm.start`. A reload gives it another."""


class CodePinner:
    """Keeps one pool's `Code` up to date with what its caller imports and reloads."""

    def __init__(self) -> None:
        self.code = Code()
        self.version = 0
        """A number that grows whenever a module's text is replaced, or it is reloaded."""
        self._loaders = dict(_loaders_at_start)
        self._found_for: object = None
        self._cell = _cell()
        _first_read.clear()

    @staticmethod
    def signs() -> object:
        """Return a value that stays equal for as long as `update` would change nothing."""
        return sources.loads, len(sys.modules), _cell()

    def update(self) -> None:
        if self._cell != (cell := _cell()):  # In a notebook, each cell gets the files as they are.
            self._cell, self._found_for = cell, None
            _first_read.clear()
        old, new = self.code, loaded_code()
        inputs = new, list(sys.path), environment.directory()
        named = old.named
        if inputs != self._found_for:
            named = named_in(new, sys.path, old.named if self._found_for else {})
        self._found_for, sources.for_results = inputs, named
        loaders = _loaders_of(new)
        reloaded = {
            name for name, each in loaders.items() if self._loaders.get(name, each) is not each
        }
        before, after = {**old.named, **old.loaded}, {**named, **new.loaded}
        if reloaded or any(before.get(name, each) != each for name, each in after.items()):
            self.version += 1
        self._loaders |= loaders
        self.code = new._replace(named=named, reloaded=old.reloaded | reloaded)


def note_start(code: Code) -> None:
    """Remember the top level's modules, so that a reload counts even before the first call."""
    _loaders_at_start.update(_loaders_of(code))


def _loaders_of(code: Code) -> dict[str, object]:
    return {name: sys.modules[name].__loader__ for name in code.loaded}


def loaded_code() -> Code:
    """Return the code that this process has loaded."""
    loaded, quoted = {}, []
    for name, namespace in sources.users_modules():
        if source := sources.loaded_source(namespace) or _pin(namespace["__file__"]):
            if namespace.get("__name__") == name and sources.is_pinned(namespace):
                loaded[name] = source
            else:
                quoted.append(source)
    for file, entry in list(linecache.cache.items()) if _cell() else ():
        if len(entry) == 4 and entry[1] is None:  # Lines that have no file behind them.
            text = "".join(entry[2]).encode(errors="replace")
            quoted += [Source(file, text)] if _DEFINITION.search(text) else []
    return Code(loaded, {}, quoted)


def named_in(
    code: Code, path: Sequence[str], earlier: Mapping[str, Source] = {}
) -> dict[str, Source]:
    """Return the further modules that the code's imports name, with all of their packages.

    Any word of an import counts as a name, in any package. One that is too many does no harm.
    Those of the `earlier` modules whose files have gone, as on another branch, stay as they were.
    """
    gone = {name: each for name, each in earlier.items() if not os.path.exists(each.file)}
    texts = *code.loaded.values(), *code.quoted, *gone.values()
    words = set().union(*(_words(each.text) for each in texts))
    kept = {**gone, **sources.served.named}
    named = {name: each for name, each in kept.items() if name not in code.loaded}
    folders: dict[str, tuple[Sequence[str], set[str]]] = {"": (path, set())}
    """For each package's prefix, where its modules are, and those to take even if not named."""
    for name, source in code.loaded.items():
        _add_package(folders, name, source.file)
    tried = set(code.loaded)
    while untried := [
        (prefix, word)
        for prefix, (_, members) in folders.items()
        for word in sorted(members or words)
        if prefix + word not in tried
    ]:
        for prefix, word in untried:
            tried.add(name := prefix + word)
            if name in sys.modules and not hasattr(sys.modules[name], "__path__"):
                continue
            spec = PathFinder.find_spec(word, folders[prefix][0])
            if spec and spec.origin and is_users_file(spec.origin):
                if len(named) < _MOST_NAMED and (found := named.get(name) or _pin(spec.origin)):
                    named[name] = found
                    words |= _words(found.text)
                    _add_package(folders, name, found.file)
            elif spec and not spec.origin and word in words:  # A folder without __init__.py.
                places = spec.submodule_search_locations or ()
                if own := [each for each in places if is_users_file(f"{each}/__init__.py")]:
                    folders[f"{name}."] = own, set()
    return named


def source_of(name: str) -> Source | None:
    """Return the text that tasks get of a module of the user's. Nothing is imported."""
    if (namespace := getattr(sys.modules.get(name), "__dict__", None)) is not None:
        file = namespace.get("__file__")
        if not isinstance(file, str) or not (is_users_file(file) or name == "__main__"):
            return None
        return sources.loaded_source(namespace) or _pin(file)
    folders, spec = sys.path, None
    for depth, word in enumerate(parts := name.split(".")):
        parent = sys.modules.get(".".join(parts[:depth]))
        spec = PathFinder.find_spec(word, getattr(parent, "__path__", folders))
        folders = list((spec and spec.submodule_search_locations) or ())
    file = spec and spec.origin
    return sources.served.named.get(name) or (_pin(file) if file and is_users_file(file) else None)


def _add_package(folders: dict[str, tuple[Sequence[str], set[str]]], name: str, file: str) -> None:
    folder, base = os.path.split(file)
    if base == "__init__.py":
        with contextlib.suppress(OSError):
            entries = {entry.removesuffix(".py") for entry in os.listdir(folder)} - {"__init__"}
            folders[f"{name}."] = [folder], set(filter(str.isidentifier, entries))


def _pin(file: str) -> Source | None:
    if file not in _first_read:
        _first_read[file] = sources.read(file)
    return None if (text := _first_read[file]) is None else Source(file, text)


@functools.lru_cache(4096)
def _words(text: bytes) -> frozenset[str]:
    imports: Iterable[bytes] = _IMPORTS.findall(text)
    return frozenset(re.findall(r"\w+", b" ".join(imports).decode(errors="replace")))


def _cell() -> int:
    """Return the number of IPython's current cell, or 0 in any other program."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return getattr(get_ipython and get_ipython(), "execution_count", 0)
