"""Finds the fields of an object that code can read, so that a change of the others is no change.

`args.epochs` and `config["epochs"]` read one field, and a call `build(args)` reads what `build`
reads. Any other use, such as `vars(args)` or `self.args = args`, may read them all.
"""

import dis
import functools
import inspect
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ...base.program.bytecode import names_in

_ATTRIBUTE_LOADS = "LOAD_ATTR", "LOAD_METHOD"
_GLOBAL_LOADS = "LOAD_GLOBAL", "LOAD_NAME"
_CALLS = "CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_METHOD"
_SEE_LOCALS = frozenset({"locals", "vars", "eval", "exec", "super"})
_SEE_GLOBALS = frozenset({"globals", "eval", "exec"})


class _ReadsAllError(Exception):
    """The code uses the object in a way that may read any field."""


class _Step(NamedTuple):
    """An instruction, in a form that is the same in every supported version of Python."""

    name: str
    argument: Any
    effect: int
    """The change in the depth of the stack."""
    is_jump: bool
    is_target: bool
    keywords: tuple[str, ...]
    """The names of a call's keyword arguments."""


def fields_of_global(
    value: Any, name: str, module: str, functions: Iterable[FunctionType]
) -> dict[str, Any] | None:
    """Return the fields of a module's global that the functions read, or None if they may read all.

    Each is keyed by the text that follows the object's name, such as ".epochs".
    """
    reader = _FieldReader(value)
    by_computed_name = _SEE_GLOBALS if module == "__main__" else _SEE_GLOBALS | {"getattr", "vars"}
    try:
        for function in functions:
            names = names_in(function.__code__)
            if names.read & by_computed_name:
                return None
            if name in names.words:
                loads = [*_GLOBAL_LOADS] if function.__globals__.get("__name__") == module else []
                if module != "__main__" or module in names.words:
                    loads += *_ATTRIBUTE_LOADS, "IMPORT_FROM"
                reader.follow_global(function, function.__code__, name, loads)
    except _ReadsAllError:
        return None
    return reader.fields or None


def fields_of_local(value: Any, name: str, function: FunctionType) -> dict[str, Any] | None:
    """Like `fields_of_global`, for a function's parameter or a variable in its closure."""
    reader = _FieldReader(value)
    try:
        reader.follow_local(function, function.__code__, name)
    except _ReadsAllError:
        return None
    return reader.fields or None


def parameter_of(function: object, argument: int | str) -> str | None:
    """Return the parameter that takes a position or keyword, or None for `*args` and the like."""
    if type(function) is not FunctionType:
        return None
    code = function.__code__
    if isinstance(argument, int):
        return code.co_varnames[argument] if argument < code.co_argcount else None
    end = code.co_argcount + code.co_kwonlyargcount
    return argument if argument in code.co_varnames[code.co_posonlyargcount : end] else None


class _FieldReader:
    """Follows one object through code, and collects the fields that are read."""

    def __init__(self, value: Any) -> None:
        self.fields: dict[str, Any] = {}
        self._value = value
        self._followed: set[tuple[int, int, str]] = set()

    def follow_global(
        self, function: FunctionType, code: CodeType, name: str, loads: Sequence[str]
    ) -> None:
        for at, step in enumerate(steps := _steps(code)):
            if step.name in loads and step.argument == name:
                self._follow_use(function, steps, at)
        for inner in _inner_code(code):
            self.follow_global(function, inner, name, loads)

    def follow_local(self, function: FunctionType, code: CodeType, name: str) -> None:
        if (key := (id(function), id(code), name)) in self._followed:
            return
        self._followed.add(key)
        if names_in(code).read & _SEE_LOCALS:
            raise _ReadsAllError
        # A LOAD_FAST of a cell only hands the cell to an inner function.
        load = "DEREF" if name in code.co_cellvars + code.co_freevars else "FAST"
        for at, step in enumerate(steps := _steps(code)):
            if step.name.startswith("LOAD_") and load in step.name and step.argument == name:
                self._follow_use(function, steps, at)
        for inner in _inner_code(code):
            if name in inner.co_freevars:
                self.follow_local(function, inner, name)

    def _follow_use(self, function: FunctionType, steps: Sequence[_Step], at: int) -> None:
        """Note what the code does with the object, which step `at` has put on the stack."""
        value, step = self._value, steps[at + 1]
        if step.name in _ATTRIBUTE_LOADS:
            self.fields[f".{step.argument}"] = _attribute(value, step.argument)
        elif step.name == "LOAD_CONST" and steps[at + 2].name == "BINARY_SUBSCR":
            if type(value) is not dict or step.argument not in value:
                raise _ReadsAllError
            self.fields[f"[{step.argument!r}]"] = value[step.argument]
        else:
            callee, argument = _call_that_takes(steps, at, function.__globals__)
            if (name := parameter_of(callee, argument)) is None:
                raise _ReadsAllError
            self.follow_local(callee, callee.__code__, name)


