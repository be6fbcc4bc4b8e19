"""Starts and ends a launcher for each SLURM job that the scheduler asks for."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ...base.errors import ConfigError
from ...base.loop import Loop
from ...base.model.slurm_jobs import SlurmEnd, SlurmEnded, SlurmNews
from ...base.processes import environment
from ...launch.request import LaunchRequest
from ...scheduler.messages import AllocationNews, ReleaseAllocation, RequestAllocation
from .launcher_process import LauncherProcess


class AllocationLaunchers:
    """Holds the launchers, which end with the caller however that ends. It runs in `loop`."""

    def __init__(
        self,
        loop: Loop,
        request: LaunchRequest,
        send: Callable[[AllocationNews], None],
        on_notice: Callable[[str], None],
    ) -> None:
        """`request` is the one that has started the scheduler."""
        self._loop = loop
        self._request = request
        self._send, self._on_notice = send, on_notice
        # A job that is asked for hours later starts as the first one did.
        self._directory, self._environment = environment.directory(), dict(os.environ)
        self._launchers: dict[int, LauncherProcess] = {}
        self._endings: dict[int, SlurmEnded] = {}
        self._on_all_ended: Callable[[], None] = lambda: None

    def execute(self, command: RequestAllocation | ReleaseAllocation) -> None:
        if isinstance(command, RequestAllocation):
            self._start(command.allocation)
        elif launcher := self._launchers.get(command.allocation):
            # For a launcher that has only just started, and dies without a word.
            self._endings.setdefault(command.allocation, SlurmEnded(SlurmEnd.RELEASED, ""))
            launcher.terminate()

    def end_all(self, then: Callable[[], None] = lambda: None) -> None:
        """Give every job back, and call `then` once that is done."""
        self._on_all_ended = then
        for launcher in self._launchers.values():
            launcher.terminate()
        if not self._launchers:
            then()

    def _start(self, allocation: int) -> None:
        try:
            self._launchers[allocation] = LauncherProcess(
                self._loop,
                replace(self._request, allocation=allocation),
                partial(self._on_message, allocation),
                partial(self._on_ended, allocation),
                self._directory,
                self._environment,
            )
        except (OSError, ConfigError) as error:
            ending = SlurmEnded(SlurmEnd.FAILED, f"Its launcher cannot start: {error}")
            self._send(AllocationNews(allocation, ending))

    def _on_message(self, allocation: int, message: str | SlurmNews) -> None:
        if isinstance(message, str):
            self._on_notice(message)
        elif isinstance(message, SlurmEnded):
            self._endings[allocation] = message  # The launcher's last words may explain it.
        else:
            self._send(AllocationNews(allocation, message))

    def _on_ended(self, allocation: int, last_words: str) -> None:
        del self._launchers[allocation]
        ending = self._endings.pop(allocation, None) or SlurmEnded(SlurmEnd.FAILED, "")
        if ending.how is SlurmEnd.FAILED and last_words not in ending.message:
            ending = ending._replace(message=f"{ending.message} {last_words}".strip())
        self._send(AllocationNews(allocation, ending))
        if not self._launchers:
            self._on_all_ended()
