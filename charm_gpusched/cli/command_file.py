"""Reads a file of shell commands, one a line, as people save it."""

import io
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..core.errors import ConfigError
from ..core.text import printable

_COMMENT = re.compile(r"""(?<!\S\\)\s#[^'"`)}]*$""")
"""After the code on a line. One with a closing quote or bracket might be part of an argument."""
_BACKSLASH_AT_END = re.compile(r"(?<!\\)(\\\\)*\\$")
_OPERATOR_AT_END = re.compile(r"(?<!\\)(&&|\|&?)$")
_IN_BACKGROUND = re.compile(r"\s*(?<![\\&|<>])&$")
_INSIDE_A_BLOCK = re.compile(r"(do|done|then|elif|else|fi|esac|[{}()])(\s*$|(?<=[a-z}])[\s;])")
_ONLY_SETS_UP = re.compile(
    r"(cd|export|source|\.|set|unset|module|(conda|mamba) activate)\s[^;&|]*|\w+=\S*"
)


class Command(NamedTuple):
    number: int
    """Of its first line."""
    text: str

    @property
    def label(self) -> str:
        return " ".join(self.text.split())

    @property
    def only_sets_up(self) -> bool:
        """Whether it was probably meant to hold for the lines after it."""
        return bool(_ONLY_SETS_UP.fullmatch(self.text))


def read_commands(file: io.BufferedReader) -> Iterator[Command]:
    """Each as soon as its last line has come. Bytes that are not UTF-8 reach the shell as such."""
    is_utf16 = file.peek(2).startswith((b"\xff\xfe", b"\xfe\xff"))
    lines = io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8", "surrogateescape")
    for command in _joined(lines):
        shown = f"Line {command.number} ({printable(command.label[:60])})"
        if "\0" in command.text:
            raise ConfigError(f"{shown} is not text. Save the commands as plain text in UTF-8.")
        if _INSIDE_A_BLOCK.match(command.text):
            raise ConfigError(
                f"{shown} belongs to a block of several lines, but each line is a command of its "
                "own. Put the block on one line, or have it print its commands into `exec -`."
            )
        # It would count as a success before it had begun, and be killed.
        text, ampersands = _IN_BACKGROUND.subn("", _without_comment(command.text))
        yield command._replace(text=text) if ampersands else command


def _joined(lines: Iterable[str]) -> Iterator[Command]:
    start, text, after_backslash = 0, "", False
    for number, line in enumerate(lines, 1):
        line = line.lstrip("\ufeff").rstrip()  # Files joined with `cat` have a BOM each.
        if not line or line.lstrip().startswith("#"):
            goes_on = not after_backslash or line.endswith("\\")
        else:
            start, code = start if text else number, _without_comment(line)
            after_backslash = bool(_BACKSLASH_AT_END.search(code))
            goes_on = after_backslash or bool(_OPERATOR_AT_END.search(code))
            text += code[:-1] if after_backslash else f"{code} " if goes_on else line
        if not goes_on:
            if text.strip():
                yield Command(start, text.strip())
            text, after_backslash = "", False
    if text.strip():
        yield Command(start, text.strip())


def _without_comment(line: str) -> str:
    return _COMMENT.sub("", line).rstrip()
