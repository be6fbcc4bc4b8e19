"""Notes the text of each module of the user's as it is imported, and imports pinned texts.

Every process that imports the package does the first. One that runs tasks does the second too, so
it runs its caller's code whatever has become of the files.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ..processes.start_time import start_time
from .interpreter import TEXT, after_import, quote
from .user_code import PACKAGE_FOLDER, is_users_file


class Source(NamedTuple):
    """A module's file, with the text that the run uses in its place."""

    file: str
    text: bytes


class Code(NamedTuple):
    """The user's code, as one run has pinned it."""

    loaded: Mapping[str, Source] = {}
    """The modules that the caller has imported, by name."""
    named: Mapping[str, Source] = {}
    """The modules that it has not, but that an import in the code may mean."""
    quoted: Sequence[Source] = ()
    """The script, notebook cells and other code that travels by value, for tracebacks."""
    reloaded: frozenset[str] = frozenset()


served = Code()
"""What imports in this process get in place of the files."""
for_results: Mapping[str, Source] = {}
"""In a caller, the modules that only its tasks have imported, and that their results may need."""
_packages: set[str] = set()
"""The name of each package that holds a served module."""
loads = 0
"""How often this process has loaded a file of the user's."""
repeating: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
"""The context in which this process imports a module that its caller has imported before."""
importing: Callable[[ModuleType, bool], contextlib.AbstractContextManager[object]]
importing = lambda module, is_repeat: contextlib.nullcontext()  # noqa: E731
"""The context in which it imports any served module."""

_EDITED = "{} was edited at {}, after the program had imported it. Reload it, or start again."
_stock_get_code = SourceFileLoader.get_code


def watch_imports() -> None:
    """Note the texts of the modules that are imported from now on, and of those that have been."""
    SourceFileLoader.get_code = _get_code  # type: ignore[method-assign, assignment]
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _PinnedFinder)
    for _, namespace in users_modules():
        if not loaded_source(namespace):
            _note_text(namespace, may_be_edited=True)
    if "IPython" in sys.modules:
        after_import("IPython.extensions.deduperreload.deduperreload", _watch_autoreload)


def users_modules() -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and the globals of each imported module of the user's, and of the script."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType):
            namespace = object.__getattribute__(module, "__dict__")  # A lazy module stays unloaded.
            file = namespace.get("__file__")
            if isinstance(file, str) and (is_users_file(file) or name == "__main__"):
                yield name, namespace


def loaded_source(namespace: Mapping[str, Any]) -> Source | None:
    """Return the text from which a module with these globals was loaded, if that is known."""
    text = getattr(namespace.get("__loader__"), TEXT, None)
    return None if text is None else Source(namespace["__file__"], text)


def is_pinned(namespace: Mapping[str, Any]) -> bool:
    """Return True if a runner that imports this module's name gets the caller's text of it."""
    name = namespace["__name__"]
    is_registered = getattr(sys.modules.get(name), "__dict__", None) is namespace
    return is_registered and name != "__main__" and hasattr(namespace.get("__loader__"), TEXT)


def serve(code: Code) -> None:
    """Have imports in this process take their texts from `code`."""
    global served
    served = code
    for name in (*code.loaded, *code.named):
        while name := name.rpartition(".")[0]:
            _packages.add(name)
    for source in code.quoted:
        quote(*source)


def read(file: str) -> bytes | None:
    with contextlib.suppress(OSError), open(file, "rb") as stream:
        return stream.read()
    return None


