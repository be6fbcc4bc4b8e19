"""Reads a command file as bash would run it, but hands out its commands instead of running them.

One bash (reader.bash) evaluates the lines that only set the shell up, and drives the loops. Each
command gets what has changed in that shell by the time that its turn comes.
"""

import contextlib
import functools
import itertools
import os
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ...base.files import working_directory
from ...base.notices import say
from ...base.processes.sessions import kill_session
from . import chores, refusals, syntax
from .bash import as_bytes, find_bash
from .lines import Line, inner_lines, statements, with_replaced
from .shell import ShellScript

_BASHS_OWN = {"_", "RANDOM", "SRANDOM", "SECONDS", "LINENO", "FUNCNAME", "PIPESTATUS", "HISTCMD"}
_BASHS_OWN |= {"SHELLOPTS", "DIRSTACK", "GROUPS", "COLUMNS", "LINES"}
_BASHS_OWN_PREFIXES = "BASH", "EPOCH", "_gpusched_"
_DEPENDED_ON = "and the lines after it depend on it. If they do not, add `|| true`."
_EXIT_SECONDS = 3
"""How long the file's trap on EXIT may take after Ctrl-C."""


class ShellCommand(NamedTuple):
    line: Line
    label: str
    script: ShellScript
    uses: dict[str, str]
    """The definitions of the file that it can see, by a description such as `$SEED`."""


class EndOfScript(Exception):
    """The file has said `exit 0`."""


class _ShellState(NamedTuple):
    """A shell's state, each part as the code that would restore it."""

    directory: str
    variables: dict[str, str]
    functions: str
    aliases: str
    options: list[str]

    @classmethod
    def of(
        cls, directory: str, variables: str, functions: str, aliases: str, options: str
    ) -> "_ShellState":
        declared = {}
        for declaration in f"\n{variables}".rstrip("\n").split("\ndeclare -")[1:]:
            name = declaration.partition(" ")[2].partition("=")[0]
            if name not in _BASHS_OWN and not name.startswith(_BASHS_OWN_PREFIXES):
                declared[name] = f"declare -{declaration}"
        return cls(directory, declared, functions, aliases, options.splitlines())


