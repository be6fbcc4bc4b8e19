"""Reads compiled code: which names it uses, and which of its parts decide what it does."""

import dis
import functools
import inspect
import re
from collections.abc import Iterator
from itertools import chain, pairwise
from types import CodeType, FunctionType
from typing import NamedTuple

IMPORTERS = "__import__", "import_module"
"""The functions that import a module by its name."""
_READS = "LOAD_GLOBAL", "LOAD_NAME"
_OF_ATTRIBUTES = "LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"
_CALLS = "CALL", "CALL_FUNCTION", "CALL_METHOD"
_NO_EFFECT = "EXTENDED_ARG", "PRECALL", "PUSH_NULL"
_WAYS_TO_NAMESPACES = "f_globals", "__globals__", "getmodule"
_MODULE_LABELS = "__name__", "__file__", "__package__"
_CALL_FLAGS = (
    inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
)


class UsedNames(NamedTuple):
    """The names in a code object and in the functions and classes that are nested in it."""

    globals: tuple[str, ...]
    """The globals that it reads, assigns or deletes, in the order of their first use."""
    read: frozenset[str]
    assigned: frozenset[str]
    assigned_first: frozenset[str]
    """The globals that the outermost code assigns before it reads them."""
    imports: tuple[tuple[str, int], ...]
    """Each imported module, with its number of leading dots."""
    imported: tuple[tuple[str, str], ...]
    """The last word of whatever an import binds, with the name that it is bound to."""
    words: tuple[str, ...]
    """The names of globals, attributes and imports alike."""
    stored: frozenset[str]
    """The attributes that it assigns."""
    bare: frozenset[str]
    """The variables and attributes that it uses as they are, instead of only their attributes."""
    imports_any: bool
    """True if it may import a module by a computed name."""
    reflection: frozenset[str]
    """The words by which it may reach the globals of any frame, function or class."""


@functools.lru_cache(4096)
def names_in(code: CodeType) -> UsedNames:
    all_steps = list(dis.get_instructions(code))
    steps = [step for step in all_steps if step.opname not in _NO_EFFECT]
    first_use: dict[str, str] = {}
    imported, bare = [], set[str]()
    for step, following in pairwise(steps):
        if step.opname in (*_READS, "STORE_GLOBAL", "DELETE_GLOBAL"):
            first_use.setdefault(step.argval, step.opname)
        if step.opname in ("IMPORT_NAME", "IMPORT_FROM") and following.opname.startswith("STORE_"):
            imported.append((step.argval.partition(".")[0], _operands(following)[0]))
        elif "LOAD_" in step.opname and step.opname not in ("LOAD_CONST", "LOAD_CLOSURE"):
            *others, last = _operands(step)
            bare.update(others, () if following.opname in _OF_ATTRIBUTES else [last])
    quoted = _quoted_globals(code)
    first_use |= {name: "LOAD_GLOBAL" for name, *_ in quoted if name not in first_use}
    imports = [
        (step.argval, steps[at - 2].argval)  # The number of dots is loaded two steps earlier.
        for at, step in enumerate(steps)
        if step.opname == "IMPORT_NAME"
    ]
    by_call = list(_imports_by_call(steps))
    modules = [module for module, _ in by_call if module]
    imports += [(module, 0) for module in modules]
    # `__import__("a.b")` returns `a`, and `import_module("a.b")` returns `a.b`.
    bare.update(word for module, is_bare in by_call if is_bare for word in module.split("."))
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]

    def operands_of(*operations: str) -> frozenset[str]:
        return frozenset(step.argval for step in steps if step.opname in operations)

    bare.update(*(each.bare for each in inner))
    words = chain(code.co_names, modules, *quoted, *(each.words for each in inner))
    return UsedNames(
        tuple(dict.fromkeys([*first_use, *(name for each in inner for name in each.globals)])),
        operands_of(*_READS).union(*(each.read for each in inner)),
        operands_of("STORE_GLOBAL").union(*(each.assigned for each in inner)),
        frozenset(name for name, use in first_use.items() if use == "STORE_GLOBAL"),
        (*imports, *(name for each in inner for name in each.imports)),
        (*imported, *(pair for each in inner for pair in each.imported)),
        tuple(dict.fromkeys(words)),
        operands_of("STORE_ATTR").union(*(each.stored for each in inner)),
        frozenset(bare.union(word for word, name in imported if name in bare)),
        len(modules) < len(by_call) or any(each.imports_any for each in inner),
        frozenset(_reflection(all_steps)).union(*(each.reflection for each in inner)),
    )


