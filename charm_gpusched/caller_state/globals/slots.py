"""Names the places in which a program keeps its state, so that any process can read or set one."""

import enum
import sys
from types import FunctionType
from typing import Any, NamedTuple

from ...base.errors import SerializationError
from ...values import origins, reducers
from ...values.origins import Origin

STATE = "<state>"
"""The slot of a function that holds its defaults, its attributes and its closure."""
NAMES = "<names>"
"""The slot of a class or a module that lists its attributes, so that a runner drops any others."""
SUBCLASSES = "<subclasses>"
"""The slot of a class that holds its subclasses, so that a runner has them too."""
VIRTUAL_SUBCLASSES = "_abc_impl"
"""The slot in which cloudpickle lists what an abstract class has registered."""


class _Absent(enum.Enum):
    ABSENT = 0


ABSENT: Any = _Absent.ABSENT
"""The value of a slot that holds nothing."""


class Slot(NamedTuple):
    """A global, an attribute of a class, or the state of a function."""

    holder: Any
    """The `Origin` of a module, or else the class or the function."""
    name: str
    is_lasting: bool = True
    """False if a runner keeps it only for the calls that name it, as it does a library's member."""

    @property
    def origin(self) -> Origin:
        return self.holder if type(self.holder) is Origin else Origin(self.holder.__module__)

    @property
    def path(self) -> str:
        """The name within the module, such as `RATE` or `Settings.rate`."""
        if type(self.holder) is Origin:
            return self.name
        return str(self.holder.__qualname__) + ("" if self.name == STATE else f".{self.name}")

    def __str__(self) -> str:
        module = self.origin.module
        return self.path if module == "__main__" else f"{module}.{self.path}"

    def attributes(self) -> Any:
        """Return the dictionary of the holder's attributes. This may import its module."""
        if type(self.holder) is not Origin:
            return vars(self.holder)
        if self.holder.module == "__main__":
            return vars(sys.modules["__main__"])
        return origins.namespace_at(self.holder)

    def identity_of(self, value: object) -> int:
        """Return a number that changes when the slot is given another object."""
        is_made_anew = self.name in (STATE, NAMES, SUBCLASSES)
        return id(self.holder if is_made_anew else value)

    def read(self) -> Any:
        if type(self.holder) is FunctionType:
            return reducers.function_state(self.holder)
        return self.attributes().get(self.name, ABSENT)

    def write(self, value: Any) -> None:
        if type(self.holder) is FunctionType:
            is_lost = type(value) is Unavailable
            reducers.rebuild_function_state(
                self.holder, _state_of(self.holder, value) if is_lost else value
            )
        elif self.name == VIRTUAL_SUBCLASSES:
            for subclass in value if type(value) is list else ():
                self.holder.register(subclass)
        elif self.name == SUBCLASSES:
            if type(value) is list and value != type.__subclasses__(self.holder):
                for subclass in value:  # Setting its bases moves a class to the end of the list.
                    type.__setattr__(subclass, "__bases__", subclass.__bases__)
        elif value is self.read():
            return
        elif type(self.holder) is Origin:
            if value is ABSENT:
                del self.attributes()[self.name]
            else:
                self.attributes()[self.name] = value
        elif value is ABSENT:
            delattr(self.holder, self.name)
        else:
            setattr(self.holder, self.name, value)


def _state_of(function: FunctionType, value: object) -> tuple[Any, Any]:
    """Return a state in which all of a function's closure and all of its defaults are one value."""
    code = function.__code__
    keywords = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
    defaults = {
        "__defaults__": (value,) * code.co_argcount,
        "__kwdefaults__": dict.fromkeys(keywords, value),
    }
    return dict.fromkeys(range(len(code.co_freevars)), value), defaults


SETUP = Slot(Origin("__main__"), "<setup>")
"""The slot of a call's initializer and its arguments. They may share objects with globals."""


class Reference(NamedTuple):
    """A slot that a task may reach, with the caller's value."""

    name: Slot
    is_named: bool
    """True if the code names this very global, rather than something that may lead to it."""
    value: Any


class Unavailable:
    """Stands in for a value that this process could not be given, and says why when it is used."""

    def __init__(self, reason: str) -> None:
        object.__setattr__(self, "reason", reason)

    def _refuse(self, *_: object, **__: object) -> Any:
        raise SerializationError(object.__getattribute__(self, "reason"))


_OPERATIONS = (
    *("getattribute", "setattr", "call", "bool", "str", "repr", "format", "eq", "hash", "len"),
    *("iter", "next", "contains", "getitem", "setitem", "enter", "exit", "index", "float"),
)
"""Those that would otherwise succeed, or that are common. Any other raises a TypeError."""

for _operation in _OPERATIONS:
    setattr(Unavailable, f"__{_operation}__", Unavailable._refuse)
