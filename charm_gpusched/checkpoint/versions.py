"""Finds the folder of a call's results, and refuses a call that has changed since they were saved.

Each function name has a folder, and in it is one folder for each version of the call.
"""

import errno
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..base import files
from ..base.errors import CheckpointError
from ..base.text import printable
from ..values.identity.fingerprint import code_digests, digest
from ..values.identity.own_code import stored_name
from .segments import holds_results
from .signature import SOURCE, Signature
from .syncer import Syncer

DESCRIPTION = "variant.json"
_DEPENDENCIES = "dependencies.json"
_PYTHON = "Python version"

Dependencies = Mapping[str, Sequence[str]]
"""The `code_digests` of each global and module that a call uses, keyed as in "global RATE"."""


class Version:
    """The folder that holds the results of one version of a call."""

    def __init__(self, folder: Path, call: Signature, syncer: Syncer) -> None:
        self.folder = folder
        self.tasks = folder / "tasks"
        self.id = digest(folder.parts[-2:]).hex()[:16]
        """A short name for claims, unique among the versions of all functions."""
        self._description = folder / DESCRIPTION
        self._call = call
        self._syncer = syncer
        self._checked_classes: set[type] = set()

    def exists(self) -> bool:
        # The folder itself proves nothing: a task makes it again along with its own directory.
        return os.access(self._description, os.F_OK)

    def check_exists(self) -> None:
        if not self.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self.folder))

    def check_dependencies(self, current: Dependencies, is_at_work: Callable[[], bool]) -> None:
        """Refuse a changed global or module if results exist or are coming. Record new ones."""
        path = self.folder / _DEPENDENCIES
        recorded = files.read_note(path) or {}
        news = {name: each[0] for name, each in current.items() if recorded.get(name) not in each}
        changed = [name for name in news if name in recorded]
        if changed and (_holds_work(self.folder) or is_at_work()):
            what = f"The {' and the '.join(changed)}, which {self._call.name} uses,"
            raise _changed_error(printable(what), self._call.version, self.folder)
        if news:
            files.write_json(path, recorded | news)
            self._syncer.add(path)

    def check_classes(self, classes: Iterable[type]) -> None:
        """Refuse a changed class of an item. The item's key holds only the class's name."""
        if self._call.label is not None:
            return
        for cls in set(classes) - self._checked_classes:
            if "<locals>" not in cls.__qualname__:  # Those are part of the item's own digest.
                self._check_class(cls)
            self._checked_classes.add(cls)

    def _check_class(self, cls: type) -> None:
        self.check_exists()
        path = files.private_folder(self.folder / "classes") / _file_name(stored_name(cls))
        digests, note = code_digests(cls), files.read_note(path)
        if note is not None and note.get("digest") in digests:
            return
        if note is not None and _holds_work(self.folder):
            what = f"The source of {cls.__qualname__}, a class in the items,"
            raise _changed_error(what, self._call.version, self.folder)
        files.write_json(path, {"digest": digests[0]})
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

    def open(self, call: Signature) -> Version:
        """Open or create the call's version.

        A new version is refused if the function has one with results that this run has not
        opened, since the call has then probably changed. A label overrides that.
        """
        family = files.private_folder(self._directory / family_name(call.name))
        known = (each for each in (call, *call.former) if _is_version(family, each.version))
        call = next(known, call)
        version = Version(family / _file_name(call.version), call, self._syncer)
        folder, description = version.folder, version.folder / DESCRIPTION
        if not version.exists() and self._has_unused(family):
            if call.label is not None:
                self._notify(
                    f"{_option(call.version)} is new for {call.name}, so it starts afresh. "
                    f"The results of other versions stay in {family}."
                )
            else:
                others = list(filter(self._is_unused, files.published(family)))
                # Our own folder is among them if a run that started with us has just made it.
                if others and folder not in others:
                    raise _refusal(call, others)
        files.private_folder(folder)
        files.private_folder(version.tasks)
        if files.read_note(description) is None:
            files.write_json(
                description, {"version": call.version, "parts": call.parts, _PYTHON: _python()}
            )
            self._syncer.add(description)
        self._note_use(folder, call)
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


def _is_version(family: Path, version: str) -> bool:
    return (family / _file_name(version) / DESCRIPTION).exists()


def _refusal(call: Signature, others: list[Path]) -> CheckpointError:
    """Explain how the call differs from the most similar of the other versions."""
    others = sorted(others, key=lambda folder: folder.stat().st_mtime, reverse=True)
    described = {folder: files.read_note(folder / DESCRIPTION) or {} for folder in others}
    nearest = min(others, key=lambda folder: len(_differences(call, described[folder])))
    version = str(described[nearest].get("version", nearest.name))
    changes = " and the ".join(_differences(call, described[nearest])) or "checkpoint_version"
    rest = [folder for folder in others if folder != nearest]
    return _changed_error(f"The {changes} of {call.name}", version, nearest, rest)


def _differences(call: Signature, description: dict[str, Any]) -> list[str]:
    old = description.get("parts", {})
    changed = [part for part, new in call.parts.items() if old.get(part, new) != new]
    if SOURCE in changed and description.get(_PYTHON) != _python():
        changed[changed.index(SOURCE)] = f"{_PYTHON} (and perhaps the source)"
    return changed


def _changed_error(
    what: str, version: str, folder: Path, rest: Sequence[Path] = ()
) -> CheckpointError:
    message = (
        f"{what} changed since results were saved in {folder}.\n"
        f"  To keep using those results, pass {_option(version)}.\n"
        f"  To discard them, run: rm -r {shlex.quote(str(folder))}\n"
        "  To start afresh beside them, pass a new label as checkpoint_version."
    )
    if rest:
        # Not offered for deletion: they may belong to calls that this program has yet to make.
        names = ", ".join(other.name for other in rest[:5]) + (", ..." if len(rest) > 5 else "")
        message += (
            f"\n  That is only the nearest version. Results that this run has not used are also "
            f"in {names} beside it. If they are still wanted, give this call a label."
        )
    return CheckpointError(message)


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