def _get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
    """Compile a module as Python's loader does, but from one reading of it, or its pinned text."""
    global loads
    if not is_users_file(file := loader.path):
        return _stock_get_code(loader, name)
    stats = text = None
    with contextlib.suppress(OSError):
        stats, text = loader.path_stats(file), loader.get_data(file)
    source = loader.source if isinstance(loader, _PinnedLoader) else served.loaded.get(name)
    if source and source.file == file:
        quote(*source)
        if source.text != text:
            stats, text = None, source.text
    if text is None:
        return _stock_get_code(loader, name)  # It raises the usual error.

    class OneReading(type(loader)):  # type: ignore[misc]
        def get_data(self, path: str) -> bytes | None:
            return text if path == file else loader.get_data(path)

        def path_stats(self, _: str) -> Mapping[str, Any]:
            if stats is None:
                raise OSError  # Python then neither reads nor writes cached bytecode.
            return stats

    reading: Any = object.__new__(OneReading)
    vars(reading).update(vars(loader))
    code = _stock_get_code(reading, name)
    setattr(loader, TEXT, text)
    loads += 1
    return code


class _PinnedLoader(SourceFileLoader):
    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, source.file)
        self.source = source

    def exec_module(self, module: ModuleType) -> None:
        is_repeat = self.name in served.loaded
        with importing(module, is_repeat), repeating() if is_repeat else contextlib.nullcontext():
            super().exec_module(module)


class _PinnedFinder:
    """Finds the served modules, also where their files or folders are missing."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        source = served.loaded.get(name)
        if not source and not target and (source := served.named.get(name)):
            found = PathFinder.find_spec(name, path)
            if found and found.origin != source.file and os.path.exists(source.file):
                return None  # The path has changed, so that the name means another module.
        if not source and name in for_results and _is_unpickling():
            source = for_results[name]
        if source:
            return spec_from_file_location(name, source.file, loader=_PinnedLoader(name, source))
        if name in _packages and not PathFinder.find_spec(name, path):
            return ModuleSpec(name, None, is_package=True)
        return None


def _is_unpickling() -> bool:
    """Return True if the pool is importing, and not the program, whose imports read the files."""
    frame: FrameType | None = sys._getframe()
    while frame and not (
        frame.f_code.co_name == "unpack" and PACKAGE_FOLDER in frame.f_code.co_filename
    ):
        frame = frame.f_back
    return frame is not None


def _note_text(namespace: dict[str, Any], may_be_edited: bool = False) -> None:
    """Take a file's present text for that of a module which was loaded unobserved."""
    global loads
    file, loader = namespace["__file__"], namespace.get("__loader__")
    if isinstance(loader, SourceFileLoader) and (text := read(file)) is not None:
        is_suspect = may_be_edited and namespace["__name__"] != "__main__"
        edited = os.path.getctime(file)
        if is_suspect and edited > start_time() and not _defines(text, namespace):
            text = f"raise ImportError({_EDITED.format(file, time.ctime(edited))!a})".encode()
        setattr(loader, TEXT, text)
        loads += 1


def _defines(text: bytes, namespace: dict[str, Any]) -> bool:
    """Return whether a module's functions and methods are those that this text defines."""

    def steps(code: CodeType) -> list[object]:
        """Return what the code does, without line numbers, and last what its inner parts do."""
        inner = [steps(each) for each in code.co_consts if isinstance(each, CodeType)]
        constants = [each for each in code.co_consts if not isinstance(each, CodeType)]
        known.append([code.co_code, code.co_names, constants, inner])
        return known[-1]

    known: list[list[object]] = []
    try:
        steps(compile(text, namespace["__file__"], "exec", dont_inherit=True))
    except (SyntaxError, ValueError):
        return False
    defined, values = list(known), list(namespace.values())
    values += [each for cls in values if issubclass(type(cls), type) for each in vars(cls).values()]
    codes = [each.__code__ for each in values if type(each) is FunctionType]
    return all(steps(c) in defined for c in codes if c.co_filename == namespace["__file__"])


def _watch_autoreload(ipython: Any) -> None:
    """Note the new text when %autoreload patches a module's functions, instead of reloading it."""
    patch = ipython.DeduperReloader.maybe_reload_module

    def patch_and_note(reloader: object, module: ModuleType) -> object:
        if is_patched := patch(reloader, module):
            _note_text(vars(module))
        return is_patched

    ipython.DeduperReloader.maybe_reload_module = patch_and_note
