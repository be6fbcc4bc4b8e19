"""A PE's connection to the scheduler."""

from __future__ import annotations

import functools
from itertools import count
from typing import TYPE_CHECKING, Any

from ..chares import libcharm, messages
from ..chares.node import SCHEDULER_PE, say
from ..chares.scheduler import JOBS_PER_PE
from ..chares.services import Services
from ..core import messages as m
from ..core.errors import ControlError, UnschedulableError
from ..core.ledger import Ledger
from ..core.placement import why_never
from ..core.resources import Request
from ..store.checkpoint import CheckpointStore
from .waiting import Signal

if TYPE_CHECKING:
    from .call import Call


class Client:
    def __init__(self, services: Services) -> None:
        self.node = node = services.node
        self.storage = services.storage
        self.calls: dict[int, Call] = {}
        self.fell_idle = Signal(node)
        self._job_ids = count(node.pe * JOBS_PER_PE + 1)
        self._tickets = count()
        self._greeting: messages.Welcome | messages.Refusal | None = None
        self._replies: dict[object, Any] = {}
        self._replied = Signal(node)
        self._busy_calls = 0
        self._why_never = functools.lru_cache(1024)(
            lambda request: why_never(self._ledger, request)
        )
        node.on(dict.fromkeys((messages.Welcome, messages.Refusal), self._on_greeting))
        node.on(dict.fromkeys((m.Answer, messages.Status), self._on_reply))
        node.on(dict.fromkeys((m.Deliver, m.Fail, m.Abort), self._on_outcome))
        self.send(messages.Hello())

    @property
    def is_connected(self) -> bool:
        return self._greeting is not None

    @property
    def is_idle(self) -> bool:
        return not self._busy_calls

    @property
    def welcome(self) -> messages.Welcome:
        """Waits for the pool to start, and raises if it could not."""
        self._replied.wait_until(lambda: self._greeting)
        if not isinstance(self._greeting, messages.Welcome):
            assert self._greeting is not None
            raise self._greeting.error.with_traceback(None)
        return self._greeting

    def send(self, message: object) -> None:
        self.node.send(SCHEDULER_PE, message)

    def new_job_id(self) -> int:
        return next(self._job_ids)

    def refuse_if_impossible(self, request: Request) -> None:
        if reason := self._why_never(request):
            raise UnschedulableError(reason)

    def note_busy(self, change: int) -> None:
        """While any call has tasks out, the program is not quiescent."""
        was_idle = self.is_idle
        self._busy_calls += change
        if was_idle != self.is_idle:
            libcharm.hold_quiescence(was_idle)
            self.fell_idle.notify()

    def status(self) -> dict[str, Any]:
        ticket = self._new_ticket()
        return dict(self._ask(messages.AskStatus(ticket), ticket).status)

    def control(self, verb: str, target: object, graceful: bool = False) -> str:
        ticket = self._new_ticket()
        answer = self._ask(m.Control(ticket, verb, str(target), graceful), ticket)
        if not answer.ok:
            raise ControlError(answer.message)
        return str(answer.message)

    def cancel_quietly(self, task_id: str) -> None:
        """Without waiting, and without an answer."""
        self.send(m.Control((self.node.pe, None), "cancel", task_id))

    @functools.cached_property
    def checkpoints(self) -> CheckpointStore:
        return CheckpointStore(self.welcome.run_id, say, self.welcome.settings.trusted_folders)

    @functools.cached_property
    def _ledger(self) -> Ledger:
        return Ledger(self.welcome.cluster, hopeful=True)

    def _new_ticket(self) -> tuple[int, int]:
        return self.node.pe, next(self._tickets)

    def _ask(self, question: object, ticket: object) -> Any:
        self.send(question)
        self._replied.wait_until(lambda: ticket in self._replies)
        return self._replies.pop(ticket)

    def _on_greeting(self, greeting: messages.Welcome | messages.Refusal) -> None:
        self._greeting = greeting
        self._replied.notify()

    def _on_reply(self, reply: m.Answer | messages.Status) -> None:
        if reply.ticket == (self.node.pe, None):
            return
        if isinstance(reply, m.Answer) and reply.pending:
            say(reply.message)
        else:
            self._replies[reply.ticket] = reply
            self._replied.notify()

    def _on_outcome(self, outcome: m.Deliver | m.Fail | m.Abort) -> None:
        if call := self.calls.get(outcome.job):
            call.receive(outcome)
        elif isinstance(outcome, m.Deliver):
            self.storage.free(list(outcome.values))


@functools.cache
def client_of(services: Services) -> Client:
    return Client(services)
