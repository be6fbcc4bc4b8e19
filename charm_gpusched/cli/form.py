"""Tells a Charm4py program from a plain one by its imports, without running any of it."""

import ast
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from ..base.program.user_code import is_installed, is_standard

_MOST_FILES = 500


def is_plain_program(argv: Sequence[str]) -> bool:
    """Return True if the program, with the user's modules, imports us and not Charm4py."""
    sources = _own_sources(argv)
    packages = {name.partition(".")[0] for source in sources for name in _imports(*source)}
    return "charm_gpusched" in packages and "charm4py" not in packages


def _parse(path: str) -> ast.AST:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(Path(path).read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])  # Running it will say what is wrong.


def _own_sources(argv: Sequence[str]) -> Iterator[tuple[ast.AST, str]]:
    """Yield each file of the user's that the program imports, with the package that it is in."""
    is_module = argv[0] == "-m"
    first = os.getcwd() if is_module else os.path.dirname(os.path.realpath(argv[0]))
    search = [first, *sys.path]
    files = list(_files_of(f"{argv[1]}.__main__", search)) if is_module else [(argv[0], "")]
    for path, package in files:
        yield (tree := _parse(path)), package
        for name in _imports(tree, package):
            if len(files) < _MOST_FILES and not name.startswith(("charm4py", "charm_gpusched")):
                found = [f for f in _files_of(name, search) if f not in files]
                files += [f for f in found if not is_installed(f[0]) and not is_standard(f[0])]


def _files_of(name: str, search: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield the files that importing this name would run, each with the package that it is in."""
    parent = ""
    for part in name.split("."):
        spec = PathFinder.find_spec(part, search) if part else None
        if spec is None:
            return
        search, own = list(spec.submodule_search_locations or ()), f"{parent}.{part}".lstrip(".")
        if spec.origin and spec.origin.endswith(".py"):
            yield spec.origin, own if search else parent
        parent = own


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package.rsplit(".", node.level - 1)[0] if node.level else ""
            for alias in node.names:
                yield ".".join(filter(None, [base, node.module, alias.name]))
