"""Reads sizes as people type them, and formats amounts and names for messages."""

import contextlib
import math
import re
import signal
from collections.abc import Iterable

from .errors import ConfigError

_UNITS = "KMGTP"
_SIZE = re.compile(rf"(\d+(?:\.\d*)?|\.\d+)\s*(?:([{_UNITS}])I?)?(?:B|BYTES?)?")


def parse_size(value: object, name: str) -> int:
    """Convert a number or a text to bytes. G, GB and GiB all mean 2**30, as they do to SLURM."""
    amount = math.nan
    if isinstance(value, str):
        if match := _SIZE.fullmatch(value.strip().upper()):
            amount = float(match[1]) * 1024 ** (_UNITS.index(match[2]) + 1 if match[2] else 0)
    elif not isinstance(value, bool) and hasattr(value, "__float__"):
        with contextlib.suppress(OverflowError):
            amount = float(value)
    if not 1 <= amount < math.inf:
        raise ConfigError(f"{name}={value!r} is not a size. Give bytes, or a text like '8GiB'.")
    return math.ceil(amount)


def format_size(size: float) -> str:
    """Write a number of bytes in a form that `parse_size` reads back."""
    power = max(0, min(len(_UNITS), (int(size).bit_length() - 1) // 10))
    unit = f"{_UNITS[power - 1]}iB" if power else "B"
    return f"{round(size / 1024**power, 1):g}{unit}"


def format_duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def describe_exit(code: int) -> str:
    """Say how a process ended. A negative code is a signal's number."""
    if code < 0:
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(-code, f'signal {-code}')}"
    return f"exited with code {code}"


def counted(count: int, noun: str) -> str:
    """Write a number with its noun, as in "1 GPU" and "2 GPUs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(texts: Iterable[str], most: int, unlisted: int = 0) -> list[str]:
    """Return up to `most` texts, and then one such as "and 3 more", which counts `unlisted` too."""
    listed = list(texts)
    more = len(listed[most:]) + unlisted
    return [*listed[:most], f"and {more:,} more"] if more else listed


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that names the known word nearest to a misspelt one."""
    import difflib  # Only now, since every runner imports this file.

    choices = sorted(known)
    by_lower_case = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(word.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    return f"Choose from: {', '.join(choices)}."


def shortened(text: str, most: int = 80) -> str:
    """Cut the middle out of a long text, as commands and paths often differ only at the end."""
    if len(text) <= most:
        return text
    half = (most - 3) // 2
    return f"{text[:half]}...{text[-half:]}"


def printable(text: str) -> str:
    """Escape control characters and line ends, so that a terminal only shows the text."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
