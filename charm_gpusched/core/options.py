"""The options of a call that the scheduler acts on. Each is declared once, with its check."""

from dataclasses import dataclass

from . import values
from .values import declare, flag_from_text, number_from_text, seconds_from_text

_LIMIT = values.optional(values.positive_count)


@dataclass(frozen=True, kw_only=True)
class CallDefaults:
    """The options that are settings too."""

    retries: int = declare(2, values.count, number_from_text)
    timeout: float | None = declare(None, values.optional(values.positive), seconds_from_text)
    maxtasksperchild: int | None = declare(None, _LIMIT, number_from_text)
    max_failures: int | None = declare(None, _LIMIT, number_from_text)
    progress: bool = declare(True, values.flag, flag_from_text)


@dataclass(frozen=True, kw_only=True)
class JobOptions(CallDefaults):
    chunksize: int | None = declare(None, _LIMIT)
    ncores: int | None = declare(None, _LIMIT)
    isolate: bool = declare(True, values.flag)
