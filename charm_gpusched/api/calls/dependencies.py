"""For a checkpoint: digests of the globals and of the user's own modules that a call uses."""

import ast
import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from ...base.errors import CheckpointError
from ...base.program.callables import innermost
from ...base.program.user_code import is_users_file
from ...caller_state.carrying import Carried
from ...caller_state.references import absolute, imports_of, names_in
from ...checkpoint.versions import Dependencies
from ...values import origins
from ...values.identity.fingerprint import digest_with_classes

_HAVE_DOCSTRINGS = ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef


def dependencies_of(function: object, carried: Carried, only_warn: bool) -> Dependencies:
    digests = {}
    for name, _, value in carried.inputs:
        # Code counts with the function's source or with its module.
        is_code = isinstance(value, FunctionType | type | ModuleType)
        if not is_code and not name.path.startswith("__"):
            with contextlib.suppress(CheckpointError):  # Such as a lock, which has no content.
                digests[f"global {name}"] = digest_with_classes(value).hex()
    # Of the function's own module, only what it names counts, as of the script.
    seen = {"__main__", getattr(innermost(function), "__module__", None)}
    waiting = list(_modules_named(carried))
    while waiting:
        module = waiting.pop()
        if module not in seen:
            seen.add(module)
            if summary := _summary(module):
                digests[f"module {module}"], imports = summary
                waiting += imports
    return Dependencies(dict(sorted(digests.items())), only_warn)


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
    """Also of a module that only tasks import."""
    file = getattr(sys.modules.get(module), "__file__", None) or origins.find_file(module)
    return file if isinstance(file, str) and is_users_file(file) else None


def _summary(module: str) -> tuple[str, list[str]] | None:
    if file := _users_file(module):
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            is_package = os.path.basename(file) == "__init__.py"
            package = module if is_package else module.rpartition(".")[0]
            return _summarise(Path(file).read_bytes(), package)
    return None


@functools.lru_cache(256)
def _summarise(source: bytes, package: str) -> tuple[str, list[str]]:
    """A digest without comments, docstrings and layout, and the modules that it may import."""
    tree, imports = ast.parse(source), []
    for node in ast.walk(tree):
        if isinstance(node, _HAVE_DOCSTRINGS) and ast.get_docstring(node) is not None:
            del node.body[0]
        elif isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = absolute(node.module or "", node.level, package)
            imports += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return hashlib.sha256(ast.dump(tree).encode()).hexdigest(), imports
