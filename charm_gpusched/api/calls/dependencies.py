"""Digests the globals, settings and modules that a call uses, for its checkpoint to check."""

import ast
import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from types import FunctionType, ModuleType
from typing import Any

from ...base.program.bytecode import IMPORTERS, absolute_import, imports_of, is_special, names_in
from ...base.program.callables import innermost
from ...base.program.pinning import source_of
from ...caller_state.carrying import Carried
from ...caller_state.globals.finding import why_all_globals_count
from ...caller_state.surroundings import table
from ...checkpoint.changes.refusal import Dependency
from ...checkpoint.changes.watching import may_keep
from ...checkpoint.versions import class_dependencies
from ...values import origins
from ...values.checksum import checksum
from ...values.identity.definitions import is_constant
from ...values.identity.fields import fields_of_global
from ...values.identity.own_code import STORED_MODULES, is_own, stored_name
from ...values.reducers import has_own_name
from ...values.serialize import Shared

_HAVE_DOCSTRINGS = ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef
_READ_ARGUMENTS = frozenset({"argv", "parse_args", "parse_known_args"})


def dependencies_of(
    function: object, carried: Carried, given: Iterable[object], handles: Iterable[Shared]
) -> Iterator[Dependency]:
    """Yield what a call uses beyond its signature and its items' keys.

    Those cover the `given` definitions, but not the classes of the values behind the `handles`.
    """
    covered = set(map(id, given))
    inputs = [each for each in carried.inputs if each.is_named or id(each.value) not in covered]
    carried = carried._replace(inputs=inputs)
    state, why = checksum([carried.snapshot]), why_all_globals_count(carried.definitions)
    found = (find(function, carried) for find in (_globals, _bound, _modules))
    for dependency in chain(*found, _surroundings(carried)):
        yield dependency._replace(state=state, why=why)
    # The digest of a value from `pool.put` has only the names of its classes.
    shared = (each for handle in (*handles, *carried.handles) for each in handle.definitions)
    yield from class_dependencies(each for each in shared if isinstance(each, type))


def _counted_in_part(function: object) -> set[Any]:
    """Return the script and the function's module, of which only what the code names counts."""
    return {"__main__", getattr(innermost(function), "__module__", None)}


def _globals(function: object, carried: Carried) -> Iterator[Dependency]:
    in_part, functions = _counted_in_part(function), _functions(carried)
    named = {(_module_of(f), name) for f in functions for name in names_in(f.__code__).read}
    only_read = _only_read(functions)
    for reference in carried.inputs:
        name, module, value = reference.name, reference.name.origin.module, reference.value
        whole = Dependency(f"global {name}", value)
        if is_special(name.path) or _is_pool(value):
            continue
        # Python and libraries cache things under a class's private names, when they like.
        is_private = type(name.holder) is not origins.Origin and name.name.startswith("_")
        if is_private and not (name.name in only_read and is_constant(value)):
            continue
        if isinstance(value, FunctionType | type):
            home = getattr(innermost(value), "__module__", None)
            if home not in in_part and has_own_name(value):
                yield whole._replace(value=stored_name(value))
            elif home != module or (module, name.path) not in named:
                yield whole  # Otherwise it counts with the function that names it.
        elif fields := fields_of_global(value, name.path, module, functions):
            for field, each in fields.items():
                yield Dependency(f"field {name}{field}", each, whole=whole)
        else:
            yield whole
            # Saved items whose code reads only these fields may be on record with nothing else.
            for reader in functions:
                fields = fields_of_global(value, name.path, module, [reader]) or {}
                yield from (Dependency(f"field {name}{key}", each) for key, each in fields.items())


def _bound(function: object, carried: Carried) -> Iterator[Dependency]:
    """Yield the attributes and defaults of named functions, which their text may not decide."""
    in_part, functions = _counted_in_part(function), _functions(carried)
    only_read = _only_read(functions)
    for each in filter(has_own_name, functions):
        name = stored_name(each)
        for word in only_read.intersection(vars(each)) - {"__wrapped__"}:
            yield Dependency(f"attribute {name}.{word}", vars(each)[word])
        # The others count with the function that names them.
        if each.__module__ not in in_part and (each.__defaults__ or each.__kwdefaults__):
            yield Dependency(f"defaults of {name}", (each.__defaults__, each.__kwdefaults__))


