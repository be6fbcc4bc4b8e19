"""Splits a file of shell commands into lines, and a loop or an `if` into the lines inside it.

Where the grammar finds a line incomplete or wrong, bash itself is asked, and has the last word.
"""

import os
import subprocess
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tree_sitter import Node

from ...base.errors import ConfigError
from ...base.text import printable, shortened
from . import syntax
from .bash import as_bytes, find_bash

_BLANKS = " \t\n"
_BLOCKS = {"for_statement", "c_style_for_statement", "while_statement"}
_BLOCKS |= {"if_statement", "case_statement"}
_CLAUSES = {"do_group", "elif_clause", "else_clause", "case_item"}
_CLOSING_WORDS = {"done", "fi", "esac", "}", "]]"}
_RESERVED_WORDS = {*_CLOSING_WORDS, "do", "then", "elif", "else"}


class Line(NamedTuple):
    """One line of the file, with those that continue it."""

    number: int
    text: str
    syntax_error: str = ""
    in_background: bool = False

    @property
    def joined(self) -> str:
        return self.text.replace("\\\n", "").replace("\n", " ")

    @property
    def label(self) -> str:
        code = syntax.without_comments(self.text) if "\n" in self.text else self.text
        return " ".join(code.replace("\\\n", "").split())

    @property
    def title(self) -> str:
        return f"Line {self.number} ({printable(shortened(self.label))})"

    def refusal(self, reason: str) -> ConfigError:
        return ConfigError(f"{self.title} {reason}")


class InnerLine(NamedTuple):
    """A line inside a block, and the part of the block's text that it takes."""

    line: Line
    start: int
    end: int


def read_lines(file: Iterable[str], is_stream: bool) -> Iterator[Line]:
    """Yield each line as soon as it is whole, or is known to be wrong."""
    gathered: list[str] = []
    closes: Callable[[str], object] = bool
    may_be_whole = False
    for number, (row, goes_on) in enumerate(_rows(file), 1):
        if not gathered:
            if _is_empty(row):
                continue
            first, may_be_whole = number, True
        gathered.append(row)
        may_be_whole = may_be_whole or bool(closes(row))
        if goes_on or not may_be_whole:
            continue
        text = "\n".join(gathered).strip(_BLANKS)
        complaint = _complaint_about(text)
        # In a stream, a stray quote would swallow every line that is still to come.
        is_stray = is_stream and "matching" in complaint and not text.endswith((" '", ' "', "("))
        if (awaited := _test_for_end(complaint)) and not (is_stray and first == number):
            closes, may_be_whole = awaited, False
        else:
            yield from _whole_lines(Line(first, text, complaint))
            gathered = []
    if text := "\n".join(gathered).strip(_BLANKS):
        yield from _whole_lines(Line(first, text, _complaint_about(text)))


def statements(line: Line) -> list[str]:
    """Split a line at its semicolons."""
    root = syntax.parse(line.text)
    parts = (node for node in root.named_children if node.type != "comment")
    return [line.text] if root.has_error else [line.text[n.start_byte : n.end_byte] for n in parts]


def inner_lines(block: Line, functions: syntax.Functions) -> list[InnerLine]:
    """Return the lines in a loop, `if` or `case` that spans several, or none if it is a command."""
    root = syntax.parse(block.text)
    node, *others = (child for child in root.named_children if child.type != "comment")
    if node.type == "redirected_statement" and node.children[-1].children[0].type in ("<", "<<<"):
        node = node.children[0]
    if others or root.has_error or node.type not in _BLOCKS:
        return []
    is_polling = node.type == "while_statement" and _is_polling(node)
    if is_polling or "\n" not in syntax.text_of(node).replace("\\\n", ""):
        return []
    inner = [each for body in _bodies(node) for each in _lines_of(body, block)]
    frame = syntax.effects(with_replaced(block, inner, lambda _: "true"), functions)
    return [] if syntax.Effect.WORK in frame else inner


def with_replaced(block: Line, inner: list[InnerLine], by: Callable[[int], str]) -> str:
    """Return a block's text, in which each inner line is replaced by a text for its position."""
    ends = [0, *(each.end for each in inner)]
    pieces = (block.text[ends[index] : each.start] + by(index) for index, each in enumerate(inner))
    return "".join(pieces) + block.text[ends[-1] :]


