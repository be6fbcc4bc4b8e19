"""Describes what runners need from their worker, so that this folder need not know Charm4py."""

from collections.abc import Callable, Sequence
from typing import Protocol

from ..base.clock import RunningClock
from ..base.loop import Loop
from ..base.program.script import Script
from ..values.blobs import Buffer
from ..values.serialize import Payload


class RunnerOwner(Protocol):
    """What every runner needs. A worker PE provides it, and so does the `debug` connection."""

    loop: Loop

    def tell_scheduler(self, event: object) -> None:
        """Send an event to the scheduler. Call this in the loop."""

    def tell_caller(self, job: int, content: object) -> None:
        """Send something straight to the caller of a job."""

    def keep(self, parts: Sequence[Buffer], /) -> object:
        """Store a large result until the caller fetches it, and return a reference to it."""

    def localize(
        self,
        payloads: list[Payload],
        then: Callable[[list[Payload]], None],
        is_private: bool = False,
    ) -> None:
        """Fetch the payloads' large values to this host, then call `then` with local payloads.

        `is_private` says that they are items which no other runner will get.
        """


class WorkerServices(RunnerOwner, Protocol):
    """What a runner in a worker PE can rely on besides."""

    clock: RunningClock
    pe: int
    pes: int
    address: str
    script: Script | None
    label_output: bool
    host_timeout: float

    def keep(self, content: int | Sequence[Buffer], /) -> object:
        """Store a large result, which may also be given as the descriptor of a memory file."""

    def send_messages(self, job: int, runner: int, messages: Sequence[object]) -> bool:
        """Send a task's output, log records or notices to the caller of its job.

        Return True if the runner must now wait for the command `ResumeOutput`.
        """

    def give_up(self, reason: str) -> None:
        """Have this worker ended, and its tasks run elsewhere."""
