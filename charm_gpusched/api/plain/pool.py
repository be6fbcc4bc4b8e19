"""`Pool`, for scripts, notebooks and tests."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from ...base.errors import ConfigError
from ...base.program import rerun, script
from ...base.settings import checks
from ..pool import BasePool

# A runner imports this file with any module of the user's that names `Pool`.
if TYPE_CHECKING or not script.in_task_process():
    from ...base.settings.fields import Settings
    from ...base.settings.loading import load_settings
    from ...hosts.cores import allowed_cores
    from ...launch.request import LaunchRequest
    from .. import debugging
    from ..calls import notebook
    from ..calls.applying import Applier
    from ..calls.client import Client
    from ..calls.options import check_keywords
    from . import hosts as hosts_module
    from .interrupts import DeferringLock
    from .socket_connection import SocketConnection

if TYPE_CHECKING:
    from ...base.model.call_style import CallStyle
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
        **settings: object,
    ) -> None:
        _require_plain_program()
        if "max_workers" in settings and processes is None:  # ProcessPoolExecutor's word.
            processes = settings.pop("max_workers")  # type: ignore[assignment]
        most = checks.optional(checks.positive_count)(processes, "processes")
        options = check_keywords({"initializer": initializer, "initargs": initargs})
        if maxtasksperchild is not None:
            settings["maxtasksperchild"] = maxtasksperchild
        where = hosts_module.choose(hosts, nodelist, slurm)
        self._connected = client = _start(most, where, load_settings(**settings)[0])
        super().__init__(functools.partial(_in_own_process, os.getpid(), client), **options)
        self._applier = applier = Applier()
        self._is_closed = False
        # Not at once: a finalizer may run on any thread, in the middle of anything.
        close = functools.partial(_close, client, applier)
        self._finalizer = weakref.finalize(self, client.writer.submit, close)
        self._finalizer.atexit = False

    def close(self) -> None:
        """Take no more calls, and end the workers once those that were made are over."""
        client = self._client()
        with client.connection.uninterrupted:
            self._empty_executors()
        with self._applying, client.connection.uninterrupted:
            self._is_closed = True
            self._finalizer.detach()
            assert self._applier is not None
            _close(client, self._applier)

    def join(self) -> None:
        """After `close` or `terminate`: wait until the workers have gone."""
        client = self._client()
        if not self._is_closed:
            raise ConfigError("The pool is still running. Call close() or terminate() first.")
        for submit_the_rest in list(client.unread.values()):
            submit_the_rest()
        _wait_until_gone(client)
        self._wait_for_callbacks()

    def terminate(self) -> None:
        """Cancel what is unfinished, and end the workers now."""
        client = self._client()
        self._is_closed = True
        self._finalizer.detach()
        _terminate(client)

    def __enter__(self: P) -> P:
        self._require_open()
        return self

    def __exit__(self, *_: object) -> None:
        self.terminate()

    def __reduce__(self) -> str:
        raise TypeError("a Pool stays in the process that made it, and tasks cannot use it")

    def _work(self, fn: Any, style: CallStyle, options: Mapping[str, Any], **more: Any) -> Work:
        self._require_open()
        return super()._work(fn, style, options, **more)

    def _require_open(self) -> None:
        if self._is_closed:
            raise ConfigError("The pool has been closed, and is not running. Make a new Pool().")


_clients: dict[Client, int] = {}
"""Those whose jobs may still run, each with the process that made it."""
_defaults: dict[int, Pool] = {}
_making_default = threading.Lock()


def default_client() -> Client:
    """Of the `Pool()` behind `pool`. One that has died is replaced at the next call."""
    with _making_default:
        default = _defaults.get(os.getpid())
        if default is None or default._connected.ending:
            default = _defaults[os.getpid()] = Pool()
        return default._connected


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


def _start(most: int | None, where: hosts_module.Hosts, settings: Settings) -> Client:
    def request(socket_path: str) -> LaunchRequest:
        return LaunchRequest(
            os.getpid(),
            socket_path,
            list(sys.argv) if any(sys.argv) else ["python"],
            settings,
            allowed_cores(),
            where.nodes,
            where.salloc_options,
            most,
            where.cpu_workers,
            notebook.is_active(),
        )

    if settings.debug:
        client = Client(functools.partial(debugging.connect, settings))
    else:
        client = Client(functools.partial(SocketConnection, request), DeferringLock())
    _clients[client] = os.getpid()
    try:
        _ = client.welcome
    except BaseException:
        _terminate(client)
        raise
    return client


def _in_own_process(pid: int, client: Client) -> Client:
    if os.getpid() != pid:
        raise ConfigError("A forked child cannot use its parent's Pool. Make a new one there.")
    return client


def _close(client: Client, applier: Applier) -> None:
    applier.close()
    client.close_when_done()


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
