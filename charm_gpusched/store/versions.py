"""Which saved results belong to a call: a folder per function, and in it one per variant."""

import functools
import json
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CellType, FunctionType, MethodType
from typing import Any

from ..core.errors import CheckpointError
from ..core.text import printable
from . import files
from .definitions import class_parts, innermost, name_of
from .fingerprint import cell_contents, digest, digest_with_classes
from .segments import holds_results

_DESCRIPTION = "variant.json"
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
            "source": source,
            "bound arguments": bound,
            "initializer": initializer,
            "initargs": tuple(initargs),
            "way of taking items (map or starmap)": bool(star),
        }
        parts = {}
        for part, value in values.items():
            try:
                parts[part] = digest_with_classes(value, cells if part == "source" else ()).hex()
            except CheckpointError as error:
                if label is None:
                    raise CheckpointError(
                        f"{error} Or vouch for the {part} of {name} yourself, with a label such "
                        'as checkpoint_version="1".'
                    ) from error
        return cls(name, parts, None if label is None else str(label))

    @property
    def fingerprint(self) -> str:
        return digest(self.parts).hex()[:16]

    @property
    def version(self) -> str:
        return self.fingerprint if self.label is None else self.label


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
    """The folder of a call's results. Opening it refuses a change that nobody has vouched for."""

    def __init__(
        self, directory: Path, call: Signature, run_id: str, notify: Callable[[str], object]
    ) -> None:
        self._call = call
        self._run = _file_name(run_id)
        self._checked_classes: set[type] = set()
        family = files.private_folder(directory / _file_name(call.name.strip("<>")))
        self.folder = family / _file_name(call.version)
        is_new = not (self.folder / _DESCRIPTION).exists()
        if is_new and (others := self._unclaimed(family)):
            if call.label is None:
                raise self._refusal(others)
            notify(
                f"{_option(call.version)} is new for {call.name}, so it starts afresh. "
                f"The results of other versions stay in {family}."
            )
        files.private_folder(self.folder)
        self.tasks = files.private_folder(self.folder / "tasks")
        if is_new:
            description = {"version": call.version, "parts": call.parts, _PYTHON: _python()}
            files.write_json(self.folder / _DESCRIPTION, description, durable=True)
        if not self._agrees("runs", self._run, call.fingerprint):
            raise CheckpointError(
                f"This run has already used {_option(call.version)} for a {call.name} with other "
                "code or arguments, and their results would be mixed up. Give each its own label."
            )

    def check_classes(self, classes: set[type]) -> None:
        """Items name their classes, whose code is as much a part of the call as the function's."""
        if self._call.label is not None:
            return
        for cls in classes - self._checked_classes:
            if "<locals>" not in cls.__qualname__:  # Those are part of the item's own digest.
                code = digest_with_classes(cls).hex()
                name = _file_name(name_of(cls))
                if not self._agrees("classes", name, code, replace=not _holds_work(self.folder)):
                    raise _changed(
                        f"The source of {cls.__qualname__}, a class in the items,",
                        self._call.version,
                        self.folder,
                    )
            self._checked_classes.add(cls)

    def _agrees(self, kind: str, name: str, value: str, replace: bool = False) -> bool:
        """Note a digest under a name, and say whether it is the one first noted there."""
        path = files.private_folder(self.folder / kind) / name
        if replace or not path.exists():
            files.write_json(path, {"digest": value}, durable=True)
        return files.read_json(path).get("digest") == value

    def _unclaimed(self, family: Path) -> list[Path]:
        """The versions with work in them that this run has not opened, the latest first."""
        folders = [
            folder
            for folder in files.published(family)
            if (folder / _DESCRIPTION).exists()
            and not (folder / "runs" / self._run).exists()
            and _holds_work(folder)
        ]
        return sorted(folders, key=lambda folder: folder.stat().st_mtime, reverse=True)

    def _refusal(self, others: list[Path]) -> CheckpointError:
        described = {folder: files.read_json(folder / _DESCRIPTION) for folder in others}
        nearest = min(others, key=lambda folder: len(self._differences(described[folder])))
        version = str(described[nearest].get("version", nearest.name))
        changes = " and the ".join(self._differences(described[nearest])) or "checkpoint_version"
        rest = [folder for folder in others if folder != nearest]
        return _changed(f"The {changes} of {self._call.name}", version, nearest, rest)

    def _differences(self, description: dict[str, Any]) -> list[str]:
        old = description.get("parts", {})
        changed = [part for part, new in self._call.parts.items() if old.get(part, new) != new]
        if "source" in changed and description.get(_PYTHON) != _python():
            changed[changed.index("source")] = f"{_PYTHON} (and perhaps the source)"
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


def _file_name(text: str) -> str:
    """The text itself if it is a harmless name, and otherwise a name that no other text gets."""
    if re.fullmatch(r"\w[\w.-]{0,79}", text, re.ASCII):
        return text
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', text)[:40]}+{digest(text).hex()[:16]}"
