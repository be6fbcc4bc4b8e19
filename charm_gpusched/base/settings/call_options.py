"""The options of a call that the scheduler acts on. Each is declared once, with its check."""

from dataclasses import dataclass

from . import checks
from .checks import declare, flag_from_text, number_from_text, seconds_from_text

_LIMIT = checks.optional(checks.positive_count)


@dataclass(frozen=True, kw_only=True)
class CallDefaults:
    """The options of a call whose defaults a setting can change."""

    retries: int = declare(2, checks.count, number_from_text)
    timeout: float | None = declare(None, checks.optional(checks.positive), seconds_from_text)
    maxtasksperchild: int | None = declare(None, _LIMIT, number_from_text)
    max_failures: int | None = declare(None, _LIMIT, number_from_text)
    progress: bool = declare(True, checks.flag, flag_from_text)


@dataclass(frozen=True, kw_only=True)
class JobOptions(CallDefaults):
    """All the options that the scheduler gets with a job. docs/api.md explains each."""

    chunksize: int | None = declare(None, _LIMIT)
    ncores: int | None = declare(None, _LIMIT)
    isolate: bool = declare(True, checks.flag)
