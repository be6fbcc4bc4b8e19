"""Gives the process that runs tasks the globals of their caller.

While none of the caller's values changes, the process keeps what its tasks have assigned or cached.
When one does, it takes all of them afresh, except those that its initializer can reach.
"""

import contextlib
import importlib
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from ...base.errors import SerializationError
from ...base.program import script
from ...base.program.bytecode import is_special
from ...base.program.callables import wrapped_by
from ...values.checksum import checksum
from ...values.origins import Origin
from ...values.serialize import Contents, split, unpack
from .. import random_streams
from ..random_streams import TaskGenerator
from .groups import Group, PickledValues
from .pickling import Link, Noted, is_cache, load_with_memo, noting
from .sending import Globals
from .slots import ABSENT, NAMES, SETUP, STATE, Slot, Unavailable


class StaleRunnerError(SerializationError):
    """Earlier tasks have changed something that only a new runner can make again."""


@dataclass
class _Held:
    """A group that this process has taken."""

    group: Group
    slots: tuple[Slot, ...]
    values: tuple[Any, ...] = ()
    memo: Any = None
    """The objects in the values, by their places in the caller's memo."""
    generators: list[TaskGenerator] = field(default_factory=list)
    caches: list[Any] = field(default_factory=list)

    def note(self, noted: Noted) -> None:
        self.generators = list(map(random_streams.for_tasks, noted.generators))
        for wrapper in noted.caches:
            while wrapper is not None:
                self.caches += [wrapper] if is_cache(wrapper) else []
                wrapper = wrapped_by(wrapper)


