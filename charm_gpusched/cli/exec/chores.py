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


def is_chore(text: str, functions: Functions, follows_chore: bool) -> bool:
    """Return True if a command handles files and does nothing else.

    To append a text, as to a log, is a chore only after another, which may have begun that file.
    """
    has_chore = False
    for node in _steps(text, functions):
        if node.type == "command":
            name = syntax.words(node)[0]
            is_work = Effect.WORK in syntax.effects_of_command(node, {})
            if is_work and name not in _FILE_TOOLS | _PRINTERS:
                return False
            has_chore |= name in _FILE_TOOLS
        elif syntax.writes_file(node):
            has_chore |= follows_chore or any(part.type in _REPLACING for part in node.children)
    return has_chore and syntax.GPU_LIST not in text


def naming_its_files(text: str) -> str:
    """Make a chore name the files that it has redirected to, which bash's trace leaves out."""
    names = [node.children[-1] for node in syntax.steps(text) if syntax.writes_file(node)]
    words = " ".join(text[name.start_byte : name.end_byte] for name in names)
    return f"{text}\n(exit $?) && : {words}"


def _steps(text: str, functions: Functions) -> Iterator[Node]:
    """Yield the steps of a text, with those of a function in place of its call."""
    for node in syntax.steps(text):
        if node.type == "subshell":
            yield from _steps(syntax.text_of(node)[1:-1], functions)
        elif node.type == "command" and (name := syntax.words(node)[0]) in functions:
            yield from _steps(functions[name], {n: f for n, f in functions.items() if n != name})
        else:
            yield node
