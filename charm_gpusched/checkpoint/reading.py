"""Defines `read_checkpoint`, which needs no pool, writes nothing and takes no lock."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, overload

from ..base import files
from ..base.errors import CheckpointError
from ..base.notices import say
from ..base.settings.loading import load_settings
from ..base.text import first_few, printable
from ..values.identity.fingerprint import digest, fingerprint
from .directory import format_of
from .segments import Segments, holds_results, key_of
from .signature import BOUND, SOURCE, WAY_OF_CALLING, Signature
from .store import explained
from .stored_names import unpack_saved
from .syncer import Syncer
from .versions import DESCRIPTION, family_name

Directory = str | os.PathLike[str]
Function = Callable[..., Any] | str | None
Label = str | int | None

_MOST_NAMED = 8
_NOTHING_BOUND = digest([]).hex()


class _SavedVersion(NamedTuple):
    """A version's folder, and what its description says."""

    folder: Path
    label: str
    parts: dict[str, str]

    def shares(self, part: str, call: Signature) -> bool:
        return any(self.parts.get(part) == each.parts.get(part) for each in (call, *call.former))

    def __str__(self) -> str:
        names = json.dumps(self.folder.parent.name), json.dumps(self.label, ensure_ascii=False)
        return printable("function={}, version={}".format(*names))


@overload
def read_checkpoint(
    directory: Directory, items: None = None, function: Function = None, *, version: Label = None
) -> list[Any]: ...
@overload
def read_checkpoint(
    directory: Directory, items: Iterable[Any], function: Function = None, *, version: Label = None
) -> dict[int, Any]: ...
def read_checkpoint(
    directory: Directory,
    items: Iterable[Any] | None = None,
    function: Function = None,
    *,
    version: Label = None,
) -> list[Any] | dict[int, Any]:
    """Return the results saved so far: a list, or with `items` a dict from index to result.

    Where the directory holds several calls, `function` (or its name) and `version` choose one.
    """
    results = dict(_saved_results(directory, items, function, version))
    return list(results.values()) if items is None else results


def _saved_results(
    directory: Directory, items: Iterable[Any] | None, function: Function, label: Label
) -> Iterator[tuple[int, Any]]:
    """Yield each result with its item's index or, without `items`, with a running number."""
    trusted_folders = load_settings()[0].trusted_folders
    with explained(directory):
        path = files.with_trust(directory, trusted_folders)
        version = _choose(path, function, label)
        if version is None:
            return
        segments = Segments(version.folder, "reader", Syncer(say), say)
        segments.refresh()
    keys = segments if items is None else _keys_of(items, version, segments)
    for index, key in enumerate(keys):
        with explained(path):
            packed = segments.load(key) if key else None
        if packed:
            yield index, _unpack_or_explain(packed, directory)


def _unpack_or_explain(packed: bytes, directory: Directory) -> Any:
    try:
        return unpack_saved(packed)
    except Exception as error:
        raise CheckpointError(
            printable(f"A result in {os.fspath(directory)} cannot be loaded: {error!r}. ")
            + "Its classes must be found here under the names that they had. Import those of "
            "the run's script into this one, as in `from app import Result`."
        ) from error


def _choose(path: Path, function: Function, label: Label) -> _SavedVersion | None:
    """Return the one version that is meant, or None if it has no result yet."""
    versions = _versions_in(path)
    meant = [version for version in versions if label is None or version.label == str(label)]
    is_old = format_of(path) == 1
    call = Signature.of(function, None, (), "", False, is_old) if callable(function) else None
    if function is not None:
        name = call.name if call else str(function)
        meant = [v for v in meant if v.folder.parent.name in (name, family_name(name))]
    if call and label is None and call.parts.get(BOUND) != _NOTHING_BOUND:
        meant = [version for version in meant if version.shares(BOUND, call)]
    if versions and not meant:
        raise CheckpointError(
            f"The checkpoint in {path} has nothing of that function, with its bound arguments, or "
            f"of that version. Pass one of these:{_listed(versions)}"
        )
    meant = [version for version in meant if holds_results(version.folder)]
    if call:
        meant = [version for version in meant if version.shares(SOURCE, call)] or meant
    if len(meant) > 1:
        raise CheckpointError(
            f"The checkpoint in {path} holds results of several calls. Pass one of these:"
            f"{_listed(meant)}"
        )
    return meant[0] if meant else None


def _versions_in(path: Path) -> list[_SavedVersion]:
    if path.is_dir():
        files.require_private(path, path.stat())
    is_marked, versions = path.is_dir() and format_of(path), []
    for file in sorted(path.glob(f"*/*/{DESCRIPTION}")):
        for folder in file.parents[0], file.parents[1]:
            files.require_private(folder, folder.stat())
        note = files.read_note(file) or {}
        label = str(note.get("version", file.parent.name))
        versions.append(_SavedVersion(file.parent, label, note.get("parts", {})))
    if not is_marked and not versions:
        raise CheckpointError(
            f"There is no checkpoint in {path}. Name the directory that was given as checkpoint=."
        )
    return versions


def _listed(versions: list[_SavedVersion]) -> str:
    return "".join(f"\n  {version}" for version in first_few(map(str, versions), _MOST_NAMED))


def _keys_of(items: Iterable[Any], version: _SavedVersion, saved: Segments) -> Iterator[str | None]:
    """Yield the key of each item's result, or None if it has none."""
    is_star = version.parts.get(WAY_OF_CALLING) == digest(True).hex()
    is_old = format_of(version.folder.parents[1]) == 1
    occurrences: Counter[bytes] = Counter()
    for item in items:
        forms = _as_arguments(item) if is_star else [item]
        contents = dict.fromkeys(each[:16] for form in forms for each in _digests(form, is_old))
        keys = [key_of(content, occurrences[content]) for content in contents]
        occurrences.update(list(contents))
        yield next((key for key in keys if key in saved), None)


def _digests(item: object, is_format_1: bool) -> Iterator[bytes]:
    """Yield the item's possible digests: a module of its classes may have been the run's script."""
    digests, classes = fingerprint(item, is_format_1=is_format_1)
    yield from digests
    for module in sorted({cls.__module__ for cls in classes}):
        yield from fingerprint(item, script=module, is_format_1=is_format_1).digests


def _as_arguments(item: Any) -> list[object]:
    """Return the item as `starmap` stores it, and as `apply` does."""
    is_several = isinstance(item, Iterable) and not isinstance(item, str | bytes)
    arguments = tuple(item) if is_several else (item,)
    return [arguments, (arguments, {})]