def _surroundings(carried: Carried) -> Iterator[Dependency]:
    """Yield the libraries' settings of precision, and the command line if the code reads it."""
    for name, value in table.precisions().items():
        yield Dependency(f"setting {name}", digest=repr(value))
    if not _READ_ARGUMENTS.isdisjoint(_only_read(_functions(carried))):
        yield Dependency("command line", sys.argv[1:])


def _only_read(functions: set[FunctionType]) -> set[str]:
    """Return the names that the code uses, without the attributes that it assigns."""
    names = [names_in(each.__code__) for each in functions]
    return {word for each in names for word in each.words}.difference(*(n.stored for n in names))


def _modules(function: object, carried: Carried) -> Iterator[Dependency]:
    seen, waiting = _counted_in_part(function), list(_modules_named(carried))
    while waiting:
        if (module := waiting.pop()) not in seen:
            seen.add(module)
            if summary := _summary(module):
                digest, imports = summary
                yield Dependency(f"module {module}", digest=digest)
                waiting += imports


def _functions(carried: Carried) -> set[FunctionType]:
    functions = (each for each in carried.definitions if type(each) is FunctionType)
    return {each for each in functions if origins.is_users(each.__globals__)}


def _module_of(function: FunctionType) -> object:
    return function.__globals__.get("__name__")


def _is_pool(value: object) -> bool:
    """Return True for the pool and whatever else of this package's is no data."""
    kind = type(value)
    is_data = kind is Shared or kind.__qualname__ in STORED_MODULES
    return is_own(kind.__module__) and not is_data


def keeps_state(initializer: object, carried: Carried) -> bool:
    """Return whether a call's tasks may use what their runner has read before them."""
    functions = _functions(carried)
    code = (may_keep(each.__code__, each.__globals__) for each in functions)
    # What a module reads at its top level does not travel if only tasks import it.
    unloaded = (name for each in functions for name in imports_of(each) if name not in sys.modules)
    return initializer is not None or any(code) or any(map(source_of, unloaded))


def _modules_named(carried: Carried) -> Iterator[Any]:
    for reference in carried.inputs:
        yield reference.name.origin.module
        if isinstance(reference.value, ModuleType):
            yield reference.value.__name__
    for definition in carried.definitions:
        yield getattr(definition, "__module__", "__main__")
        if type(definition) is FunctionType and origins.is_users(definition.__globals__):
            for module in imports_of(definition):
                yield module
                if (source := source_of(module)) and source.file.endswith("__init__.py"):
                    yield from (f"{module}.{word}" for word in names_in(definition.__code__).words)


def _summary(module: str) -> tuple[str, list[str]] | None:
    """Summarise the text that tasks get of a module, which may differ from the file's by now."""
    if source := source_of(module):
        with contextlib.suppress(SyntaxError, ValueError):
            is_package = os.path.basename(source.file) == "__init__.py"
            package = module if is_package else module.rpartition(".")[0]
            return _summarise(source.text, package)
    return None


@functools.lru_cache(256)
def _summarise(source: bytes, package: str) -> tuple[str, list[str]]:
    """Return a digest without comments, docstrings and layout, and the modules it may import."""
    tree, imports = ast.parse(source), []
    for node in ast.walk(tree):
        if isinstance(node, _HAVE_DOCSTRINGS) and ast.get_docstring(node) is not None:
            del node.body[0]
        elif isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = absolute_import(node.module or "", node.level, package)
            imports += [base, *(f"{base}.{alias.name}" for alias in node.names)]
        match node:
            case ast.Call(ast.Name(word) | ast.Attribute(attr=word), [ast.Constant(str(name))]):
                imports += [name] if word in IMPORTERS else []
    return hashlib.sha256(ast.dump(tree).encode()).hexdigest(), imports
