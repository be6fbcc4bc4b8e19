"""Recognizes chores: lines such as `rm -r out`, which only handle files for the lines around them.

Run beside those lines, a chore would delete their output or change their settings.
"""

from collections.abc import Iterator

from tree_sitter import Node

from . import syntax
from .syntax import Effect, Functions

_FILE_TOOLS = {
    *("rm", "rmdir", "cp", "mv", "ln", "touch", "chmod", "tar", "zip", "unzip", "gzip", "gunzip"),
    *("cat", "head", "tail", "grep", "sed", "awk", "sort", "cut", "wc", "ls", "envsubst", "yq"),
    *("rsync", "scp", "wget", "curl", "git", "pip", "pip3"),
}
_PRINTERS = {"tee", "date"}
_REPLACING = {">", ">|", "&>"}
_APPENDING = {">>", "&>>"}


def is_chore(text: str, functions: Functions, follows_chore: bool) -> bool:
    """Return True if a command handles files and does nothing else.

    To append a text, as to a log, is a chore only after another, which may have begun that file.
    """
    if runs_other_program(text, functions):
        return False
    operators = _REPLACING | _APPENDING if follows_chore else _REPLACING
    return any(
        (node.type == "command" and syntax.words(node)[0] in _FILE_TOOLS)
        or (syntax.writes_file(node) and any(part.type in operators for part in node.children))
        for node in _steps(text, functions)
    )


def runs_other_program(text: str, functions: Functions) -> bool:
    """Return True if a command does more than to test, print and handle files."""
    return syntax.GPU_LIST in text or any(
        Effect.WORK in syntax.effects_of_command(node, {})
        for node in _steps(text, functions)
        if node.type == "command" and syntax.words(node)[0] not in _FILE_TOOLS | _PRINTERS
    )


def naming_its_files(text: str) -> str:
    """Make a chore name the files that it has redirected to, which bash's trace leaves out."""
    names = [node.children[-1] for node in syntax.steps(text) if syntax.writes_file(node)]
    words = " ".join(text[name.start_byte : name.end_byte] for name in names)
    return f"{text}\n(exit $?) && : {words}"


def without_failing_if_needless(text: str) -> str:
    """Make a line such as `[ -d out ] && rm -r out` succeed where its test says no."""
    statements = [node for node in syntax.parse(text).named_children if node.type != "comment"]
    steps = list(syntax.steps(text))
    test = next((node for node in steps if node.type in ("command", "test_command")), None)
    if not test or statements[1:] or any(node.type in ("||", ";") for node in steps):
        return text
    is_test = syntax.effects(syntax.text_of(test), {}) == [Effect.TEST]
    if not (is_test and test.next_sibling and test.next_sibling.type == "&&"):
        return text
    return f"{text[: test.end_byte]} || exit 0{text[test.end_byte :]}"


def _steps(text: str, functions: Functions) -> Iterator[Node]:
    """Yield the steps of a text, with those of a function in place of its call."""
    for node in syntax.steps(text):
        if node.type == "subshell":
            yield from _steps(syntax.text_of(node)[1:-1], functions)
        elif node.type == "command" and (name := syntax.words(node)[0]) in functions:
            yield from _steps(functions[name], {n: f for n, f in functions.items() if n != name})
        else:
            yield node
