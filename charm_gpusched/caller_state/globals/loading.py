"""Unpickles what a task is given: its own copy of the function, and its item."""

from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from ...values.serialize import Contents, Parcel, Payload, split, unpack
from .. import random_streams
from ..random_streams import TaskGenerator
from .pickling import FUNCTION, Link, load_with_memo, noting
from .placing import RunnerGlobals


class TaskInputs:
    """One task's function and item, which share no object with any other task's."""

    def __init__(
        self, runner_globals: RunnerGlobals, function: Payload, item: Payload = b""
    ) -> None:
        self.generators: list[TaskGenerator] = []
        self.are_linked = any(type(each) is Parcel and each.is_linked for each in (function, item))
        self._globals, self._function, self._item = runner_globals, function, item
        self._contents = Contents(function, item)
        self._memo: Any = None

    def function(self) -> Any:
        """Return the function with its `retry_on`. Call it before `item`, which may link to it."""
        value = self._load(self._function)
        self._function_memo = self._memo.copy() if self.are_linked else {}
        return value

    def item(self) -> Any:
        return self._load(self._item)

    def _load(self, payload: Payload) -> Any:
        data = payload if isinstance(payload, bytes) else self._contents.read(payload.body)
        with noting() as noted, self._contents.opened():
            if self.are_linked:
                value, self._memo = load_with_memo(*split(data), self._follow)
            else:
                value = unpack(data)
        self.generators += map(random_streams.for_tasks, noted.generators)
        return value

    def _follow(self, link: Link) -> Any:
        return self._function_memo[link[1]] if link[0] == FUNCTION else self._globals.lend(link)


def holds_nothing(function: Any) -> bool:
    """Return True if nothing is bound to a callable, so that all tasks can have the same one."""
    kind = type(function)
    if kind is FunctionType:
        return not (
            function.__closure__
            or function.__defaults__
            or function.__kwdefaults__
            or vars(function)
        )
    if kind is BuiltinFunctionType:
        return type(function.__self__) is ModuleType
    return isinstance(function, type)