class ScriptReader(contextlib.AbstractContextManager["ScriptReader"]):
    """Goes through the lines of one file. `wait` is its barrier: True if no command has failed."""

    def __init__(
        self, name: str, start: Callable[[ShellCommand], object], wait: Callable[[], bool]
    ) -> None:
        self._name, self._start, self._wait = name, start, wait
        (its_input, replies), (questions, its_output) = os.pipe(), os.pipe()
        code = Path(__file__).with_name("reader.bash").read_text()
        self._bash = subprocess.Popen(
            [find_bash(), "-c", code, name, str(its_input), str(its_output)],
            cwd=working_directory(),
            stdin=subprocess.DEVNULL,
            stdout=2,
            pass_fds=(its_input, its_output),
            start_new_session=True,  # Many scripts end with `kill 0`.
        )
        os.close(its_input)
        os.close(its_output)
        self._replies, self._fields = open(replies, "wb"), _fields(questions)  # noqa: SIM115
        self._line = Line(0, "")
        self._inner: list[tuple[Line, bool]] = []
        self._chore: Line | None = None
        """The last command, if that was a chore."""
        self._has_begun_work = self._has_explained_chores = False
        self._receive()
        self._at_start = self._before_line = self._state

    def __exit__(self, error_type: object, *_: object) -> None:
        self._replies.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._bash.wait(_EXIT_SECONDS if error_type else None)
        kill_session(self._bash)

    def read(self, line: Line) -> None:
        """Start the commands of a line, or let it change the shell. It may raise ConfigError."""
        self._inner, self._before_line = [], self._state
        reply = self._reply_to(line, only_sets_up=False)
        while reply is not None:
            reply = reply.replace("{BASH_SOURCE", "{_gpusched_BASH_SOURCE")
            reply = reply.replace("$BASH_SOURCE", "$_gpusched_BASH_SOURCE")
            self._replies.write(as_bytes(reply) + b"\0")
            self._replies.flush()
            question, status = self._receive()
            if question == "next":
                return
            if question == "wait":
                reply = "0" if self._wait() else "1"
            elif question.isdecimal():
                reply = self._reply_to(*self._inner[int(question)]) or ""
            elif status == "0":
                raise EndOfScript
            elif question == "failed":
                raise self._line.refusal(f"has failed with status {status}, {_DEPENDED_ON}")
            else:
                raise self._line.refusal(f"has ended the script with status {status}.")

    def _reply_to(self, line: Line, only_sets_up: bool) -> str | None:
        """Return the code that the shell is to run for a line, or start it as a command."""
        self._line, functions = line, _functions_in(self._state.functions)
        effects = syntax.effects(line.text, functions)
        only_sets_up = only_sets_up or syntax.sets_up(effects)
        if inner := inner_lines(line, functions):
            first = len(self._inner)
            self._inner += [(each.line, only_sets_up) for each in inner]
            ask = '{{ _gpusched_ask {} 0 "$@"; eval "$_gpusched_reply"; }}'.format
            return with_replaced(line, inner, lambda index: ask(first + index))
        if only_sets_up:
            return "".join(_checked(text, functions) for text in statements(line))
        # The functions of a sourced file were not known when the line was checked.
        calls_function = any(words[0] in functions for words in syntax.commands(line.text))
        if calls_function and (fault := refusals.fault_of(line.text, functions)):
            raise line.refusal(fault)
        if not line.in_background and chores.is_chore(line.text, functions, bool(self._chore)):
            self._run_chore(self._command(line, functions, is_chore=True))
        else:
            self._start_work(self._command(line, functions, is_chore=False))
        return None

    def _start_work(self, command: ShellCommand) -> None:
        if self._chore and self._has_begun_work and not self._has_explained_chores:
            self._has_explained_chores = True
            say(
                f"{self._chore.title} handles files, so no command runs beside it. To keep the "
                "GPUs busy, join it to the command that it serves with `&&`, or end it with `&`."
            )
        self._start(command)
        self._chore, self._has_begun_work = None, True

    def _run_chore(self, chore: ShellCommand) -> None:
        """Run a chore as if there were a `wait` before and after it."""
        stops_at_failure = "set -o errexit" in self._state.options
        if not self._wait() and stops_at_failure:
            raise chore.line.refusal("follows a command that has failed, under `set -e`.")
        self._start(chore)
        self._chore = chore.line
        # A first `rm -r out` that failed would be tried again by a rerun, and remove the results.
        if not self._wait() and (stops_at_failure or not self._has_begun_work):
            raise chore.line.refusal(f"has failed, {_DEPENDED_ON}")

    def _command(self, line: Line, functions: syntax.Functions, is_chore: bool) -> ShellCommand:
        now, then = self._state, self._at_start
        names = sorted({name for name, _ in now.variables.items() ^ then.variables.items()})
        changed = {name: now.variables.get(name, "") for name in names}
        if changed.get(syntax.GPU_LIST, '=""').partition("=")[2] not in ('""', '"-1"'):
            raise line.refusal(
                f"would run on another GPU than it is given, as {syntax.GPU_LIST} has been set "
                "before it, perhaps by a file that is sourced. Leave that out."
            )
        definitions = [f"unset -v {name}; {code}" for name, code in changed.items()]
        if now.functions != then.functions:
            definitions += _instrumented(now.functions), "unset -f exit"
        options = [option for option in now.options if option not in then.options]
        text = line.text
        if not chores.runs_other_program(text, functions):
            text = chores.without_failing_if_needless(text)
        script = ShellScript(
            self._name,
            line.number,
            syntax.instrumented(chores.naming_its_files(text) if is_chore else text),
            now.directory,
            "\n".join([*definitions, now.aliases]).strip(),
            "\n".join(options),
            is_chore,
        )
        own_functions = dict(functions.items() - _functions_in(then.functions).items())
        uses = _used_by(line.text, changed, own_functions)
        varying = [
            code.split(" ", 2)[2].replace('"', "")
            for name, code in changed.items()
            if code and f"${name}" in uses and code != self._before_line.variables.get(name)
        ]
        uses["the directory"], uses["an alias"] = now.directory, now.aliases
        uses["$@"] = "".join(option for option in options if option.startswith("set --"))
        label = f"{line.label}  # {' '.join(varying)}" if varying else line.label
        return ShellCommand(line, label, script, uses)

    def _receive(self) -> tuple[str, str]:
        """Return the shell's next question with its status, and note its state."""
        fields = list(itertools.islice(self._fields, 7))
        if len(fields) < 7:
            return "exit", str(self._bash.wait())
        self._state = _ShellState.of(*fields[2:])
        return fields[0], fields[1]


def _checked(text: str, functions: syntax.Functions) -> str:
    """Follow a statement by a check of its status, unless a failure would only be its answer."""
    may_fail = syntax.Effect.TEST in syntax.effects(text, functions)
    return f"{text}\n{':' if may_fail else '_gpusched_check $?'}\n"


def _fields(descriptor: int) -> Iterator[str]:
    """Yield the texts that come through a pipe, each of which ends in a NUL."""
    with open(descriptor, "rb", buffering=0) as pipe:
        rest = b""
        while data := pipe.read(1 << 16):
            *whole, rest = (rest + data).split(b"\0")
            yield from (field.decode("utf-8", "surrogateescape") for field in whole)


def _used_by(text: str, variables: dict[str, str], functions: syntax.Functions) -> dict[str, str]:
    """Select the exported variables, and the variables and functions that a command names.

    So a longer list of learning rates does not change the commands that the shorter one made.
    """
    used: dict[str, str] = {}
    names, waiting = set(), [text]
    while waiting:
        names |= syntax.variables_read(code := waiting.pop())
        names |= set(variables) if "eval " in code or "${!" in code else set()
        for word in functions.keys() & {word for words in syntax.commands(code) for word in words}:
            if f"the function {word}" not in used:
                used[f"the function {word}"] = functions[word]
                waiting.append(functions[word])
    for name, code in variables.items():
        is_exported = not code or "x" in code.split(" ", 2)[1]
        if name not in ("PWD", "OLDPWD") and (is_exported or name in names):
            used[f"${name}"] = code
    return used


_functions_in = functools.lru_cache(2)(syntax.functions_in)
_instrumented = functools.lru_cache(1)(syntax.instrumented)
