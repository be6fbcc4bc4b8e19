"""Finds all the slots that a call can reach, and reads each of their values once."""

from collections.abc import Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any

from ...base.program.bytecode import UsedNames, names_in
from ...base.program.callables import innermost
from ...values import origins
from ...values.origins import Origin
from .finding import Found, in_libraries, namespaces_of, patched_in, reached_by, subclasses_in
from .groups import Reading, sharing
from .pickling import Library, Whole, goes_by_reference
from .slots import ABSENT, SETUP, Reference, Slot

_CONSTANTS = frozenset({type(None), bool, int, float, ModuleType, type(ABSENT)})
_LONGEST_CONSTANT = 256


class Search:
    """Pickles each value that it finds, since only the pickler sees all the code inside one."""

    def __init__(
        self, setup: tuple[Any, ...] | None, follows_code: bool, large: Mapping[str, bytes]
    ) -> None:
        """`setup` is the initializer with its arguments. `large` labels the slots to read apart."""
        self.references: list[Reference] = []
        self.readings: list[Reading] = []
        """All the references. No two readings share an object, so each can change by itself."""
        self.constants: list[Reference] = []
        """The globals that are numbers and the like, which need no reading."""
        self.definitions: list[Any] = []
        self.imports: set[str] = set()
        self.assigned: set[Slot] = set()
        """The globals that the code assigns."""
        self._large = large
        self._open: dict[bytes | None, Reading] = {}
        """The readings that take further slots, by their labels. Small values have none."""
        self._follows_code = follows_code
        self._searched: set[object] = set()
        self._libraries: dict[int, Any] = {}
        self._words: set[str] = set()
        """The names in all the code, by any of which it may reach a member of those libraries."""
        self._is_past_names = self._has_reflection = False
        self._reflected = 0
        """The number of definitions whose modules are searched whole, because of reflection."""
        self.left_to_setup = _assigned_first(setup[0]) if setup and follows_code else []
        self._known = set(self.left_to_setup)
        if setup:
            self.references.append(Reference(SETUP, True, setup))
            self._known.add(SETUP)
            self.add(self._read(self.references))
        self.of_setup = frozenset(self._known)

    def add(self, definitions: Iterable[Any], is_late: bool = False) -> bool:
        """Search on from further definitions. Return True if they reach anything new.

        With `is_late`, the values that were read before may have changed since.
        """
        if is_late:
            self._open.clear()
        found_before = len(self._known) + len(self.imports)
        waiting = list(definitions) if self._follows_code else []
        wholes: list[Whole] = []
        checked = len(self.references)
        while waiting or wholes:
            first_new = len(self.references)
            if not waiting:
                # From here on, much is found that no task will use.
                self._is_past_names = True
                waiting += self._search(wholes.pop())
            crossed = len(self._libraries), len(self._words)
            while waiting:
                if type(definition := waiting.pop()) is Whole:
                    wholes.append(definition)
                elif type(definition) is not Library:
                    waiting += self._search(definition)
                elif id(holder := definition.holder) not in self._libraries:
                    self._libraries[id(holder)] = holder
                    self._words.update(patched_in(holder))
            if self._libraries and crossed != (len(self._libraries), len(self._words)):
                waiting += self._note(in_libraries(self._libraries.values(), self._words))
            if "__subclasses__" in self._words:
                self._note(subclasses_in(self.definitions))
            if self._has_reflection:
                wholes += namespaces_of(self.definitions[self._reflected :])
                self._reflected = len(self.definitions)
            if len(self.references) > first_new:
                waiting += self._read(self.references[first_new:])
            if not (waiting or wholes) and len(self.references) > checked:
                checked = len(self.references)
                waiting += self._merge_readings()
        return len(self._known) + len(self.imports) > found_before

    @property
    def memmaps(self) -> list[Any]:
        return [memmap for each in self.readings for memmap in each.pickler.memmaps]

    def inputs(self) -> list[Reference]:
        """Return the globals that the code only reads, and the attributes of classes."""
        return [
            each
            for each in (*self.constants, *self.references)
            if each.value is not ABSENT
            and each.name not in self.assigned
            and not each.name.name.startswith("<")
        ]

    def _search(self, definition: Any) -> list[Any]:
        """Note the slots that a definition reaches by itself, and return further definitions."""
        key: object = id(definition.namespace if type(definition) is Whole else definition)
        if key in self._searched:
            return []
        if type(definition) is FunctionType and origins.is_users(definition.__globals__):
            # Closures of one function name the same globals, and a map may have thousands.
            if not goes_by_reference(definition):
                key = definition.__code__, id(definition.__globals__)
            if key in self._searched:
                return []
            if assigned := names_in(definition.__code__).assigned:
                self.assigned.update(_globals(definition, assigned))
        self._searched.add(key)
        if type(definition) is not Whole:
            self.definitions.append(definition)
        return self._note(reached_by(definition))

    def _note(self, findings: Found) -> list[Any]:
        further = []
        for found in findings:
            if (kind := type(found)) is str:
                self.imports.add(found)
            elif kind is UsedNames:
                self._words.update(found.words)
                self._has_reflection |= bool(found.reflection)
            elif kind is not Reference:
                further.append(found)
            elif found.name not in self._known:
                self._known.add(found.name)
                found = found._replace(is_named=False) if self._is_past_names else found
                (self.constants if _is_constant(found) else self.references).append(found)
        return further

    def _read(self, references: list[Reference]) -> list[Any]:
        """Add these slots to the readings, and return the definitions in their values."""
        by_label: dict[bytes | None, list[Reference]] = {}
        for each in references:
            label = self._large.get(str(each.name)) if self._large else None
            by_label.setdefault(label, []).append(each)
        definitions = []
        for label, some in by_label.items():
            if reading := self._open.get(label):
                first_new = len(reading.pickler.definitions)
                reading.add(some)
            else:
                first_new, reading = 0, Reading(some, is_apart=label is not None)
                self._open[label] = reading
                self.readings.append(reading)
            definitions += reading.pickler.definitions[first_new:]
        return definitions

    def _merge_readings(self) -> list[Any]:
        """Read those slots again, together, whose readings turn out to share an object."""
        if len(self.readings) < 2:
            return []
        definitions = []
        for some in sharing({each: each.pickler for each in self.readings}):
            if len(some) > 1:
                merged = Reading([reference for each in some for reference in each.references])
                self.readings = [each for each in self.readings if each not in some] + [merged]
                self._open.clear()
                definitions += merged.pickler.definitions
        return definitions


def _is_constant(reference: Reference) -> bool:
    slot, _, value = reference
    is_short_text = type(value) is str and len(value) <= _LONGEST_CONSTANT
    return type(slot.holder) is Origin and (type(value) in _CONSTANTS or is_short_text)


def _globals(function: FunctionType, names: Iterable[str]) -> list[Slot]:
    return [Slot(origins.origin_of(function.__globals__), name) for name in names]


def _assigned_first(initializer: object) -> list[Slot]:
    """Return the globals that the initializer assigns before reading, which need not be sent."""
    function = innermost(initializer)
    if type(function) is not FunctionType or not origins.is_users(function.__globals__):
        return []
    return _globals(function, sorted(names_in(function.__code__).assigned_first))
