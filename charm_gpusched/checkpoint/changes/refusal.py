"""Refuses a change in what saved results depend on, unless the user has accepted that change."""

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...base import files
from ...base.errors import CheckpointError
from ...base.text import printable
from ...values.identity.fingerprint import code_digests, digest
from ..segments import Segments
from .inputs import WRITTEN, Change, Environment, Inputs

_ACCEPTED_INPUTS = "accepted-inputs.json"
_MOST_NAMED = 8


class Dependency(NamedTuple):
    """A global, field, class or module that a call uses."""

    name: str
    """The words for it in a message, such as "global RATE"."""
    value: Any = None
    digest: str | None = None
    """A digest that stands for the value."""
    whole: "Dependency | None" = None
    """For a field, the global that has it."""
    state: bytes = b""
    """A checksum of the snapshot that has the value. A call checks it only once for each."""
    why: str = ""
    """A sentence for a refusal, if it may count although no code names it."""

    def digests(self, is_format_1: bool) -> list[str]:
        """Return `code_digests`, or none for a value without content, such as a lock."""
        try:
            return [self.digest] if self.digest else code_digests(self.value, (), is_format_1)
        except CheckpointError:
            return []


def compare(
    dependencies: Iterable[Dependency], recorded: dict[str, Any], is_format_1: bool
) -> tuple[list[Change], dict[str, str]]:
    """Return what has changed, and the entries that would bring the record up to date."""
    changes, news = [], {}
    for each in dependencies:
        compared = [each]
        if each.whole and each.name not in recorded and each.whole.name in recorded:
            compared.append(each.whole)  # It alone tells whether the field has changed.
        for dependency in compared:
            name, digests = dependency.name, dependency.digests(is_format_1)
            if digests and recorded.get(name) not in digests:
                news[name] = digests[0]
                if name in recorded:
                    changes.append(Change(name, recorded[name], digests[0]))
    return changes, news


def check_inputs(
    result: bytes, environment: Environment, saved: Segments, function: str, folder: Path
) -> None:
    """Refuse a saved result if a variable or a file that its task has read has changed."""
    if not (inputs := Inputs.of_result(result)) or not (own := [*environment.changes_in(inputs)]):
        return
    accepted = files.read_note(folder / _ACCEPTED_INPUTS) or {}

    def is_accepted(change: Change) -> bool:
        return change.name in accepted or " ".join(change) in accepted

    if all(map(is_accepted, own)):
        return
    # All results are read, so that one error names every change. A file that any task has written
    # is no input.
    changes = set(own)
    for key in list(saved):
        if other := Inputs.of_result(saved.load(key) or b""):
            changes.update(environment.changes_in(other))
            accepted |= {f"file {name}": WRITTEN for kind, name in other.entries if kind == WRITTEN}
    if refused := [change for change in changes if not is_accepted(change)]:
        require_acceptance(refused, f", which {function} reads,", folder)
    files.write_json(folder / _ACCEPTED_INPUTS, accepted | {" ".join(c): True for c in refused})


def require_acceptance(
    changes: Iterable[Change], whose: str, folder: Path, why: str = "", rest: Sequence[Path] = ()
) -> None:
    """Raise unless the user has made the file that accepts exactly these changes.

    It is a file and no option, as adding an option to the program may itself change a module.
    It lies beside the version's folder, so it serves every version that a loop has made.
    """
    changes = sorted(changes, key=lambda change: (change.name != "source", change))
    marker = folder.with_name(f"accepted-{digest(set(map(tuple, changes))).hex()[:12]}")
    if marker.exists():
        return
    words = (f"the {change.name}".replace(" __main__.", " ") for change in changes)
    names = _first_few(list(dict.fromkeys(words)))
    message = (
        printable(f"T{names[1:]}{whose} changed since results were saved in {folder}.{why}")
        + f"\n  To keep them and accept this one change, run: touch {shlex.quote(str(marker))}"
        f"\n  To discard them, run: rm -r {shlex.quote(str(folder))}"
        "\n  To start afresh beside them, give another directory. Or pass a new label as "
        "checkpoint_version, under which no change is refused."
    )
    if rest:
        # Not offered for deletion: they may belong to calls that this program has yet to make.
        message += (
            "\n  That is only the nearest version. Results that this run has not used are also in "
            f"{_first_few([other.name for other in rest])} beside it. If they are still wanted, "
            "give this call a label."
        )
    raise CheckpointError(message)


def _first_few(names: list[str]) -> str:
    if len(names) > _MOST_NAMED:
        names = [*names[: _MOST_NAMED - 1], f"{len(names) - _MOST_NAMED + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
