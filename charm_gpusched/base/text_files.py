"""Reads the small files that people write by hand."""

from pathlib import Path

from .errors import ConfigError
from .text import format_size, printable


def read_text(path: Path, kind: str, most_bytes: int, longest_line: int) -> str:
    name = printable(str(path))
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise ConfigError(f"{name} cannot be read: {error.strerror}.") from None
    if len(data) > most_bytes:
        raise ConfigError(f"{name} is not a {kind}: it is longer than {format_size(most_bytes)}.")
    utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    text = data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")
    for number, line in enumerate(text.splitlines(), 1):
        if len(line) > longest_line:
            raise ConfigError(
                f"{name} is not a {kind}: line {number} has over {longest_line:,} characters."
            )
    return text
