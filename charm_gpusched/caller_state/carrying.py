"""Pickles a call's function and items, and takes the snapshot of the state that they can reach."""

import functools
import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ..values.blobs import Buffer
from ..values.serialize import Packed, Shared
from . import random_streams
from .globals.linking import FunctionObjects, GlobalObjects
from .globals.pickling import CallPickler, Link, LinkingPickler
from .globals.search import Search
from .globals.sending import GlobalsSender
from .globals.slots import Reference
from .random_streams import Seeds
from .surroundings.reading import SurroundingsReader

_SLOW_SECONDS = 5
"""When reading the globals has taken this long in all, the user is told how to avoid that."""


class CarrierConnection(Protocol):
    """The part of the caller's connection that a `Carrier` uses."""

    @property
    def is_in_process(self) -> bool: ...
    def share(self, parts: Sequence[Buffer]) -> Shared: ...


class Carried(NamedTuple):
    """A snapshot, and what the caller has learned while taking it."""

    snapshot: bytes
    """A pickle of the surroundings and the `Globals`."""
    handles: Sequence[Shared]
    """The shared data that the snapshot refers to, which lives as long as these handles."""
    is_small: bool
    """False if the handles keep copies of large values."""
    setup_key: str
    """A key that changes when new runners are needed: on a reload, or a new initializer input."""
    inputs: Sequence[Reference]
    """The globals and the attributes of classes that the code only reads."""
    definitions: Sequence[Any]
    """All of the user's functions and classes that the code can reach. Later items add to them."""
    memmaps: Sequence[Any]


class Carrier:
    """Holds what the calls of one pool have in common."""

    def __init__(self, connection: CarrierConnection, say_once: Callable[[str], None]) -> None:
        self.is_in_process = connection.is_in_process
        self.sender = GlobalsSender(connection.share)
        self.surroundings = SurroundingsReader(connection.share)
        self._say_once = say_once
        self._seconds = 0.0
        self._setup_seeds: dict[str, Seeds] = {}

    def seeds_for_setup(self, setup_key: str) -> Seeds:
        """Return an initializer's seeds, which are the same for whichever call starts a runner."""
        if setup_key not in self._setup_seeds:
            key = random_streams.calls.next("<initializer>")
            self._setup_seeds[setup_key] = Seeds(key, random_streams.read_states())
        return self._setup_seeds[setup_key]

    def note_time(self, seconds: float) -> None:
        self._seconds += seconds if seconds > 0.01 else 0
        if self._seconds > _SLOW_SECONDS + seconds and (largest := self.sender.largest()):
            self._say_once(
                f"Every call reads through the global {largest} to see whether it has changed, "
                f"and that has taken over {_SLOW_SECONDS} s by now. Make fewer and larger calls, "
                "or give tasks a handle from pool.put instead."
            )


class Pickled(NamedTuple):
    """A call's function or one of its items, packed."""

    packed: bytes | Packed
    is_linked: bool
    """True if it refers to objects in the globals or in the function, instead of copying them."""
    pickler: CallPickler


class CallState:
    """Reads the state of one call. It grows when an item brings code that names further globals."""

    def __init__(self, carrier: Carrier, setup: tuple[Any, ...] | None) -> None:
        """`setup` is the initializer with its arguments."""
        self._has_late_items = self._has_items = False
        self._carrier, self._setup = carrier, setup
        self._surroundings = None if carrier.is_in_process else carrier.surroundings.read()
        self._in_function: FunctionObjects | None = None

    def carry(self, function: Pickled) -> Carried:
        """Take the call's snapshot, given what `pickle_alone` has made of its function."""
        began = time.monotonic()
        carrier = self._carrier
        self._search = Search(self._setup, not carrier.is_in_process, carrier.sender.large)
        self._search.add(function.pickler.definitions)
        self.carried = self._snapshot(function.pickler.memmaps)
        self._carrier.note_time(time.monotonic() - began)
        return self.carried

    def expect_late_items(self) -> None:
        """Note that the caller's own code will run between now and the pickling of an item."""
        self._has_late_items = True
        if self._in_function:
            self._in_function.remember()

    def extend(self, item: Pickled) -> None:
        """Add the globals that an item's code names. If there are any, `carried` is replaced."""
        definitions = item.pickler.definitions
        # Once tasks are out, their callbacks may change a global.
        is_late, self._has_items = self._has_late_items or self._has_items, True
        if definitions and self._search.add(definitions, is_late):
            self.carried = self._snapshot(self.carried.memmaps)

    def link(
        self, value: object, alone: Pickled, own: object, is_function: bool = False
    ) -> Pickled:
        """Pickle a value again if it shares objects with the globals or the function.

        `own` is a part of the value that is known to be no alias, which saves looking for one.
        """
        objects = {key: each for key, (_, each) in alone.pickler.objects().items()}
        objects.pop(id(own), None)
        links = self._links(objects) if objects else {}
        if links:
            pickler = LinkingPickler(alone.pickler.keeps_stream)
            pickler.links = links
            alone = Pickled(pickler.pack(value), True, pickler)
        if is_function:
            self._in_function = FunctionObjects(value, alone.packed, alone.pickler)
        return alone

    def _snapshot(self, memmaps: Sequence[Any]) -> Carried:
        search, (data, code_handles, code_key) = self._search, self._surroundings or (None, (), "")
        sent = self._carrier.sender.send(search)
        self._in_globals = [*map(GlobalObjects, search.readings)]
        return Carried(
            pickle.dumps((data, *sent.globals), 5),
            [*sent.handles, *code_handles],
            sent.is_small,
            sent.globals.setup_key + code_key,
            search.inputs(),
            search.definitions,
            [*memmaps, *search.memmaps],
        )

    def _links(self, objects: Mapping[int, object]) -> dict[int, Link]:
        """Return none at all if one of the objects has changed. A copy then has its new value."""
        links: dict[int, Link] = {}
        for sent in filter(None, (self._in_function, *self._in_globals)):
            if (found := sent.links_to(objects, self._has_late_items)) is None:
                return {}
            links |= found
        return links


def pickle_alone(value: object, is_for_one_task: bool) -> Pickled:
    """Pickle a function or an item. A random generator that only one task gets keeps its state."""
    keeps = functools.partial(random_streams.is_first_use, object()) if is_for_one_task else None
    pickler = CallPickler(keeps)
    return Pickled(pickler.pack(value), False, pickler)
