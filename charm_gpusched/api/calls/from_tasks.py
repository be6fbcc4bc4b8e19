"""Deals with what tasks send beside their results, on a thread that may wait for users' code."""

import pickle
from collections import Counter
from collections.abc import Callable
from threading import Lock

from ...base.background import Background
from ...base.notices import write
from ...base.text import printable
from ...caller_state import log_forwarding
from ...caller_state.mirror import FromRunner, TaskNotice
from ...scheduler.messages import LogRecordsHandled


class TaskMessages:
    def __init__(
        self,
        send: Callable[[object], None],
        say_once: Callable[[str], None],
        show: Callable[[str, bool], None] = write,
    ) -> None:
        self._show = show
        self._send = send
        self._say_once = say_once
        self._thread = Background("gpusched-logging")
        self._lock = Lock()
        self._backlog: Counter[int] = Counter()

    def take(self, job: int, content: FromRunner) -> None:
        self.queue(job, lambda: self._handle(content))

    def has_backlog(self, job: int | None) -> bool:
        """Of this job, or with None of any."""
        return bool(self._backlog) if job is None else job in self._backlog

    def queue(self, job: int, action: Callable[[], None]) -> None:
        def act() -> None:
            action()
            with self._lock:
                self._backlog[job] -= 1
                if not self._backlog[job]:
                    del self._backlog[job]

        with self._lock:
            self._backlog[job] += 1
        self._thread.submit(act)

    def wait(self) -> None:
        self._thread.wait()

    def _handle(self, content: FromRunner) -> None:
        for data in content.messages:
            try:
                message = pickle.loads(data)
                if isinstance(message, TaskNotice):
                    self._say_once(printable(message.text))
                else:
                    log_forwarding.handle(message)
            except BaseException as error:  # The results queue behind this, and must still arrive.
                self._say_once(printable(f"A logging handler has failed: {error!r}"))
        if content.waiting_runner is not None:
            self._send(LogRecordsHandled(content.waiting_runner))