def _reflection(steps: list[dis.Instruction]) -> Iterator[str]:
    """Yield each way to a namespace, unless the code wants only its name, as a logger does."""
    for at, step in enumerate(steps):
        if step.opcode not in dis.hasname or step.argval not in _WAYS_TO_NAMESPACES:
            continue
        rest = _after_call(steps[at + 1 :]) if step.argval == "getmodule" else steps[at + 1 :]
        uses = [rest]
        if rest and rest[0].opname == "STORE_FAST":
            uses = [
                steps[place + 1 :] if _operands(each)[-1] == rest[0].argval else []
                for place, each in enumerate(steps)
                if "LOAD_FAST" in each.opname and rest[0].argval in _operands(each)
            ]
        if not (uses and all(map(_takes_only_label, uses))):
            yield step.argval


def _after_call(steps: list[dis.Instruction]) -> list[dis.Instruction]:
    """Return the steps after the call of the function that was just loaded, if that is plain."""
    depth = 0
    for at, step in enumerate(steps):
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            break
        depth += dis.stack_effect(step.opcode, step.arg)
        if step.opname in _CALLS and depth <= 0:
            return steps[at + 1 :]
    return []


def _takes_only_label(steps: list[dis.Instruction]) -> bool:
    """Return True if these steps only test the last namespace, or take the likes of its name."""
    match [(each.opname, each.argval) for each in steps[:3]]:
        case [("LOAD_ATTR" | "LOAD_METHOD", "get"), ("LOAD_CONST", name), *_]:
            return name in _MODULE_LABELS
        case [("LOAD_CONST", name), ("BINARY_SUBSCR", _), *_] | [("LOAD_ATTR", name), *_]:
            return name in _MODULE_LABELS
        case [("LOAD_CONST", None), ("IS_OP", _), *_]:
            return True
        case [(operation, _), *_]:
            return operation.startswith(("POP_JUMP", "TO_BOOL"))
    return False


def _quoted_globals(code: CodeType) -> list[list[str]]:
    """Return each global that pandas would look up, as in "x > @cfg.limit", with its attributes."""
    if "query" not in code.co_names and "eval" not in code.co_names:
        return []
    text = " ".join(constant for constant in code.co_consts if isinstance(constant, str))
    own = *code.co_varnames, *code.co_cellvars, *code.co_freevars
    paths = (path.split(".") for path in re.findall(r"(?<!\w)@([\w.]+)", text))
    return [path for path in paths if path[0] not in own]


def is_special(name: str) -> bool:
    """Return True for a name such as `__file__`, whose meaning is up to Python or a library."""
    return name.startswith("__") and name.endswith("__")


def _imports_by_call(steps: list[dis.Instruction]) -> Iterator[tuple[str, bool]]:
    """Yield the module of each use of `IMPORTERS`, or "" if its name is no constant.

    With it comes whether the code uses the module as it is, instead of only an attribute.
    """
    for at, step in enumerate(steps):
        if step.opname == "IMPORT_FROM":
            if step.argval in IMPORTERS and steps[at + 1].argval != step.argval:
                yield "", False  # Its calls go by another name.
        elif "LOAD_" in step.opname and any(word in IMPORTERS for word in _operands(step)):
            match [(each.opname, each.argval) for each in steps[at + 1 : at + 4]]:
                case [("LOAD_CONST", str(module)), (call, 1), (use, _)] if call in _CALLS:
                    yield module, use not in _OF_ATTRIBUTES
                case _ if step.opname != "LOAD_CONST":
                    yield "", False


def _operands(step: dis.Instruction) -> tuple[str, ...]:
    """Return the names that an instruction takes. From Python 3.13, some take two."""
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def imports_of(function: FunctionType) -> list[str]:
    """Return the full names of the modules that the function's body imports."""
    package = function.__globals__.get("__package__") or ""
    imports = names_in(function.__code__).imports
    return [absolute_import(name, dots, package) for name, dots in imports]


def absolute_import(name: str, dots: int, package: str) -> str:
    """Return the module that `name`, with that many leading dots, means inside `package`."""
    return ".".join(filter(None, [package.rsplit(".", dots - 1)[0], name])) if dots else name


@functools.lru_cache(1024)
def code_parts(code: CodeType) -> tuple[object, ...]:
    """Return the bytecode with its constants in place, without the docstring and line numbers.

    Checkpoints store digests of this, so it must not change.
    """
    steps: list[tuple[str, object]] = []
    for step in dis.get_instructions(code):
        if step.opname == "STORE_NAME" and step.argval == "__firstlineno__":
            steps.pop()
        elif step.opcode in dis.hasconst and step.arg is not None:
            steps.append((step.opname, code.co_consts[step.arg]))
        else:
            steps.append((step.opname, step.arg))
    return (
        steps,
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount),
        (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
        code.co_flags & _CALL_FLAGS,
        getattr(code, "co_exceptiontable", b""),
    )
