"""Hands what tasks log to the caller's handlers.

A runner's loggers get the caller's levels, and a forwarder wherever the caller's have handlers. So
a record takes the same way up through the loggers as it would have in the caller.
"""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from .snapshot import LoggerState, Surroundings

_SIMPLE = frozenset({str, int, float, bool, type(None)})
_LONGEST_MESSAGE = 1 << 20


class LogEntry(NamedTuple):
    logger: str
    """The one whose handlers are to have it."""
    done: tuple[str, ...]
    """The classes of those handlers that the runner has too, as when a library adds one."""
    record: dict[str, Any]
    attempt: tuple[str, int] | None = None
    """The task and the attempt that were running."""


def read_loggers() -> tuple[LoggerState, ...]:
    """In the caller. A logger of a library's own class is left to that library to make."""
    named = list(logging.root.manager.loggerDict.values())
    loggers = [
        logger
        for logger in named
        if type(logger) is logging.Logger
        and (logger.level or logger.handlers or not logger.propagate)
    ]
    root = logging.root
    if root.handlers or root.level != logging.WARNING:
        loggers.append(root)
    return tuple(
        LoggerState("" if each is root else each.name, each.level, each.propagate, _kinds(each))
        for each in loggers
    )


def handle(entry: LogEntry) -> None:
    """In the caller."""
    record = logging.makeLogRecord(entry.record)
    source = logging.getLogger(record.name)
    if not source.disabled and source.filter(record):
        for handler in list(logging.getLogger(entry.logger).handlers):
            if record.levelno >= handler.level and type(handler).__name__ not in entry.done:
                handler.handle(record)


def as_line(entry: LogEntry) -> str:
    """For the task's own log, which cannot have the format of the caller's handlers."""
    level, name, text, trace = map(entry.record.get, ("levelname", "name", "msg", "exc_text"))
    return f"{level}:{name}:{text}\n" + (f"{trace}\n" if trace else "")


def _kinds(logger: logging.Logger) -> tuple[str, ...]:
    kinds = map(type, logger.handlers)
    return tuple(k.__name__ for k in kinds if k is not logging.NullHandler and k is not _Forwarder)


class RunnerLogging:
    def __init__(self, send: Callable[[LogEntry], None]) -> None:
        """Call when the script's top level has run. If that has set logging up, it stays so."""
        self._send = send
        self._is_own = bool(_kinds(logging.root))
        self._followed: object = (), 0
        self._undo: list[tuple[logging.Logger, int, bool, logging.Handler]] = []
        self._own_disabled_level = logging.root.manager.disable

    def follow(self, caller: Surroundings) -> None:
        wanted = caller.loggers, caller.disabled_level
        if self._is_own or wanted == self._followed:
            return
        self._followed = wanted
        while self._undo:
            logger, level, propagate, handler = self._undo.pop()
            logger.level, logger.propagate = level, propagate
            logger.removeHandler(handler)
        for state in caller.loggers:
            logger, forwarder = logging.getLogger(state.name), _Forwarder(state, self._send)
            self._undo.append((logger, logger.level, logger.propagate, forwarder))
            logger.level, logger.propagate = state.level, state.propagate
            if state.handlers:
                logger.addHandler(forwarder)
        # This also makes every logger look at the levels anew.
        logging.disable(caller.disabled_level or self._own_disabled_level)


class _Forwarder(logging.Handler):
    def __init__(self, state: LoggerState, send: Callable[[LogEntry], None]) -> None:
        super().__init__()
        self._state = state
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        name = self._state.name
        done = _kinds(logging.getLogger(name)) if name else ()
        if not set(done).issuperset(self._state.handlers):
            try:
                self._send(LogEntry(name, done, _as_simple_values(record)))
            except Exception:
                self.handleError(record)


def _as_simple_values(record: logging.LogRecord) -> dict[str, Any]:
    """So that no class of the user's need be loaded on the way."""
    fields = vars(record) | {"msg": record.getMessage()[:_LONGEST_MESSAGE], "args": None}
    if record.exc_info and not record.exc_text:
        fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
    fields["exc_info"] = None
    return {name: v if type(v) in _SIMPLE else str(v) for name, v in fields.items()}
