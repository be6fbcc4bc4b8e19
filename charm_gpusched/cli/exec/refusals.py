"""Refuses the lines of a command file that would not do what they seem to."""

import unicodedata

from tree_sitter import Node

from . import syntax
from .lines import Line, inner_lines
from .syntax import GPU_LIST, Effect

_LOOK_ALIKES = "\u2018\u2019\u201c\u201d\u2013\u2014\u2212"
"""The quotes and dashes that word processors and web pages put in place of the shell's."""
_QUOTED = {"string", "string_content", "raw_string", "ansi_c_string", "comment"}
_QUOTED |= {"heredoc_body", "heredoc_content"}
_HANDING_OVER = {"tmux", "screen", "sbatch", "qsub", "bsub", "tsp", "pueue", "at", "batch"}
_HANDING_OVER |= {"systemd-run"}
_DETACHING = {"--detach", "-dit", "-itd", "-dt", "-td"}
_FIRST_OPTIONS = 4
"""A later `-d` may be an option of the program in the container."""
_STEPS = "command", "variable_assignment"


class LineChecker:
    """Checks a file's lines in their order, without running any."""

    def __init__(self) -> None:
        self._set_by_commands: dict[str, int] = {}
        """The variables that have a value only in one command, each with that one's number."""
        self._functions: dict[str, str] = {}

    def check(self, line: Line) -> None:
        if fault := _fault_of_text(line):
            raise line.refusal(fault)
        inner = inner_lines(line, self._functions)
        if not inner and (fault := fault_of(line.text, self._functions)):
            raise line.refusal(fault)
        self._check_reads(line, inner[0].start if inner else len(line.text))
        root = syntax.parse(line.text)
        is_set_up = inner or syntax.sets_up(syntax.effects(line.text, self._functions))
        for name in syntax.assigned(root):
            if is_set_up:
                self._set_by_commands.pop(name, None)
            else:
                self._set_by_commands[name] = line.number
        self._functions.update(syntax.functions_in(line.text) if is_set_up else {})
        is_loop = inner and line.text.startswith(("for", "while", "until"))
        for each in inner * 2 if is_loop else inner:  # Its end comes before its next beginning.
            self.check(each.line)

    def _check_reads(self, line: Line, end: int) -> None:
        """Refuse a line that reads what another has kept to itself, up to the offset `end`."""
        text, seen = line.text, set()
        first_step = min(
            (node.end_byte for node in syntax.steps(text) if node.type.endswith(_STEPS)), default=0
        )
        for node in syntax.nodes(text):
            name = syntax.text_of(node) if node.type.endswith("variable_name") else ""
            if not name or name in seen or node.start_byte >= end:
                continue
            seen.add(name)
            if name in "?!" and node.end_byte <= first_step:
                raise line.refusal(
                    f"asks for ${name} of the line before it, which runs in another shell. Join "
                    "the two on one line. To wait for all lines before it, write `wait`."
                )
            if name in self._set_by_commands and not _is_set_anew(node):
                raise line.refusal(
                    f"reads ${name}, which line {self._set_by_commands[name]} sets only for its "
                    "own command. Set it on a line of its own."
                )


def is_plain_command(line: Line) -> bool:
    """Return True if a line, even a broken one, is nothing on which the next lines could depend."""
    effects = syntax.effects(line.text, {})
    is_one_row = "\n" not in line.text.replace("\\\n", "")
    is_opening = line.text.startswith(("for ", "while ", "until ", "if ", "case ", "wait"))
    return is_one_row and not is_opening and effects[-1:] in ([Effect.WORK], [Effect.PRINT])


def fault_of(text: str, functions: syntax.Functions) -> str | None:
    """Explain why a line would not do what its author meant, or return None."""
    code, commands = syntax.without_comments(text), syntax.commands(text)
    if _chooses_gpu(code):
        return f"would run on another GPU than it is given. Leave {GPU_LIST} out."
    for place, (name, *arguments) in enumerate(commands):
        detaches = "-d" in arguments[:_FIRST_OPTIONS] or _DETACHING.intersection(arguments)
        is_spooler = name == "ts" and place == 0  # After a pipe, `ts` only adds the time.
        if name in _HANDING_OVER or is_spooler or (name in ("docker", "podman") and detaches):
            return (
                f"hands its work to a server of {name}, where it would have neither its GPU nor an "
                "exit status. Give the command itself, in the foreground."
            )
    if ["exec"] in commands and len(commands) == 1:
        return "would not redirect the other lines. Redirect `charm-gpusched exec` itself."
    effects = syntax.effects(text, functions)
    has_jobs = any(node.type == "&" for node in syntax.nodes(text))
    waits = [words for words in commands if words[0] == "wait"]
    if waits and not has_jobs and (Effect.WORK in effects or waits != [["wait"]] * len(waits)):
        return "would not wait for the lines before it. Write a plain `wait` on a line of its own."
    lasting = [effect for effect in effects if effect in (Effect.WORK, Effect.LOAD)]
    if Effect.WORK in lasting and lasting[-1] is Effect.LOAD:
        return (
            "runs a program, so the environment that it then sets up would not reach the other "
            "lines. Set that up on a line of its own, after a `wait` if the program must be first."
        )
    names = [syntax.words(node)[0] for node in syntax.steps(text) if node.type == "command"]
    if Effect.WORK in effects and names[-1:] == ["cd"] and names.count("cd") == 1:
        return "runs a program, so its `cd` would not reach the other lines. Move it to its own."
    if commands and commands[0][0].startswith("--"):
        return "begins with an option. End the line before it with a backslash."
    return None


def _is_set_anew(name: Node) -> bool:
    """Return True if a variable is given a value here that does not depend on its old one."""
    if not name.parent or not name.next_sibling or name.next_sibling.type not in ("=", ":=", "in"):
        return False
    value = name.parent.child_by_field_name("value")
    return not value or all(part.text != name.text for part in syntax.walk(value))


def _chooses_gpu(code: str) -> bool:
    values = (rest.lstrip("\\\"'") for rest in code.split(f"{GPU_LIST}=")[1:])
    return f"unset {GPU_LIST}" in code or any(
        value.startswith((*"0123456789$`", "GPU-", "MIG-")) and GPU_LIST not in value[:22]
        for value in values
    )


def _fault_of_text(line: Line) -> str | None:
    if "\0" in line.text:
        return "is not text. Save the commands as plain text in UTF-8."
    root = syntax.parse(line.text)
    is_plain = line.text.isascii() and "\x1b[" not in line.text
    for offset, character in enumerate("" if is_plain else line.text):
        is_invisible = character > "~" and unicodedata.category(character) in ("Zs", "Cf")
        if is_invisible or character in _LOOK_ALIKES or character == "\x1b":
            node = root.descendant_for_byte_range(offset, offset + 1)
            if node and node.type not in _QUOTED:
                name = unicodedata.name(character, "terminal's colour code").lower()
                row = line.number + line.text.count("\n", 0, offset)
                raise line._replace(number=row).refusal(
                    f"holds a {name} (U+{ord(character):04X}), which the shell takes for a letter. "
                    "Type that place again, or put it in quotes if it is meant."
                )
    if line.syntax_error:
        return f"is not a whole command: {line.syntax_error}."
    return None
