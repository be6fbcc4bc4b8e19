"""Finds all the slots that a call can reach, and takes one checksum of them."""

import os
from collections.abc import Container, Iterable
from types import FunctionType, ModuleType
from typing import Any

from ...base.program.bytecode import UsedNames, names_in
from ...base.program.callables import innermost
from ...values import origins
from ...values.checksum import checksum
from ...values.origins import Origin
from .finding import Found, in_libraries, patched_in, reached_by
from .groups import PickledGroup
from .pickling import GlobalsPickler, Imported, Library, Whole, goes_by_reference
from .probing import lacks
from .slots import ABSENT, SETUP, Reference, Slot

_CONSTANTS = frozenset({type(None), bool, int, float, ModuleType, type(ABSENT)})
_LONGEST_CONSTANT = 256


class Search:
    """Pickles each value that it finds, since only the pickler sees all the code inside one."""

    def __init__(
        self, setup: tuple[Any, ...] | None, follows_code: bool, large: Container[Slot] = ()
    ) -> None:
        """`setup` is the initializer with its arguments. One of the `large` slots is kept apart."""
        self.references: list[Reference] = []
        self.constants: list[Reference] = []
        """The globals that are numbers and the like. A change of these leaves `checksum` alone."""
        self.definitions: list[Any] = []
        self.imports: set[str] = set()
        self.assigned: set[Slot] = set()
        """The globals that the code assigns."""
        self.checksum = b""
        self.pickler = GlobalsPickler()
        self.stream_size = 0
        self.apart: PickledGroup | None = None
        """A large global in a pickle of its own, which a change of the others leaves ready."""
        self._large = large
        self._follows_code = follows_code
        self._searched: set[object] = set()
        self._libraries: dict[int, Any] = {}
        self._words: set[str] = set()
        """The names in all the code, by any of which it may reach a member of those libraries."""
        self._is_past_names = False
        self.left_to_setup = _assigned_first(setup[0]) if setup and follows_code else []
        self._known = set(self.left_to_setup)
        if setup:
            self.references.append(Reference(SETUP, True, setup))
            self._known.add(SETUP)
            self.add(self._read(self.references))
        self.of_setup = frozenset(self._known)
        self.checksum += b"%d" % len(self.references)

    def add(self, definitions: Iterable[Any]) -> bool:
        """Search on from further definitions. Return True if they reach anything new."""
        found_before = len(self._known) + len(self.imports)
        waiting, wholes = list(definitions) if self._follows_code else [], list[Whole]()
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
            waiting += self._read(self.references[first_new:])
        return len(self._known) + len(self.imports) > found_before

    @property
    def picklers(self) -> list[tuple[GlobalsPickler, int]]:
        """The picklers that have met the values, each with the size of its pickle."""
        apart = [(self.apart.pickled.pickler, self.apart.pickled.stream_size)] if self.apart else []
        return [(self.pickler, self.stream_size), *apart]

    def is_sound(self) -> bool:
        """Return False if `checksum` misses something because a global was pickled apart."""
        if not self.apart:
            return True
        apart, others = self.apart.pickled, self.pickler.objects()
        if apart.error or not set(self.pickler.memory()).isdisjoint(apart.pickler.memory()):
            return False
        objects = [value for _, value in others.values()]
        is_lacking = not objects or lacks(apart.pickler, apart.stream_size, objects)
        return is_lacking or others.keys().isdisjoint(apart.objects)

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
        if type(definition) is FunctionType and origins.is_users(definition.__globals__):
            # Closures of one function name the same globals, and a map may have thousands.
            key = (
                key
                if goes_by_reference(definition)
                else (definition.__code__, id(definition.__globals__))
            )
            if key not in self._searched:
                self.assigned.update(_globals(definition, names_in(definition.__code__).assigned))
        if key in self._searched:
            return []
        self._searched.add(key)
        if type(definition) is not Whole:
            self.definitions.append(definition)
        return self._note(reached_by(definition))

    def _note(self, findings: Found) -> list[Any]:
        further = []
        for found in findings:
            if type(found) is str:
                self.imports.add(found)
            elif type(found) is UsedNames:
                self._words.update(found.words)
            elif type(found) is not Reference:
                further.append(found)
            elif found.name not in self._known:
                self._known.add(found.name)
                found = found._replace(is_named=False) if self._is_past_names else found
                (self.constants if _is_constant(found) else self.references).append(found)
        return further

    def _read(self, references: list[Reference]) -> list[Any]:
        """Add these slots to the checksum, and return the definitions in their values."""
        parts = [self.checksum]
        for slot, is_named, value in references:
            if not self.apart and slot in self._large:
                self.apart = PickledGroup([Reference(slot, is_named, value)])
                parts += self.apart.pickled.checksums
                self.pickler.take_notes_of(self.apart.pickled.pickler)
                continue
            holder = tuple(slot.holder) if type(slot.holder) is Origin else slot.holder
            try:
                self.pickler.dump((holder, slot.name, Imported.of(value)))
            except Exception:  # Its group will say why.
                parts.append(os.urandom(16))
            if self.pickler.errors:  # One lock is pickled like another, and may not be its like.
                parts.append(b"%d" % slot.identity_of(value))
                self.pickler.errors.clear()
        if references:
            stream, buffers = self.pickler.take_output()
            self.stream_size += sum(map(len, stream))
            parts.append(self.pickler.layout())
            self.checksum = checksum([*parts, *stream, *(each.raw() for each in buffers)])
        definitions, self.pickler.definitions = self.pickler.definitions, []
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
