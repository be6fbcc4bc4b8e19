"""Reads charmrun's nodelists, and plain lists of host names."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ..base.errors import ConfigError
from ..base.text import printable, shortened, suggest
from ..base.text_files import read_text

_HOST = re.compile(r"(?:(\w[\w.@-]*)@)?(\w[\w.-]*)(?::\d+)?", re.ASCII)
# As charmrun splits a line: quotes keep a word together only if they start it.
_WORD = re.compile(r"""'[^']*'(?!\S)|"[^"]*"(?!\S)|\S+""")
_MOST_BYTES = 1 << 20
_LONGEST_LINE = 16_000
_MOST_WORDS = 100
_MOST_PATHFIXES = 100
_USED_OPTIONS = ("login", "nice", "pathfix", "setup", "shell")
# Counts and speeds mean nothing here, as a host's GPUs decide how many PEs it gets.
_IGNORED_OPTIONS = ("cpus", "debugger", "ext", "max_slots", "passwd", "slots", "speed", "xterm")
_OPTIONS = (*_USED_OPTIONS, *_IGNORED_OPTIONS)


@dataclass(frozen=True)
class Node:
    """A host of a nodelist, with its options."""

    name: str
    login: str | None = None
    shell: str | None = None
    """A command to use in the place of ssh."""
    setup: str | None = None
    """A shell command to run first."""
    nice: int | None = None
    pathfixes: tuple[tuple[str, str], ...] = ()
    """Pairs of a path's start here, and what stands for it on that host."""

    def path(self, here: str) -> str:
        """Translate one of our paths into this host's."""
        for ours, theirs in self.pathfixes:
            if here.startswith(ours):
                return theirs + here[len(ours) :]
        return here


def read_nodelist(path: Path, group: str | None = None) -> list[Node]:
    text = read_text(path, "nodelist", _MOST_BYTES, _LONGEST_LINE)
    try:
        return parse_nodelist(text, group)
    except ConfigError as error:
        raise ConfigError(printable(f"{path}: {shortened(str(error), 1000)}")) from None


def parse_nodelist(text: str, group: str | None = None) -> list[Node]:
    """Return the hosts of a group, each once. The default is the only group, or else `main`."""
    groups: dict[str, dict[str, Node]] = {}
    current = "main"
    everywhere = defaults = Node("")
    for number, line in enumerate(text.replace("\x1a", "").splitlines(), 1):
        words = _WORD.findall(re.sub(r"(^|\s)#.*", "", line))
        try:
            if len(words) > _MOST_WORDS:
                raise ConfigError(f"it has over {_MOST_WORDS} words. Write one host on each line.")
            keyword = words[0].lower() if words else None
            if keyword in ("group", "host") and (len(words) == 1 or words[1].startswith("+")):
                raise ConfigError(f"{words[0]!r} needs a name after it.")
            if keyword == "group":
                current, defaults = words[1], _with_options(everywhere, words[2:])
            elif keyword and keyword.startswith("+"):
                everywhere, defaults = (_with_options(n, words) for n in (everywhere, defaults))
            elif keyword:
                hosts = groups.setdefault(current, {})
                for node, options in _hosts_on_line(words, defaults):
                    key = node.name.lower()
                    hosts[key] = _with_options(hosts.get(key, node), options)
        except ConfigError as error:
            raise ConfigError(f"line {number}: {error}") from None

    if not groups:
        raise ConfigError("it names no host. Write one host name on each line.")
    chosen = group or (next(iter(groups)) if len(groups) == 1 else "main")
    if chosen not in groups:
        raise ConfigError(
            f"it has no hosts in group {chosen!r}. Give --nodegroup one of: {', '.join(groups)}."
        )
    return list(groups[chosen].values())


def _hosts_on_line(words: list[str], defaults: Node) -> Iterator[tuple[Node, list[str]]]:
    first, *options = words[1:] if words[0].lower() == "host" else words
    if options and options[0].isdigit():  # A count, as in a PBS or LSF host file.
        options = options[1:]
    for name in filter(None, first.split(",")):
        if not (match := _HOST.fullmatch(name)):
            expand = " Expand ranges with `scontrol show hostnames`." if "[" in name else ""
            raise ConfigError(f"{name!r} is not a host name.{expand}")
        yield replace(defaults, name=match[2], login=match[1] or defaults.login), options


def _with_options(node: Node, words: list[str]) -> Node:
    while words:
        word, *words = words
        name, equals, value = word.lstrip("+").partition("=")
        name = name.lower().replace("-", "_")
        if name not in _OPTIONS:
            hint = suggest(name, _OPTIONS) if word[0] == "+" else "Write one host on each line."
            raise ConfigError(f"{word!r} is not an option. {hint}")
        if equals:
            words.insert(0, value)
        count = {"pathfix": 2, "setup": max(len(words), 1)}.get(name, 1)
        values, words = words[:count], words[count:]
        if len(values) < count or values[0].startswith("++"):
            raise ConfigError(f"{word!r} lacks its value.")
        node = _with_option(node, name, values)
        if len(node.pathfixes) > _MOST_PATHFIXES:
            raise ConfigError(f"a host may have at most {_MOST_PATHFIXES} of {word!r}.")
        if name == "shell" and words and words[0].startswith("-"):
            break  # Of `++shell ssh -X`, charmrun takes `ssh` and ignores the rest of the line.
    return node


def _with_option(node: Node, name: str, values: list[str]) -> Node:
    try:
        if name != "setup":
            values = [re.sub(r"""^(['"])(.*)\1$""", r"\2", value) for value in values]
        match name:
            case "login":
                return replace(node, login=values[0])
            case "shell":
                return replace(node, shell=shlex.join(shlex.split(values[0])))
            case "nice":
                return replace(node, nice=int(values[0]))
            case "pathfix":
                return replace(node, pathfixes=(*node.pathfixes, (values[0], values[1])))
            case "setup":
                command = " ".join(values)
                unquoted = shlex.split(command)
                return replace(node, setup=unquoted[0] if len(unquoted) == 1 else command)
    except ValueError:
        raise ConfigError(f"{' '.join(values)!r} is not a value for {name}.") from None
    return node
