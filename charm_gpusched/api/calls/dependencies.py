"""Digests the globals and the user's modules that a call uses, for its checkpoint to check."""

import ast
import contextlib
import functools
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from ...base.errors import CheckpointError
from ...base.program.bytecode import absolute_import, imports_of, names_in
from ...base.program.callables import innermost
from ...caller_state.carrying import Carried
from ...checkpoint.versions import Dependencies
from ...values import origins
from ...values.identity.fingerprint import code_digests
from ...values.identity.own_code import STORED_MODULES, is_own
from ...values.serialize import Shared

_HAVE_DOCSTRINGS = ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef


def dependencies_of(function: object, carried: Carried) -> Dependencies:
    digests = {}
    for name, _, value in carried.inputs:
        if _is_data(value) and not name.path.startswith("__"):
            with contextlib.suppress(CheckpointError):  # Such as a lock, which has no content.
                digests[f"global {name}"] = code_digests(value)
    # In the script and in the function's own module, only what the function names counts.
    seen = {"__main__", getattr(innermost(function), "__module__", None)}
    waiting = list(_modules_named(carried))
    while waiting:
        module = waiting.pop()
        if module not in seen:
            seen.add(module)
            if summary := _summary(module):
                digest, imports = summary
                digests[f"module {module}"] = [digest]
                waiting += imports
    return dict(sorted(digests.items()))


def _is_data(value: object) -> bool:
    """Return False for code, which counts with the function or its module, and for the pool."""
    kind = type(value)
    if is_own(kind.__module__):
        return kind is Shared or kind.__qualname__ in STORED_MODULES
    return not isinstance(value, FunctionType | type | ModuleType)


def _modules_named(carried: Carried) -> Iterator[Any]:
    for name, _, value in carried.inputs:
        yield name.origin.module
        if isinstance(value, ModuleType):
            yield value.__name__
    for definition in carried.definitions:
        yield getattr(definition, "__module__", "__main__")
        if type(definition) is FunctionType and origins.is_users(definition.__globals__):
            for module in imports_of(definition):
                yield module
                if (file := _users_file(module)) and file.endswith("__init__.py"):
                    yield from (f"{module}.{word}" for word in names_in(definition.__code__).words)


def _users_file(module: str) -> str | None:
    """Return the module's file if it is the user's, even if only tasks import it."""
    from ...base.program.pinning import source_of

    return (source := source_of(module)) and source.file


def _summary(module: str) -> tuple[str, list[str]] | None:
    if file := _users_file(module):
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            is_package = os.path.basename(file) == "__init__.py"
            package = module if is_package else module.rpartition(".")[0]
            return _summarise(Path(file).read_bytes(), package)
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
    return hashlib.sha256(ast.dump(tree).encode()).hexdigest(), imports
