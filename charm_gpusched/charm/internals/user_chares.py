"""Tracks which PEs the program's own use of Charm4py needs, as only the pool survives a loss.

It goes by what this PE has asked for, since a lost PE cannot say what it had or was owed.
"""

import time
from collections.abc import Callable
from typing import Any

from charm4py import Array, Chare, Group, charm
from charm4py.threads import Future

from ..messages import PesLost

_EVERY_PE = -1
"""Also what Charm4py gives as the destination of a broadcast."""


class UserChares:
    """Hooks the creation of chares and the sending of messages on this PE."""

    def __init__(self, give_up: Callable[[str], object]) -> None:
        """`give_up` is called, with the reason, if the program turns to a PE that is lost."""
        self._give_up = give_up
        self._lost: dict[int, str] = {}
        self._needed: set[int] = set()
        self._unanswered: dict[Future, int] = {}
        self._last_sent: dict[int, float] = {}
        """For each PE, the time of the last message to it that expects no answer."""
        self._answer: Future | None = None
        """The future for the answer to the message that is being sent."""
        self._is_singleton = False

    def watch(self) -> None:
        """Begin to watch. Call this once Charm4py and the pool have made their own chares."""
        self._hook_creation()
        self._hook_messages()

    def note_loss(self, news: PesLost) -> str | None:
        """Return why the program cannot go on after this loss, or None if it can."""
        self._lost |= dict.fromkeys((*news.pes, _EVERY_PE), news.description)
        since = time.monotonic() - news.seconds
        awaited = {pe for future, pe in self._unanswered.items() if not future.ready()}
        sent = {pe for pe, when in self._last_sent.items() if when > since}
        return self._why_cannot_go_on(self._needed | awaited | sent)

    def _why_cannot_go_on(self, pes: set[int]) -> str | None:
        for pe in pes & self._lost.keys():
            return f"{self._lost[pe]}. The program's own chares, broadcasts or quiescence need it"
        return None

    def _give_up_if_lost(self, pe: int) -> None:
        if self._lost and (why := self._why_cannot_go_on({pe})):
            self._give_up(why)

    def _need(self, pe: int) -> None:
        self._needed.add(pe)
        self._give_up_if_lost(pe)
        if pe == _EVERY_PE:  # There is nothing more to learn, so users' messages cost nothing more.
            charm.CkGroupSend = charm.lib.CkGroupSend
            vars(charm).pop("packMsg", None)

    def _note_sent(self, pe: int, answer: Future | None) -> None:
        self._give_up_if_lost(pe)
        if answer is None:
            self._last_sent[pe] = time.monotonic()
            return
        self._unanswered[answer] = pe
        if not len(self._unanswered) % 1024:
            self._unanswered = {f: pe for f, pe in self._unanswered.items() if not f.ready()}

    def _hook_creation(self) -> None:
        """Note new chares. A group needs every PE, and so does the manager of an array."""

        def hooked(stock: Any) -> Any:
            def create(*args: Any, **keywords: Any) -> Any:
                if not self._is_singleton:
                    self._need(_EVERY_PE)
                return stock(*args, **keywords)

            return create

        new_chare = Chare.__new__

        def create_chare(cls: type, chare_type: Any = None, args: Any = (), onPE: int = -1) -> Any:
            if chare_type is None:
                return new_chare(cls)
            self._note_sent(_EVERY_PE, None)
            self._need(max(onPE, 0))
            self._is_singleton = True  # It is an array of one, whose home is PE 0.
            try:
                return new_chare(cls, chare_type, args, onPE)
            finally:
                self._is_singleton = False

        Group.__new__, Array.__new__ = hooked(Group.__new__), hooked(Array.__new__)
        Chare.__new__, Chare.migrate = create_chare, hooked(Chare.migrate)

    def _hook_messages(self) -> None:
        """Note messages, which even a program without chares sends by futures and `thisProxy`."""
        pack, send, start_qd = charm.packMsg, charm.CkGroupSend, charm.startQD

        def pack_message(destination: object, args: object, header: dict[bytes, Any]) -> Any:
            self._answer = header.get(b"block")
            return pack(destination, args, header)

        def send_to_group(group: int, pe: int, entry: int, message: object) -> None:
            self._note_sent(pe, self._answer)
            send(group, pe, entry, message)

        def start_detection(callback: object) -> None:
            if isinstance(callback, Future):
                self._note_sent(_EVERY_PE, callback)
            else:
                self._need(_EVERY_PE)
            start_qd(callback)

        charm.packMsg, charm.CkGroupSend = pack_message, send_to_group
        charm.startQD = start_detection
