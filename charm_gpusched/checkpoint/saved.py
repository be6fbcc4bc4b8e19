"""Looks into a checkpoint from outside its runs. It writes nothing, and takes no lock."""

import contextlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..base import files
from ..base.errors import CheckpointError
from ..base.text import printable
from ..values.identity.fingerprint import Hasher, digest
from .directory import has_format
from .open_files import OpenFiles
from .segments import Segments, holds_results, key_of
from .store import explained
from .syncer import Syncer
from .versions import BOUND, DESCRIPTION, SOURCE, WAY_OF_CALLING, Signature, family_name

_MOST_NAMED = 8
_NOTHING_BOUND = digest([]).hex()


class _Version(NamedTuple):
    folder: Path
    label: str
    parts: dict[str, str]

    def __str__(self) -> str:
        names = json.dumps(self.folder.parent.name), json.dumps(self.label, ensure_ascii=False)
        return printable("function={}, version={}".format(*names))


def saved_results(
    directory: str | os.PathLike[str],
    items: Iterable[Any] | None,
    function: Callable[..., Any] | str | None,
    label: object,
    trusted_folders: Sequence[str],
    notify: Callable[[str], object],
) -> Iterator[tuple[int, bytes]]:
    """Each packed result, with its item's index or, without `items`, its own number."""
    with explained(directory):
        path = files.with_trust(directory, trusted_folders)
        version = _choose(path, function, label)
        if version is None:
            return
        segments = Segments(version.folder, "reader", Syncer(notify), notify)
        segments.refresh()
    if items is None:
        keys: Iterable[str | None] = segments
    else:
        keys = _keys_of(items, version, segments)
    with contextlib.closing(OpenFiles(files.open_private)) as readers:
        for index, key in enumerate(keys):
            with explained(path):
                value = segments.load(key, readers) if key else None
            if value:
                yield index, value


def _choose(
    path: Path, function: Callable[..., Any] | str | None, label: object
) -> _Version | None:
    """The one version that is meant, or None if it has no result yet."""
    versions = _versions_in(path)
    meant = [version for version in versions if label is None or version.label == str(label)]
    call = Signature.of(function, None, (), "", False) if callable(function) else None
    if function is not None:
        name = call.name if call else str(function)
        meant = [v for v in meant if v.folder.parent.name in (name, family_name(name))]
    if call and label is None and call.parts.get(BOUND) != _NOTHING_BOUND:
        meant = [version for version in meant if version.parts.get(BOUND) == call.parts.get(BOUND)]
    if versions and not meant:
        raise CheckpointError(
            f"The checkpoint in {path} has nothing of that function, with its bound arguments, or "
            f"of that version. Pass one of these:{_listed(versions)}"
        )
    meant = [version for version in meant if holds_results(version.folder)]
    if call:
        meant = [v for v in meant if v.parts.get(SOURCE) == call.parts.get(SOURCE)] or meant
    if len(meant) > 1:
        raise CheckpointError(
            f"The checkpoint in {path} holds results of several calls. Pass one of these:"
            f"{_listed(meant)}"
        )
    return meant[0] if meant else None


def _versions_in(path: Path) -> list[_Version]:
    if path.is_dir():
        files.require_private(path, path.stat())
    is_marked, versions = path.is_dir() and has_format(path), []
    for file in sorted(path.glob(f"*/*/{DESCRIPTION}")):
        for folder in file.parents[0], file.parents[1]:
            files.require_private(folder, folder.stat())
        note = files.read_note(file) or {}
        label = str(note.get("version", file.parent.name))
        versions.append(_Version(file.parent, label, note.get("parts", {})))
    if not is_marked and not versions:
        raise CheckpointError(
            f"There is no checkpoint in {path}. Name the directory that was given as checkpoint=."
        )
    return versions


def _listed(versions: list[_Version]) -> str:
    more = ["..."] if len(versions) > _MOST_NAMED else []
    return "".join(f"\n  {version}" for version in [*versions[:_MOST_NAMED], *more])


def _keys_of(items: Iterable[Any], version: _Version, saved: Segments) -> Iterator[str | None]:
    is_star = version.parts.get(WAY_OF_CALLING) == digest(True).hex()
    occurrences: Counter[bytes] = Counter()
    for item in items:
        forms = _as_arguments(item) if is_star else [item]
        contents = dict.fromkeys(content[:16] for form in forms for content in _digests(form))
        keys = [key_of(content, occurrences[content]) for content in contents]
        occurrences.update(list(contents))
        yield next((key for key in keys if key in saved), None)


def _digests(item: object) -> Iterator[bytes]:
    """A module that the item's classes come from may have been the run's main program."""
    hasher = Hasher()
    yield hasher.digest(item)
    for module in sorted({cls.__module__ for cls in hasher.classes}):
        yield Hasher(script=module).digest(item)


def _as_arguments(item: Any) -> list[object]:
    """The item as `starmap` stores it, and as `apply` does."""
    is_several = isinstance(item, Iterable) and not isinstance(item, str | bytes)
    arguments = tuple(item) if is_several else (item,)
    return [arguments, (arguments, {})]
