"""Finds the folder of a call's results, and refuses a call that has changed since they were saved.

Each function name has a folder, and in it is one folder for each version of the call.
"""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from ..base import files
from ..base.errors import CheckpointError
from ..values.identity.fingerprint import digest
from ..values.identity.own_code import stored_name
from .changes.inputs import Change
from .changes.refusal import Dependency, compare, require_acceptance
from .segments import holds_results
from .signature import SOURCE, Signature
from .syncer import Syncer

DESCRIPTION = "variant.json"
_DEPENDENCIES = "dependencies.json"
_PYTHON = "Python version"
_PYTHON_AND_SOURCE = f"{_PYTHON} (and perhaps the source)"


class Version:
    """The folder that holds the results of one version of a call."""

    def __init__(self, folder: Path, call: Signature, syncer: Syncer) -> None:
        self.folder = folder
        self.call = call
        self.tasks = folder / "tasks"
        self.id = digest(folder.parts[-2:]).hex()[:16]
        """A short name for claims, unique among the versions of all functions."""
        self._description = folder / DESCRIPTION
        self._syncer = syncer

    def exists(self) -> bool:
        # The folder itself proves nothing: a task makes it again along with its own directory.
        return os.access(self._description, os.F_OK)

    def check_exists(self) -> None:
        self._description.stat()

    def open(
        self, dependencies: Iterable[Dependency], is_busy: Callable[[], bool], rest: Sequence[Path]
    ) -> None:
        """Create the folder, or `check` the one that is there. `rest` are similar versions."""
        files.private_folder(self.folder)
        files.private_folder(self.tasks)
        call, note = self.call, files.read_note(self._description)
        known = note or {"version": self.folder.name if call.label is None else call.label}
        differences = _differences(call, known) if call.label is None else []
        self.check(dependencies, is_busy, differences, rest)
        if note is None or differences:
            # After an accepted change the folder keeps its name, as results may hold paths in it.
            known |= {"fingerprint": call.fingerprint} if differences else {}
            self.write(self._description, known | {"parts": call.parts, _PYTHON: _python()})

    def check(
        self,
        dependencies: Iterable[Dependency],
        is_busy: Callable[[], bool],
        differences: Sequence[Change] = (),
        rest: Sequence[Path] = (),
    ) -> None:
        """Refuse a change if results exist or are coming. Record what is new or accepted."""
        if not (dependencies := list(dependencies)) and not differences:
            return
        recorded = self._recorded()
        changes, news = compare(dependencies, recorded, bool(self.call.former))
        if (changes or differences) and (_holds_work(self.folder) or is_busy()):
            whose = f" of {self.call.name}" if differences else f", which {self.call.name} uses,"
            why = next((each.why for each in dependencies if each.why and changes), "")
            require_acceptance([*differences, *changes], whose, self.folder, why, rest)
        if news:
            self.write(self.folder / _DEPENDENCIES, recorded | news)

    def _recorded(self) -> dict[str, Any]:
        # Format 1 has a file for each class.
        notes = {p.name: files.read_note(p) for p in self.folder.glob("classes/[!.]*")}
        classes = {f"class {name}": note.get("digest") for name, note in notes.items() if note}
        return classes | (files.read_note(self.folder / _DEPENDENCIES) or {})

    def write(self, path: Path, note: object) -> None:
        files.write_json(path, note)
        self._syncer.add(path)


