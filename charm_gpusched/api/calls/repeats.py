"""A loop that makes the same call over and over checks and packs its function only once."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from cloudpickle import list_registry_pickle_by_value as libraries_that_travel

from ...base.model.call_style import CallStyle
from .. import debugging
from .client import Client
from .identity_check import IdentityCheck
from .work import Work


class _Kept(NamedTuple):
    call: object
    check: IdentityCheck
    """It holds the objects whose ids are in `call`."""
    process: object
    work: Work


class Repeats:
    """Any thread may use it. Two at once may at worst pack a function anew."""

    def __init__(self) -> None:
        self._kept: _Kept | None = None
        # These two only save the making of checks that would not be used.
        self._last_call: object = None
        self._unsuitable_call: object = None

    def work(self, client: Client, fn: Any, style: CallStyle, keywords: Mapping[str, Any]) -> Work:
        """As `Work.of`."""
        call, kept = (id(client), id(fn), style, *keywords, *map(id, keywords.values())), self._kept
        if kept and kept.call == call and kept.check.passes() and kept.process == _process(client):
            return kept.work
        is_repeated = call == self._last_call != self._unsuitable_call
        self._kept, self._last_call, before = None, call, None
        if is_repeated:  # Before the packing, so that a change during it is noticed next time.
            with contextlib.suppress(Exception):
                before = IdentityCheck([fn, *keywords.values()]), _process(client)
        work = debugging.kind_of_work(client).of(client, fn, style, keywords)
        if before and work.is_small and not (work.options.checkpoint or libraries_that_travel()):
            self._kept = _Kept(call, *before, work)
        elif is_repeated:
            self._unsuitable_call = call
        return work


def _process(client: Client) -> object:
    """All else that a call depends on."""
    return client.ending, libraries_that_travel(), client.carrier.process_state()
