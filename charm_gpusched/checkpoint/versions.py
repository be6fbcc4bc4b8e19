"""Which saved results belong to a call: a folder per function, and in it one per version."""

import errno
import functools
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CellType, FunctionType, MethodType
from typing import Any

from ..base import files
from ..base.errors import CheckpointError
from ..base.program.callables import cell_contents, innermost
from ..base.text import printable
from ..values.identity.definitions import class_parts, name_of
from ..values.identity.fingerprint import digest, digest_with_classes
from .segments import holds_results
from .syncer import Syncer

DESCRIPTION = "variant.json"
SOURCE, BOUND = "source", "bound arguments"
WAY_OF_CALLING = "way of taking items (map or starmap)"
_DEPENDENCIES = "dependencies.json"
_PYTHON = "Python version"


@dataclass(frozen=True)
class Signature:
    """What, beside the item, decides a result."""

    name: str
    parts: dict[str, str]
    """A digest of each thing that may change, under the words that a message uses for it."""
    label: str | None

    @classmethod
    def of(
        cls,
        function: Callable[..., Any],
        initializer: Callable[..., Any] | None,
        initargs: Sequence[object],
        label: object,
        star: bool,
    ) -> "Signature":
        inner = innermost(function)
        name = printable(str(getattr(inner, "__name__", type(inner).__name__)))
        source, bound, cells = _take_apart(function)
        values = {
            SOURCE: source,
            BOUND: bound,
            "initializer": initializer,
            "initargs": tuple(initargs),
            WAY_OF_CALLING: bool(star),
        }
        parts = {}
        for part, value in values.items():
            try:
                parts[part] = digest_with_classes(value, cells if part == SOURCE else ()).hex()
            except CheckpointError as error:
                if label is None:
                    raise CheckpointError(
                        f"{error} Or vouch for the {part} of {name} yourself, with a label such "
                        'as checkpoint_version="1".'
                    ) from error
        return cls(name, parts, None if label is None else str(label))

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(self.parts).hex()[:16]

    @property
    def version(self) -> str:
        return self.fingerprint if self.label is None else self.label


@dataclass(frozen=True)
class Dependencies:
    """The globals and the user's modules that a call uses. They do not choose its folder."""

    digests: dict[str, str]
    """Under the words that a message uses, such as "global RATE"."""
    only_warn: bool


def _take_apart(function: Any) -> tuple[list[object], list[object], list[CellType]]:
    """A callable's code, the values bound to it, and the closure cells that hold such values."""
    source: list[object] = []
    bound: list[object] = []
    while type(function) in (functools.partial, MethodType):
        if isinstance(function, MethodType):
            source.append(class_parts(type(function.__self__)))
            bound.append(function.__self__)
            function = function.__func__
        else:
            bound.append((function.args, function.keywords))
            function = function.func
    if not isinstance(innermost(function), FunctionType | type):
        # An object that is called. Its methods count even if it comes from an installed package.
        return [*source, class_parts(type(function))], [*bound, function], []
    closure = getattr(function, "__closure__", None) or ()
    cells = [cell for cell in closure if not any(map(callable, cell_contents(cell)))]
    return [*source, function], [*bound, *map(cell_contents, cells)], cells


class Version:
    """The folder of a call's results."""

    def __init__(self, folder: Path, call: Signature, syncer: Syncer) -> None:
        self.folder = folder
        self.tasks = folder / "tasks"
        self.id = digest(folder.parts[-2:]).hex()[:16]
        """Tells it from the other versions of all functions in the directory."""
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

    def check_dependencies(self, new: Dependencies, is_at_work: Callable[[], bool]) -> str | None:
        """Raises, or gives a warning, if one has changed. One with no record is accepted."""
        path = self.folder / _DEPENDENCIES
        old = files.read_note(path) or {}
        changed = [name for name, now in new.digests.items() if old.get(name, now) != now]
        if changed and (_holds_work(self.folder) or is_at_work()):
            what = f"The {' and the '.join(changed)}, which {self._call.name} uses,"
            if not new.only_warn:
                raise _changed(printable(what), self._call.version, self.folder)
            return printable(
                f"{what} changed since results were saved in {self.folder}, and those are used all "
                "the same. To start afresh, pass a new label as checkpoint_version. If they are "
                f"still right, pass {_option(self._call.version)}."
            )
        if old | new.digests != old:
            files.write_json(path, old | new.digests)
            self._syncer.add(path)
        return None

    def check_classes(self, classes: Iterable[type]) -> None:
        """Items name their classes, whose code is as much a part of the call as the function's."""
        if self._call.label is not None:
            return
        for cls in set(classes) - self._checked_classes:
            if "<locals>" not in cls.__qualname__:  # Those are part of the item's own digest.
                self._check_class(cls)
            self._checked_classes.add(cls)

    def _check_class(self, cls: type) -> None:
        self.check_exists()
        path = files.private_folder(self.folder / "classes") / _file_name(name_of(cls))
        note, noted = {"digest": digest_with_classes(cls).hex()}, files.read_note(path)
        if noted == note:
            return
        if noted is not None and _holds_work(self.folder):
            what = f"The source of {cls.__qualname__}, a class in the items,"
            raise _changed(what, self._call.version, self.folder)
        files.write_json(path, note)
        self._syncer.add(path)


class Versions:
    """Opens the versions of one directory for one run, one at a time."""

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
        """Refuses a change that nobody has vouched for."""
        family = files.private_folder(self._directory / family_name(call.name))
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
        """Not synced: the note matters only to this run, which a power cut would end."""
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
        """Whether a version has work in it, and this run has not opened it."""
        return (
            (folder / DESCRIPTION).exists()
            and not (folder / "runs" / self._run).exists()
            and _holds_work(folder)
        )


def _refusal(call: Signature, others: list[Path]) -> CheckpointError:
    others = sorted(others, key=lambda folder: folder.stat().st_mtime, reverse=True)
    described = {folder: files.read_note(folder / DESCRIPTION) or {} for folder in others}
    nearest = min(others, key=lambda folder: len(_differences(call, described[folder])))
    version = str(described[nearest].get("version", nearest.name))
    changes = " and the ".join(_differences(call, described[nearest])) or "checkpoint_version"
    rest = [folder for folder in others if folder != nearest]
    return _changed(f"The {changes} of {call.name}", version, nearest, rest)


def _differences(call: Signature, description: dict[str, Any]) -> list[str]:
    old = description.get("parts", {})
    changed = [part for part, new in call.parts.items() if old.get(part, new) != new]
    if SOURCE in changed and description.get(_PYTHON) != _python():
        changed[changed.index(SOURCE)] = f"{_PYTHON} (and perhaps the source)"
    return changed


def _changed(what: str, version: str, folder: Path, rest: Sequence[Path] = ()) -> CheckpointError:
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
    return holds_results(folder) or any(folder.glob("tasks/*"))


def family_name(function: str) -> str:
    """Of the folder that holds all versions of a function."""
    return _file_name(function.strip("<>"))


def _file_name(text: str) -> str:
    """The text itself if it is a harmless name, and otherwise a name that no other text gets."""
    if re.fullmatch(r"\w[\w.-]{0,79}", text, re.ASCII):
        return text
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', text)[:40]}+{digest(text).hex()[:16]}"