class RunnerGlobals:
    """Places the caller's values in this process, and remembers the process's own."""

    def __init__(self, is_replaceable: bool) -> None:
        """Unless `is_replaceable`, the initializer runs again instead of in a new runner."""
        self.setup: tuple[Any, ...] | None = None
        """The initializer and its arguments."""
        self.setup_key: str | None = None
        """The key of the job for which the initializer has run."""
        self.state: Any = None
        """What it has returned."""
        self.generators: list[TaskGenerator] = []
        self.has_served = False
        self._is_replaceable = is_replaceable
        self._held: dict[bytes, _Held] = {}
        self._taken: set[Slot] = set()
        """The slots that were taken since the last change, even if their data has been freed."""
        self._originals: dict[Slot, Any] = {}
        self._is_away = False
        self._after_setup: dict[Slot, tuple[Any, Any]] = {}
        self._setup_generators: list[TaskGenerator] = []
        self._alike: set[tuple[Slot, ...]] = set()
        self._lent: list[tuple[bytes, Any, bytes]] = []
        """The objects that the last task got as arguments too, with their groups and checksums."""

    def follow(self, wanted: Globals, contents: Contents) -> None:
        """Place the globals of a job or of an item."""
        self._swap(is_away=False)
        self.take_back()
        for name in wanted.imports:
            with contextlib.suppress(Exception):  # If a task needs it, that will say so.
                importlib.import_module(name)
        listed = pickle.loads(contents.read(wanted.groups)) if wanted.groups else ()
        groups = [Group(*pickle.loads(each)) for each in (*wanted.constants, *listed)]
        new = (group for group in groups if group.key not in self._held)
        changed = self._taken.intersection(slot for group in new for slot in unpack(group.slots)[0])
        of_setup = {slot for held in self._held_for(setup=True) for slot in held.slots}
        if not changed.isdisjoint(of_setup):
            self._forget_setup("the globals of the initializer")
        if changed:
            self._start_afresh()
        keys = {group.key for group in groups}
        self._drop(
            h
            for h in self._held.values()
            if h.group.key not in keys and not any(s.is_lasting for s in h.slots)
        )
        waiting = [group for group in groups if group.key not in self._held]
        # Unpickling can run the user's code, which may need a global that comes later.
        for is_last_try in False, True:
            waiting = [group for group in waiting if not self._take(group, contents, is_last_try)]
        self._list_generators()

    def leave(self) -> None:
        """Put this process's own values back until the next `follow`."""
        self._swap(is_away=True)

    def drop_setup(self) -> None:
        """Drop what the initializer has made, in a process that outlives its runners."""
        if self.setup_key is not None:
            with self._at_home():
                self._forget_setup("")
                self._start_afresh()

    @contextlib.contextmanager
    def initializing(self, setup_key: str) -> Iterator[None]:
        """Keep what the block makes of the globals for as long as the process serves this key."""
        yield
        self.setup_key = setup_key
        slots = [
            slot for held in self._held_for(setup=True) for slot in held.slots if slot != SETUP
        ]
        values = {slot: slot.read() for slot in slots if type(slot.holder) is not FunctionType}
        self._after_setup = {
            s: (v, dict(v) if type(v) is dict else None) for s, v in values.items()
        }
        self._setup_generators = random_streams.generators_in([self.state, *values.values()])
        self._list_generators()

    def lend(self, link: Link) -> Any:
        """Return an object inside the globals, which a task's function or item holds too."""
        key, place = link
        if (held := self._held.get(key)) is None or held.memo is None:
            raise SerializationError(
                "it shares an object with a global that this task does not get in the same form. "
                "Pass a copy of the object, or let the task use only the global"
            )
        held.memo = held.memo if type(held.memo) is dict else held.memo.copy()
        self._lent.append((key, held.memo[place], _checksum_of(held.memo[place])))
        return held.memo[place]

    def take_back(self) -> bool:
        """Drop the globals if a task has changed one through its arguments. Return True if so."""
        if not self._lent:
            return False
        lent, self._lent = self._lent, []
        keys = {key for key, value, before in lent if _checksum_of(value) != before}
        changed = [self._held[key] for key in keys & self._held.keys()]
        if any(held.group.is_setup for held in changed):
            self._forget_setup("an argument that the initializer can reach")
        if changed:
            self._start_afresh()
        return bool(changed)

    def forget(self, blob: object) -> bool:
        """Drop the globals whose data the caller has freed. Return True if there were any."""
        freed = [
            h
            for h in self._held_for(setup=False)
            if blob in (h.group.stream, h.group.buffers, *h.group.shared)
        ]
        if freed:
            with self._at_home():
                taken = set(self._taken)
                self._drop(freed, clears=True)
                self._taken = taken
        return bool(freed)

    def _held_for(self, setup: bool) -> list[_Held]:
        return [held for held in self._held.values() if held.group.is_setup == setup]

    def _forget_setup(self, what: str) -> None:
        if self.setup_key is not None and self._is_replaceable:
            raise StaleRunnerError(f"an earlier task has changed {what}")
        self.setup = self.setup_key = self.state = None
        self._after_setup, self._setup_generators = {}, []
        self._drop(self._held_for(setup=True))

    def _start_afresh(self) -> None:
        self._drop(self._held_for(setup=False))
        self._taken = {slot for held in self._held.values() for slot in held.slots}
        for slot, (value, entries) in self._after_setup.items():
            slot.write(value)
            if entries is not None:
                value.clear()
                value.update(entries)

    def _drop(self, groups: Iterable[_Held], clears: bool = False) -> None:
        """Put back what the slots held at first. With `clears`, also where that was nothing."""
        for held in list(groups):
            if self._held.pop(held.group.key, None):
                self._taken.difference_update(held.slots)
                self._clear_caches(held)
                for slot, value in zip(held.slots, held.values, strict=False):
                    original = self._originals.get(slot, ABSENT)
                    # A thread of an earlier task may still need the value.
                    if (
                        slot in self._originals
                        and slot.name != STATE
                        and (clears or original is not ABSENT or slot.read() is not value)
                    ):
                        slot.write(original)

    def _clear_caches(self, held: _Held) -> None:
        """Clear those of a group's caches that no other group of this process has."""
        if held.caches:
            kept = {id(cache) for other in self._held.values() for cache in other.caches}
            for cache in (each for each in held.caches if id(each) not in kept):
                (getattr(cache, "cache_clear", None) or cache.clear_cache)()

    def _take(self, group: Group, contents: Contents, is_last_try: bool) -> bool:
        """Load a group and set its slots. Return False if it should be tried again."""
        slots, homes = map(tuple, unpack(group.slots))
        held, reason = _Held(group, slots), group.error
        try:
            if not (homes and self._take_own(held, homes)) and group.stream:
                buffers = split(contents.read(group.buffers))[1] if group.buffers else ()
                with noting() as noted, contents.opened():
                    held.values, held.memo = load_with_memo(contents.read(group.stream), buffers)
                held.note(noted)
        except StaleRunnerError:
            raise
        except Exception as error:
            if not is_last_try:
                return False
            what = (
                "The initializer"
                if SETUP in slots
                else f"The global {' with '.join(map(str, slots))}"
            )
            reason = f"{what} cannot be loaded for tasks: {error!r}"
        if reason and not held.values:
            if SETUP in slots:
                raise SerializationError(reason)
            held.values = (Unavailable(reason),) * len(slots)
        self._clear_caches(held)
        self._held[group.key] = held
        self._taken.update(slots)
        for slot, value in zip(slots, held.values, strict=False):
            self._write(slot, value)
        if homes and held.memo is not None and type(held.memo) is not dict and self._is_replaceable:
            self._release_own(held, homes)
        return True

    def _release_own(self, held: _Held, homes: tuple[Slot, ...]) -> None:
        """Let go of this process's own large values, now that it has the caller's instead."""
        for slot, home, value in zip(held.slots, homes, held.values, strict=True):
            self._originals[slot] = ABSENT
            if home not in self._originals:
                home.write(value)
            if script.top_level and slot.holder == Origin("__main__"):
                script.top_level.pop(slot.name, None)

    def _take_own(self, held: _Held, homes: tuple[Slot, ...]) -> bool:
        """Use the values that this process has made itself, if they are like the caller's."""
        own = PickledValues(
            self._originals[home] if home in self._originals else home.read() for home in homes
        )
        in_use = {
            id(each)
            for other in self._held.values()
            if type(other.memo) is dict
            for each in other.memo.values()
        }
        if own.digest() != held.group.own_digest or not in_use.isdisjoint(own.objects):
            if (
                held.group.error
                and homes in self._alike
                and self.has_served
                and self._is_replaceable
            ):
                raise StaleRunnerError(f"an earlier task has changed the global {homes[0]}")
            return False
        self._alike.add(homes)
        held.values, held.memo = own.values, dict(own.objects.values())
        held.note(own.pickler.noted)
        return True

    def _write(self, slot: Slot, value: Any) -> None:
        if slot == SETUP:
            self.setup = value
        elif slot.name == NAMES:
            for name in list(slot.attributes()):
                other = slot._replace(name=name)
                if not (name in value or is_special(name) or other in self._taken):
                    self._write(other, ABSENT)
        # A module that only this process has imported stays, as a rank's `MPI` does.
        elif value is not ABSENT or type(slot.read()) is not ModuleType:
            if slot not in self._originals and (slot.is_lasting or slot.read() is not ABSENT):
                self._originals[slot] = slot.read()
            slot.write(value)

    @contextlib.contextmanager
    def _at_home(self) -> Iterator[None]:
        """Have the caller's values in place for the block, even after `leave`."""
        is_away = self._is_away
        self._swap(is_away=False)
        yield
        self._swap(is_away)

    def _swap(self, is_away: bool) -> None:
        if is_away != self._is_away:
            self._is_away = is_away
            for slot, other in self._originals.items():
                self._originals[slot] = slot.read()
                slot.write(other)

    def _list_generators(self) -> None:
        of_groups = (each for held in self._held.values() for each in held.generators)
        self.generators = [*of_groups, *self._setup_generators]


def _checksum_of(value: object) -> bytes:
    return checksum(PickledValues([value]).checksums)
