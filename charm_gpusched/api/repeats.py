"""A loop that makes the same call over and over checks and packs its function only once."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import cloudpickle

from ..runner.execution import CallStyle
from . import debugging
from .client import Client
from .identity_check import IdentityCheck
from .work import Work


class _Kept(NamedTuple):
    call: object
    work: Work
    check: IdentityCheck
    process: object


class Repeats:
    """Any thread may use it. Two at once may at worst pack a function anew."""

    def __init__(self) -> None:
        self._last_call: object = None
        self._unsuitable: object = None
        self._kept: _Kept | None = None

    def work(self, client: Client, fn: Any, style: CallStyle, keywords: Mapping[str, Any]) -> Work:
        """As `Work.of`."""
        call, kept = (id(client), id(fn), style, *keywords, *map(id, keywords.values())), self._kept
        if kept and kept.call == call and kept.check.passes() and kept.process == _process(client):
            return kept.work
        make = debugging.kind_of_work(client).of
        is_repeated, self._last_call, self._kept = call == self._last_call, call, None
        if not is_repeated or call == self._unsuitable:
            return make(client, fn, style, keywords)
        self._unsuitable = call
        try:  # First, so that what changes during the packing is noticed next time.
            check, process = IdentityCheck([fn, *keywords.values()]), _process(client)
        except Exception:
            return make(client, fn, style, keywords)
        work = make(client, fn, style, keywords)
        if work.is_small and not (work.options.checkpoint or _libraries_that_travel()):
            self._kept, self._unsuitable = _Kept(call, work, check, process), None
        return work


_libraries_that_travel = cloudpickle.list_registry_pickle_by_value


def _process(client: Client) -> object:
    """All else that a call depends on."""
    return client.ending, _libraries_that_travel(), client.carrier.process_state()
