"""Decides which commands a checkpoint has done already.

Only a command's run tells which files it names. So each success is saved as a note of all that
the command depended on, and it counts for as long as none of that has changed.
"""

import functools
import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...base.notices import say
from ...base.text import printable
from ...checkpoint.reading import read_checkpoint
from .bash import as_bytes
from .named_files import digest_of
from .script import ShellCommand

VERSION = "1"
"""The fixed `checkpoint_version`, so that an upgrade runs no finished command again."""
_BEFORE_WAIT = "what came before its `wait`"

Note = dict[str, Any]
"""A command's `text`, `label` and digests of its `uses`. Its task adds `files` and `ended`."""


class Successes:
    """The notes in one checkpoint. Each excuses one command of this run."""

    def __init__(self, directory: str) -> None:
        self.count = 0
        self._read = functools.partial(
            read_checkpoint, directory, function="command", version=VERSION
        )
        has_results = any(Path(directory, "command", VERSION).expanduser().glob("*.results"))
        saved: list[Note | None] = self._read() if has_results else []
        self._has_bare_results = None in saved
        self._bare_asked: Counter[str] = Counter()
        notes = sorted(filter(None, saved), key=lambda note: note["ended"])
        self._latest = {note["label"]: note for note in notes}
        self._unused: defaultdict[str, list[Note]] = defaultdict(list)
        for note in reversed(notes):
            self._unused[_identity(note)].append(note)
        self._saved = Counter({identity: len(notes) for identity, notes in self._unused.items()})
        self._asked: Counter[str] = Counter()
        self._ended: list[float] = []
        self._before_wait = ""
        self._digest_of = functools.cache(digest_of)
        self._said: set[str] = set()

    def missing(self, commands: Sequence[ShellCommand]) -> Iterator[tuple[ShellCommand, Note]]:
        """Yield the commands that must run, each with the note that its success is to complete."""
        has_bare_result = self._bare_results(commands)
        for index, command in enumerate(commands):
            if index in has_bare_result and not command.script.definitions:
                self.count += 1
                continue
            uses = {**command.uses, _BEFORE_WAIT: self._before_wait}
            uses = {name: _digest(code) for name, code in uses.items()}
            note: Note = {"text": command.line.joined, "label": command.label, "uses": uses}
            unused = self._unused[identity := _identity(note)]
            if valid := next((old for old in unused if not self._changed_files(old)), None):
                unused.remove(valid)
                self.add(valid)
                self.count += 1
                continue
            self._say_why(note, command.line.number)
            self._asked[identity] += 1
            # This makes the item a new one to the pool, which would restore an outdated note.
            yield command, {**note, "turn": (self._saved[identity], self._asked[identity])}

    def add(self, note: Note) -> None:
        self._ended.append(note["ended"])

    def pass_wait(self) -> None:
        """Make the later commands depend on the successes so far, whose output they may read."""
        self._before_wait = str(sorted(self._ended))
        self._digest_of.cache_clear()

    def _changed_files(self, note: Note) -> list[str]:
        return [path for path, digest in note["files"].items() if digest != self._digest_of(path)]

    def _say_why(self, note: Note, line: int) -> None:
        old = self._latest.get(note["label"], {**note, "files": {}})
        changed = {name for name, _ in old["uses"].items() ^ note["uses"].items()}
        for name in sorted(changed.union(self._changed_files(old)) - self._said):
            self._said.add(name)
            if name == _BEFORE_WAIT:
                why = "a command before its `wait` ran again, or was added or removed"
                say(f"Line {line} runs again, because {why}.")
            else:
                say(f"Commands that depend on {printable(name)} run again, because it has changed.")

    def _bare_results(self, commands: Sequence[ShellCommand]) -> set[int]:
        """Return the indices of the commands that release 0.2.0 has saved, by their text alone."""
        if not self._has_bare_results:
            return set()
        texts = [command.line.joined for command in commands]
        earlier = [text for text in set(texts) for _ in range(self._bare_asked[text])]
        self._bare_asked.update(texts)
        return {index - len(earlier) for index in self._read(earlier + texts)}


def _digest(text: str) -> str:
    return hashlib.sha256(as_bytes(text)).hexdigest()[:16]


def _identity(note: Note) -> str:
    return str((note["text"], sorted(note["uses"].items())))
