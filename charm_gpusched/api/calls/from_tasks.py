"""Shows what tasks print and log, on a thread that may block without holding the pool up."""

import pickle
from collections import Counter
from collections.abc import Callable
from threading import Lock

from ...base.background import Background
from ...base.text import printable
from ...caller_state.mirror import FromRunner, TaskNotice
from ...caller_state.surroundings import log_forwarding
from ...scheduler.messages import ResumeOutput
from ...worker.output import LineMarker, TaskOutput


class TaskMessages:
    """Handles tasks' output, log records and notices in the caller, in their order of arrival.

    A runner that has sent much waits until this has caught up, so the backlog stays small.
    """

    def __init__(
        self,
        send: Callable[[object], None],
        say_once: Callable[[str], None],
        show: Callable[[str, bool], None],
    ) -> None:
        """`send` reaches the scheduler. `show` takes output, and True for standard error."""
        self._send = send
        self._say_once = say_once
        self._show = show
        self._markers = {is_error: LineMarker() for is_error in (False, True)}
        self._thread = Background("gpusched-logging")
        self._thread.start()  # Once the program is exiting, Python starts no more threads.
        self._lock = Lock()
        self._backlog: Counter[int] = Counter()

    def take(self, job: int, content: FromRunner) -> None:
        self.queue(job, lambda: self._handle(content))

    def has_backlog(self, job: int | None) -> bool:
        """Return True if something of this job's is still queued. None stands for any job."""
        return bool(self._backlog) if job is None else job in self._backlog

    def queue(self, job: int, action: Callable[[], None]) -> None:
        """Run an action after all that is queued, and count it as the job's backlog meanwhile."""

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
        """Wait until all that is queued has been handled."""
        self._thread.wait()

    def close(self) -> None:
        """Let the thread end, as the connection has."""
        self._thread = Background("gpusched-logging")  # A new one has no thread until it is used.

    def _handle(self, content: FromRunner) -> None:
        for data in content.messages:
            try:
                message = pickle.loads(data)
                if isinstance(message, TaskOutput):
                    text, mark, is_error = message
                    self._show(self._markers[is_error].marked(text, mark), is_error)
                elif isinstance(message, TaskNotice):
                    self._say_once(printable(message.text))
                else:
                    log_forwarding.handle(message)
            except BaseException as error:  # The results queue behind this, and must still arrive.
                self._say_once(printable(f"A logging handler has failed: {error!r}"))
        if content.waiting_runner is not None:
            self._send(ResumeOutput(content.waiting_runner))
