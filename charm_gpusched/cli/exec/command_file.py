"""Reads a file of shell commands, one a line, as people save it."""

import io
import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...base.errors import ConfigError
from ...base.text import printable
from ...base.text_files import as_text
from .shell import as_bytes, find_shell

_QUOTED_OR_COMMENT = re.compile(
    r"""\\\S|(?<=\S)\\\s|'[^']*'|"(?:\\.|[^"\\])*"|(?P<comment>\s#.*)"""
)
_BACKSLASH_AT_END = re.compile(r"(?<!\\)(\\\\)*\\$")
_OPERATOR_AT_END = re.compile(r"(?<!\\)(&&|\|&?)$")
_IN_BACKGROUND = re.compile(r"\s*(?<![\\&|<>])&$")
_IS_LEFT_RUNNING = re.compile(r"(?<![\\&|<>])&\s*((disown|echo)\b[^;&|]*;?\s*)+$")
_MAY_SPAN_LINES = re.compile(
    r"""['"`]|<<|(?<![^\s;&|()])"""
    r"(for|while|until|do|done|if|then|elif|else|fi|case|esac|[{}])(?![^\s;])"
)
_CHOOSES_A_GPU = re.compile(r"""\bCUDA_VISIBLE_DEVICES=["']?(\d|GPU-|MIG-|\$(?!\{?CUDA_VIS))""")
_VALUE_IN_BRACKETS = re.compile(r"(?<=[$=])\([^()]*\)")
_SETS_UP = re.compile(
    r"(cd|pushd|export|source|\.|set|unset|module|(conda|mamba) activate|exit)(\s[^&|]*)?"
    r"|(\w+=[^\s&|]*\s*)+"
)


class ShellCommand(NamedTuple):
    number: int
    """The number of its first line in the file."""
    text: str

    @property
    def label(self) -> str:
        return " ".join(self.text.split())


def read_commands(file: io.BufferedReader) -> Iterator[ShellCommand]:
    """Yield each command as soon as its last line has come. Raise ConfigError for a bad one."""
    for command in _joined(as_text(file)):
        if fault := _fault_of(command.text):
            raise ConfigError(f"Line {command.number} ({printable(command.label[:60])}) {fault}")
        # With a final &, it would count as a success before it had begun, and be killed.
        text, ampersands = _IN_BACKGROUND.subn("", _without_comment(command.text))
        yield command._replace(text=text) if ampersands else command


def _joined(lines: Iterable[str]) -> Iterator[ShellCommand]:
    """Join lines that end in a backslash or an operator, and skip blank lines and comments."""
    start, text, after_backslash = 0, "", False
    for number, line in enumerate(lines, 1):
        line = line.lstrip("\ufeff").rstrip()  # Files joined with `cat` have a BOM each.
        if not line or line.lstrip().startswith("#"):
            goes_on = not after_backslash or line.endswith("\\")
        else:
            start, code = start if text else number, _without_comment(text + line)
            after_backslash = bool(_BACKSLASH_AT_END.search(code))
            goes_on = after_backslash or bool(_OPERATOR_AT_END.search(code))
            text = code[:-1] if after_backslash else f"{code} " if goes_on else text + line
        if not goes_on:
            if text.strip():
                yield ShellCommand(start, text.strip())
            text, after_backslash = "", False
    if text.strip():
        yield ShellCommand(start, text.strip())


def _fault_of(text: str) -> str | None:
    """Explain why the command would not do what its author meant, or return None."""
    if "\0" in text:
        return "is not text. Save the commands as plain text in UTF-8."
    code = _without_comment(text)
    bare = _QUOTED_OR_COMMENT.sub("_", code)
    if "\x1b[" in bare:
        return "holds a terminal's colour codes. Write the commands without colours."
    if _CHOOSES_A_GPU.search(code):
        return "would run on another GPU than it is given. Leave CUDA_VISIBLE_DEVICES out."
    if _IS_LEFT_RUNNING.search(bare) and not re.search(r"\bwait\b", bare):
        return (
            "would count as done while its work is still in the background, where it is then "
            "killed. Leave out the & and what follows it."
        )
    if _only_sets_up(bare):
        return (
            "would have no effect on the other lines, as each has its own shell. Run it before "
            "`exec`, or join it to a command with &&."
        )
    # The shell is asked only in case of doubt, since that takes a process for each line.
    is_doubtful = _MAY_SPAN_LINES.search(bare) or bare.count("(") != bare.count(")")
    if is_doubtful and (complaint := _syntax_error(text)):
        return (
            f"is not a whole command: {printable(complaint)}. Each line runs on its own. Put a "
            "loop or a quoted text on one line, or have a script print commands into `exec -`."
        )
    return None


def _only_sets_up(bare: str) -> bool:
    parts = re.split(r";|&&|\|\|", _VALUE_IN_BRACKETS.sub("_", bare).rstrip("; "))
    return not bare.startswith("exit") and all(_SETS_UP.fullmatch(part.strip()) for part in parts)


def _syntax_error(text: str) -> str:
    check = subprocess.run([find_shell(), "-n"], input=as_bytes(text), capture_output=True)
    complaint = re.search(r": (?:line )?\d+: (.*)", os.fsdecode(check.stderr))
    return complaint[1] if complaint else ""


def _without_comment(line: str) -> str:
    comments = (found for found in _QUOTED_OR_COMMENT.finditer(line) if found["comment"])
    return line[: next((comment.start() for comment in comments), None)].rstrip()
