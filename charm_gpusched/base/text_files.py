"""Reads the text files that people write by hand."""

import io
import json
import re
from pathlib import Path

from .errors import ConfigError
from .text import format_size, printable, shortened

_QUOTED_OR_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|(?<!\S)#.*""")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def as_text(file: io.BufferedReader) -> io.TextIOWrapper:
    """Decode a file or pipe that is in UTF-8 or UTF-16, with or without a byte order mark.

    Bytes that are not UTF-8 become surrogates, as they do in file names.
    """
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "surrogateescape")


def read_text(path: Path, kind: str, most_bytes: int, longest_line: int) -> str:
    """Read a small file in which `#` starts a comment. `kind` names it in error messages."""
    name = printable(str(path))
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise ConfigError(f"{name} cannot be read: {error.strerror}.") from None
    if len(data) > most_bytes:
        raise ConfigError(f"{name} is not a {kind}: it is longer than {format_size(most_bytes)}.")
    try:
        text = as_text(io.BufferedReader(io.BytesIO(data))).read()
    except UnicodeError:
        raise ConfigError(f"{name} is not a {kind}: save it as plain text in UTF-8.") from None
    for number, line in enumerate(text.splitlines(), 1):
        if len(line) > longest_line:
            raise ConfigError(
                f"{name} is not a {kind}: line {number} has over {longest_line:,} characters."
            )
        if _UNDECODED_BYTE.search(_QUOTED_OR_COMMENT.sub(r"\1", line)):
            shown = printable(shortened(_UNDECODED_BYTE.sub("?", line.strip())))
            raise ConfigError(
                f"{name}: line {number} is not UTF-8 ({shown}). Save the file as UTF-8."
            )
    return text
