"""Hands what tasks log through loguru to the caller's sinks, as log_forwarding.py does for logging.

loguru has no public way to read its sinks, so this file reads two attributes of its `_core`.
"""

import sys
from collections.abc import Callable
from typing import Any

from ...base.program.interpreter import after_import

LOGGER = "<loguru>"
"""The logger that a `LogEntry` names if its record is loguru's."""


def _logger() -> Any:
    return getattr(sys.modules.get("loguru"), "logger", None)


def read_level() -> int | None:
    """Return the lowest level that a sink of this process takes, or None without loguru."""
    return _logger() and min(_logger()._core.min_level, sys.maxsize)


def handle(record: dict[str, Any]) -> None:
    """Log a task's record in the caller."""
    logger = _logger().patch(lambda own: own.update(record["origin"])).bind(**record["extra"])
    try:
        level = logger.level(record["levelname"]).name
    except ValueError:  # Only the task knows it by that name.
        level = record["levelno"]
    logger.log(level, record["msg"])


class RunnerLoguru:
    """Replaces a runner's sinks with one that forwards, since the caller has the same ones."""

    def __init__(self, send: Callable[[dict[str, Any]], None]) -> None:
        self._send = send
        self._level: int | None = None
        after_import("loguru", lambda _: self.forward())

    def follow(self, level: int | None) -> None:
        if level != self._level:
            self._level = level
            self.forward()

    def forward(self) -> None:
        if self._level is not None and (logger := _logger()):
            logger.remove()
            logger.add(self._emit, level=self._level, format="{message}")

    @staticmethod
    def sinks() -> list[int]:
        return list(_logger()._core.handlers) if _logger() else []

    def _emit(self, message: Any) -> None:
        record = message.record
        extra = record["extra"].items()
        self._send(
            {
                "msg": str(message).removesuffix("\n"),  # It has the traceback too.
                "name": record["name"],
                "levelname": record["level"].name,
                "levelno": record["level"].no,
                "origin": {key: record[key] for key in ("name", "module", "function", "line")},
                "extra": {key: v if type(v) in (int, float, bool) else str(v) for key, v in extra},
            }
        )