def _attribute(value: Any, name: str) -> Any:
    """Return a stored attribute. A method, a property or a `__getattr__` may read any other."""
    kind = type(value)
    if kind is ModuleType or isinstance(kind.__getattribute__, FunctionType):
        raise _ReadsAllError
    found = inspect.getattr_static(value, name, _ReadsAllError)
    is_slot = inspect.ismemberdescriptor(found) or name in getattr(kind, "_fields", ())
    is_computed = hasattr(type(found), "__get__") and not is_slot
    if found is _ReadsAllError or is_computed or name.startswith("__"):
        raise _ReadsAllError
    return getattr(value, name, None)


def _call_that_takes(
    steps: Sequence[_Step], at: int, namespace: dict[str, Any]
) -> tuple[Any, int | str]:
    """Return the global that is called with the value of step `at`, and its position or keyword."""
    end, later = at + 1, 0
    while later + steps[end].effect > 0 and not steps[end].is_jump:
        later, end = later + steps[end].effect, end + 1
    if (call := steps[end]).name not in _CALLS or later >= call.argument:
        raise _ReadsAllError
    position = call.argument - 1 - later
    start, earlier = at, 0
    while (earlier < position or steps[start - 1].name == "PUSH_NULL") and start:
        start -= 1
        earlier += steps[start].effect
    first = start - 1 - (steps[start - 1].name in _ATTRIBUTE_LOADS)
    if steps[first].name != "LOAD_GLOBAL" or any(s.is_target for s in steps[first + 1 : end + 1]):
        raise _ReadsAllError
    callee = namespace.get(steps[first].argument)
    if first < start - 1:
        callee = vars(callee).get(steps[start - 1].argument) if type(callee) is ModuleType else None
    return callee, call.keywords[-1 - later] if later < len(call.keywords) else position


def _inner_code(code: CodeType) -> Iterator[CodeType]:
    return (constant for constant in code.co_consts if isinstance(constant, CodeType))


@functools.lru_cache(1024)
def _steps(code: CodeType) -> list[_Step]:
    """Return the instructions, with those that only prepare a call folded into the call."""
    steps: list[_Step] = []
    for each in dis.get_instructions(code):
        name, argument, is_target = each.opname, each.argval, each.is_jump_target
        effect = dis.stack_effect(each.opcode, each.arg)
        keywords: tuple[str, ...] = ()
        if name == "KW_NAMES":
            keywords = code.co_consts[each.arg or 0]
        elif name.endswith("_KW"):
            keywords, effect = steps.pop().argument, effect + 1
        elif name.endswith("_FAST_LOAD_FAST"):
            steps.append(_Step(name[:-10], argument[0], effect - 1, False, is_target, ()))
            name, argument, effect, is_target = "LOAD_FAST", argument[1], 1, False
        if steps and steps[-1].name in ("EXTENDED_ARG", "KW_NAMES", "PRECALL"):
            prefix = steps.pop()
            effect, is_target = effect + prefix.effect, is_target or prefix.is_target
            keywords = keywords or prefix.keywords
        is_jump = each.opcode in dis.hasjrel or each.opcode in dis.hasjabs or "RETURN" in name
        steps.append(_Step(name, argument, effect, is_jump, is_target, keywords))
    return steps