def _rows(file: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Yield each row of the file as its author meant it, and whether the next continues it."""
    after_backslash = goes_on = False
    for row in file:
        row = row.lstrip("\ufeff").rstrip(_BLANKS)  # Files joined with `cat` have a BOM each.
        code = syntax.without_comments(row).rstrip(_BLANKS)
        if _is_empty(row) and not after_backslash:
            yield row, goes_on
            continue
        if _is_empty(row):  # An option that is commented out would end the command.
            row = code = "\\" if row.endswith("\\") else ""
        elif (before := row.partition(" #")[0].rstrip(_BLANKS)).endswith(" \\"):
            row = code = before
        after_backslash = (len(code) - len(code.rstrip("\\"))) % 2 == 1
        is_operator = code.endswith(("&&", "|", "|&")) and not code.endswith("\\|")
        goes_on = after_backslash or is_operator
        yield row, goes_on


def _is_empty(row: str) -> bool:
    return row.lstrip(_BLANKS)[:1] in ("", "#")


def _complaint_about(text: str) -> str:
    """Return what bash says against the text, or nothing. It is asked only in case of doubt."""
    is_doubtful = any(words[0] in _RESERVED_WORDS for words in syntax.commands(text))
    if not (is_doubtful or syntax.parse(text).has_error or "<<" in text) or "\0" in text:
        return ""
    check = [find_bash(), "-n", "-O", "extglob"]
    said = subprocess.run(check, input=as_bytes(text), capture_output=True, env={}).stderr
    return os.fsdecode(said).partition("\n")[0].split(": ", 2)[-1]


def _test_for_end(complaint: str) -> Callable[[str], object] | None:
    """If bash only lacks an end, return a quick test that a row must pass to hold that end."""
    wanted = complaint.partition("`")[2].rpartition("'")[0]
    if "here-document" in complaint or ("matching" in complaint and wanted not in "'\"`"):
        return lambda row: wanted in row
    if "matching" in complaint:
        return lambda row: row.replace('\\"', "").count(wanted) % 2
    if "end of file" in complaint or "EOF" in complaint:
        return lambda row: ")" in row or _CLOSING_WORDS.intersection(row.replace(";", " ").split())
    return None


def _whole_lines(rows: Line) -> list[Line]:
    rows = rows._replace(text=rows.text.removesuffix(" \\").rstrip(_BLANKS))
    root = syntax.parse(rows.text)
    if root.has_error or rows.syntax_error or "\0" in rows.text:
        return [rows]
    return [each.line for each in _lines_of(root.children, rows)]


def _lines_of(statements: Iterable[Node], within: Line) -> Iterator[InnerLine]:
    """Group the statements that share a line. A final `&` goes, as all lines run side by side."""
    groups: list[list[Node]] = []
    for node in statements:
        gap = within.text[groups[-1][-1].end_byte : node.start_byte] if groups else "\n"
        if "\n" not in gap.replace("\\\n", ""):
            groups[-1].append(node)
        elif node.is_named and node.type != "comment":
            groups.append([node])
    for group in groups:
        code = [node for node in group if node.type != "comment"]
        start, end = group[0].start_byte, group[-1].end_byte
        is_job = code[-1].type == "&"
        text = within.text[start : code[-1].start_byte if is_job else end].rstrip(_BLANKS)
        number = within.number + group[0].start_point[0]
        line = Line(number, text, in_background=is_job or within.in_background)
        yield InnerLine(line, start, code[-1].end_byte - (code[-1].type == ";"))


def _bodies(block: Node) -> Iterator[list[Node]]:
    """Yield the statements of each branch of a block, without its conditions."""
    body: list[Node] | None = None
    clauses = [child for child in block.children if child.type in _CLAUSES]
    for child in block.children:
        if child.type in ("do", "then", "else", ")"):
            body = []
        elif body is not None and (child.is_named or child.type in ("&", ";")):
            body += [] if child in clauses else [child]
    yield body or []
    for clause in clauses:
        yield from _bodies(clause)


def _is_polling(loop: Node) -> bool:
    """Return True if a `while` loop neither reads nor counts. It may wait for the commands."""
    body = loop.children[-1]
    condition = syntax.text_of(loop)[: body.start_byte - loop.start_byte]
    return not any(word in condition for word in ("read ", *syntax.assigned(body)))