class Versions:
    """Opens the versions in one directory for one run. One thread at a time may use it."""

    def __init__(
        self, directory: Path, run_id: str, syncer: Syncer, notify: Callable[[str], object]
    ) -> None:
        self._directory = directory
        self._run = _file_name(run_id)
        self._syncer = syncer
        self._notify = notify
        self._unchecked: dict[Path, list[Path]] = {}
        """For each function's folder, the versions that may still be unused. Listed only once."""

    def open(
        self, call: Signature, dependencies: Iterable[Dependency], is_busy: Callable[[Path], bool]
    ) -> Version:
        """Open or create the call's version.

        A call without one is taken for a changed call if the function has a version with results
        that this run has not opened. A label overrides that.
        """
        family = files.private_folder(self._directory / family_name(call.name))
        named = [family / _file_name(each.version) for each in (call, *call.former)]
        alias = family / f".{named[0].name}"
        known = [family / note["folder"], *named] if (note := files.read_note(alias)) else named
        folder, rest = next((each for each in known if (each / DESCRIPTION).exists()), None), []
        if folder is None and self._has_unused(family):
            if call.label is not None:
                self._notify(
                    f"{_option(call.version)} is new for {call.name}, so it starts afresh. "
                    f"The results of other versions stay in {family}."
                )
            elif others := list(filter(self._is_unused, files.published(family))):
                folder, *rest = _nearest_first(call, others)
        version = Version(folder or named[0], call, self._syncer)
        version.open(dependencies, lambda: is_busy(version.folder), rest)
        self._note_use(version.folder, call)
        if version.folder not in known:
            files.write_json(alias, {"folder": version.folder.name})
        return version

    def _note_use(self, folder: Path, call: Signature) -> None:
        """Record that this run has opened the version. Only this run cares, so it is not synced."""
        path = files.private_folder(folder / "runs") / self._run
        note, noted = {"digest": call.fingerprint}, files.read_note(path)
        if noted is None:
            files.write_json(path, note)
        elif noted != note:
            raise CheckpointError(
                f"This run has already used {_option(call.version)} for a {call.name} with other "
                "code or arguments, and their results would be mixed up. Give each its own label."
            )

    def _has_unused(self, family: Path) -> bool:
        if family not in self._unchecked:
            self._unchecked[family] = files.published(family)
        unchecked = self._unchecked[family]
        while unchecked and not self._is_unused(unchecked[-1]):
            unchecked.pop()
        return bool(unchecked)

    def _is_unused(self, folder: Path) -> bool:
        """Return whether a version has work in it, and this run has not opened it."""
        return (
            (folder / DESCRIPTION).exists()
            and not (folder / "runs" / self._run).exists()
            and _holds_work(folder)
        )


def class_dependencies(classes: Iterable[type]) -> list[Dependency]:
    """Leave out local classes, whose code is part of any digest that has their name."""
    named = (cls for cls in classes if "<locals>" not in cls.__qualname__)
    return [Dependency(f"class {_file_name(stored_name(cls))}", cls) for cls in named]


def _nearest_first(call: Signature, versions: list[Path]) -> list[Path]:
    def distance(folder: Path) -> tuple[int, float]:
        note = files.read_note(folder / DESCRIPTION) or {}
        return len(_differences(call, note)), -folder.stat().st_mtime

    return sorted(versions, key=distance)


def _differences(call: Signature, description: dict[str, Any]) -> list[Change]:
    """Return how a call without a label differs from the one that a version is for."""
    version = str(description.get("fingerprint", description.get("version")))
    if any(each.fingerprint == version for each in (call, *call.former)):
        return []
    old = description.get("parts", {})
    names = {} if description.get(_PYTHON) == _python() else {SOURCE: _PYTHON_AND_SOURCE}
    changes = [
        Change(names.get(part, part), old[part], new)
        for part, new in call.parts.items()
        if old.get(part, new) != new
    ]
    return changes or [Change("checkpoint_version", version, call.fingerprint)]


def _option(version: str) -> str:
    return f"checkpoint_version={json.dumps(version, ensure_ascii=False)}"


def _python() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def _holds_work(folder: Path) -> bool:
    """Return whether a version has results, or a task has made its own directory there."""
    return holds_results(folder) or any(folder.glob("tasks/*"))


def family_name(function: str) -> str:
    """Return the name of the folder that holds all versions of a function."""
    return _file_name(function.strip("<>"))


def _file_name(text: str) -> str:
    """Return the text if it is a harmless file name, or else a name that no other text gets."""
    if re.fullmatch(r"\w[\w.-]{0,79}", text, re.ASCII):
        return text
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', text)[:40]}+{digest(text).hex()[:16]}"
