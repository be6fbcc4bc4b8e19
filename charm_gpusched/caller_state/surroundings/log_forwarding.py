"""Hands what tasks log to the caller's handlers.

A runner's loggers get the caller's levels, and a forwarder wherever the caller's have handlers. So
a record takes the same way up through the loggers as it would have in the caller.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import loguru_forwarding

_SIMPLE = frozenset({str, int, float, bool, type(None)})
_LONGEST_MESSAGE = 1 << 20

LoggerState = tuple[str, int, bool, tuple[str, ...]]
"""A logger's name, level, `propagate`, and the class names of its handlers."""


class LogEntry(NamedTuple):
    """A log record on its way from a task to the caller."""

    logger: str
    """The name of the logger whose handlers are to get the record."""
    done: tuple[str, ...]
    """The class names of the handlers that the runner has too, and has already called."""
    record: dict[str, Any]
    attempt: tuple[str, int] | None = None
    """The task and the attempt that were running."""


def read_loggers() -> list[LoggerState]:
    """Return the caller's configured loggers, except those of a library's own class."""
    root, plain = logging.root, logging.Logger
    states = [
        (each.name, each.level, each.propagate, _handler_classes(each))
        for each in list(root.manager.loggerDict.values())
        if type(each) is plain and (each.level or each.handlers or not each.propagate)
    ]
    if root.handlers or root.level != logging.WARNING:
        states.append(("", root.level, True, _handler_classes(root)))
    return states


def handle(entry: LogEntry) -> None:
    """Pass a task's record to the caller's handlers."""
    if entry.logger == loguru_forwarding.LOGGER:
        loguru_forwarding.handle(entry.record)
        return
    record = logging.makeLogRecord(entry.record)
    source = logging.getLogger(record.name)
    if not source.disabled and source.filter(record):
        for handler in list(logging.getLogger(entry.logger).handlers):
            if record.levelno >= handler.level and type(handler).__name__ not in entry.done:
                handler.handle(record)


def as_line(entry: LogEntry) -> str:
    """Format a record for the task's own log, where the caller's formatters are not at hand."""
    level, name, text, trace = map(entry.record.get, ("levelname", "name", "msg", "exc_text"))
    return f"{level}:{name}:{text}\n" + (f"{trace}\n" if trace else "")


def _handler_classes(logger: logging.Logger) -> tuple[str, ...]:
    kinds = map(type, logger.handlers)
    return tuple(k.__name__ for k in kinds if k is not logging.NullHandler and k is not _Forwarder)


class RunnerLogging:
    """Configures a runner's loggers like the caller's, unless the top level has set logging up."""

    def __init__(self, send: Callable[[LogEntry], None]) -> None:
        self._send = send
        self._is_own = bool(_handler_classes(logging.root))
        self._followed: object = [], 0
        self._undo: list[tuple[logging.Logger, int, bool, logging.Handler]] = []
        self._own_disabled_level = logging.root.manager.disable

    def follow(self, loggers: Sequence[LoggerState], disabled_level: int) -> None:
        wanted = list(loggers), disabled_level
        if self._is_own or wanted == self._followed:
            return
        self._followed = wanted
        while self._undo:
            logger, level, propagate, handler = self._undo.pop()
            logger.level, logger.propagate = level, propagate
            logger.removeHandler(handler)
        for name, level, propagate, handlers in loggers:
            logger, forwarder = logging.getLogger(name), _Forwarder(name, handlers, self._send)
            self._undo.append((logger, logger.level, logger.propagate, forwarder))
            logger.level, logger.propagate = level, propagate
            if handlers:
                logger.addHandler(forwarder)
        # This also makes every logger look at the levels anew.
        logging.disable(disabled_level or self._own_disabled_level)


class _Forwarder(logging.Handler):
    """Stands in for the handlers of one of the caller's loggers."""

    def __init__(
        self, logger: str, handlers: Sequence[str], send: Callable[[LogEntry], None]
    ) -> None:
        super().__init__()
        self._logger, self._callers_handlers = logger, handlers
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        name = self._logger
        done = _handler_classes(logging.getLogger(name)) if name else ()
        if not set(done).issuperset(self._callers_handlers):
            try:
                self._send(LogEntry(name, done, _as_simple_values(record)))
            except Exception:
                self.handleError(record)


def _as_simple_values(record: logging.LogRecord) -> dict[str, Any]:
    """Turn a record into text and numbers, so that no class of the user's is loaded on the way."""
    fields = vars(record) | {"msg": record.getMessage()[:_LONGEST_MESSAGE], "args": None}
    if record.exc_info and not record.exc_text:
        fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
    fields["exc_info"] = None
    return {name: v if type(v) in _SIMPLE else str(v) for name, v in fields.items()}
