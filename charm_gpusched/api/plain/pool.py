"""Defines `Pool`, with which a plain script, a notebook or a test starts and ends its workers."""

from __future__ import annotations

import atexit
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from ...base.errors import ConfigError
from ...base.processes.forks import refuse_forked_child
from ...base.program import rerun, script
from ...base.settings import checks
from ..pool import BasePool

# A runner imports this file with any module of the user's that names `Pool`.
if TYPE_CHECKING or not script.in_task_process():
    from ...base.processes.ulimits import naming_limits
    from ...base.settings.fields import Settings
    from ...base.settings.loading import load_settings
    from .. import notebook
    from ..calls.client import Client
    from ..calls.options import check_keywords
    from . import hosts as hosts_module
    from .interrupts import DeferringLock
    from .socket_connection import SocketConnection

if TYPE_CHECKING:
    from ...base.model.call_style import CallStyle
    from ...launch.request import HostChoice
    from ..calls.submitting import TaskSubmitter
    from ..calls.work import Work

P = TypeVar("P", bound="Pool")


class Pool(BasePool):
    """Starts a worker on every GPU, and ends them when it is closed, dropped or the program ends.

    Its first four arguments are those of `multiprocessing.Pool`, and the rest are settings.
    """

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., Any] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        *,
        hosts: str | Iterable[str] | None = None,
        nodelist: str | os.PathLike[str] | None = None,
        slurm: str | Iterable[str] | None = None,
        allocations: int | None = None,
        **settings: object,
    ) -> None:
        _require_plain_program()
        if "max_workers" in settings and processes is None:  # ProcessPoolExecutor's word.
            processes = settings.pop("max_workers")  # type: ignore[assignment]
        most = checks.optional(checks.positive_count)(processes, "processes")
        options = check_keywords({"initializer": initializer, "initargs": initargs})
        if maxtasksperchild is not None:
            settings["maxtasksperchild"] = maxtasksperchild
        where = hosts_module.choose(hosts, nodelist, slurm, allocations)
        with naming_limits():
            client = _start(most, where, load_settings(**settings)[0])
        self._pid, self._is_closed = os.getpid(), False
        super().__init__(functools.partial(_in_own_process, self._pid, client), **options)
        weakref.finalize(self, _on_dropped, client, self._submitter).atexit = False

    def close(self) -> None:
        """Take no more calls, and end the workers once those that were made are over."""
        if os.getpid() == self._pid:  # A forked child must leave its parent's pool alone.
            self._is_closed = True
            _close(self._client(), self._submitter)

    def join(self) -> None:
        """Wait until the workers have gone. Call `close` or `terminate` first."""
        client = self._client()
        if not self._is_closed:
            raise ConfigError("The pool is still running. Call close() or terminate() first.")
        for submit_the_rest in list(client.lazy_jobs.values()):
            submit_the_rest()
        _wait_until_gone(client)
        client.callbacks.wait()

    def terminate(self) -> None:
        """Cancel what is unfinished, and end the workers now."""
        if os.getpid() == self._pid:
            self._is_closed = True
            _terminate(self._client())

    def __enter__(self: P) -> P:
        self._require_open()
        return self

    def __exit__(self, *_: object) -> None:
        self.terminate()

    def _work(
        self,
        fn: Any,
        style: CallStyle,
        options: Mapping[str, Any],
        is_shared: bool = False,
        **more: Any,
    ) -> Work:
        self._require_open()
        return super()._work(fn, style, options, is_shared, **more)

    def _require_open(self) -> None:
        if self._is_closed:
            raise ConfigError("The pool has been closed, and is not running. Make a new Pool().")


_clients: dict[Client, int] = {}
"""The clients of the pools that may still run, each with the id of the process that made it."""


def _require_plain_program() -> None:
    if script.in_task_process():
        raise ConfigError(
            "A task cannot start a Pool. If a module that tasks import makes one at its top level, "
            "move that into a function or under `if __name__ == '__main__':`."
        )
    if "NETSTART" in os.environ:
        raise ConfigError(
            "Pool() is for programs that are started as `python app.py`, and this is a PE of a "
            "Charm4py program. In that, use `from charm_gpusched import pool`. If the program does "
            "not call charm.start, leave charmrun out, or use `charm-gpusched run --form plain`."
        )
    rerun.exit_if_rerun()


def _start(most: int | None, where: HostChoice, settings: Settings) -> Client:
    hosts_module.check_allocations(where, most, settings)
    if settings.debug:
        from ..debugging import DebugConnection

        client = Client(functools.partial(DebugConnection, settings))
    else:
        in_notebook = notebook.is_active()
        request = functools.partial(hosts_module.launch_request, where, settings, most, in_notebook)
        client = Client(functools.partial(SocketConnection, request), DeferringLock())
    _clients[client] = os.getpid()
    try:
        if where.salloc_options:  # The code may be edited while this waits in the queue.
            client.carrier.surroundings.pinner.update()
        _ = client.welcome
    except BaseException:
        _terminate(client)
        raise
    return client


def _in_own_process(pid: int, client: Client) -> Client:
    refuse_forked_child(pid)
    return client


def _close(client: Client, submitter: TaskSubmitter) -> None:
    with client.connection.uninterrupted:
        submitter.close()
        client.close_when_done()


def _on_dropped(client: Client, submitter: TaskSubmitter) -> None:
    """Close a pool that nothing refers to, and forget it once it has ended."""

    def close_and_forget() -> None:
        _close(client, submitter)
        client.has_ended.wait()  # Not through the connection, which under `debug` would run tasks.
        _wait_until_gone(client)

    if _clients.get(client) == os.getpid():
        # A finalizer may run on any thread and in the middle of anything, so it takes no locks.
        threading.Thread(target=close_and_forget, name="gpusched-close", daemon=True).start()


def _terminate(client: Client) -> None:
    client.connection.close()
    _wait_until_gone(client)


def _wait_until_gone(client: Client) -> None:
    client.wait_until_disconnected()
    client.finish_saving()
    _clients.pop(client, None)


@atexit.register
def _end_all() -> None:
    for client, pid in list(_clients.items()):
        if pid == os.getpid():
            _terminate(client)
