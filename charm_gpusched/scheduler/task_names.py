"""Finds the task that a user means, by its id or by words of its label."""

import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import NamedTuple

from ..base.errors import ControlError
from ..base.text import first_few, printable

_MOST_LISTED = 5
_PAIR = re.compile(r"(?:--)?(\w[\w.-]*) *[:=] *([^\s,;()\[\]{}]+)")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")


class TaskId(NamedTuple):
    """A task's place in the run, which users write as `1.3`."""

    job: int
    item: int

    def __str__(self) -> str:
        return f"{self.job}.{self.item}"

    @classmethod
    def of(cls, name: str) -> "TaskId":
        return cls(*map(int, name.split(".")))


def parse_id(text: str) -> TaskId | None:
    """Return the id that a user has typed, or None if the text can only be a label."""
    is_id = re.fullmatch(r"0*[1-9][0-9]{0,29}\.[0-9]{1,30}", text.strip())
    return TaskId.of(text) if is_id else None


def matching(text: str, labels: Iterable[tuple[str, str]], loosely: bool = False) -> dict[str, str]:
    """Select the (id, label) pairs whose label equals the text, or else holds it as whole words.

    So `trial 1` does not find `trial 12`. With `loosely` it does, if nothing matches better.
    A text such as `lr=0.01 seed=1` also finds the labels that have those values in another form.
    """
    text, labels = printable(text.strip()), list(labels)
    holding = {task: label for task, label in labels if text in label} if text else {}
    before = r"(?<!\w)(?<!\d\.)" * bool(re.match(r"\w", text))
    after = r"(?!\w|\.\d|(?<=\de)-)" * bool(re.search(r"\w$", text))
    words = re.compile(before + re.escape(text) + after)
    equal = {task: label for task, label in holding.items() if label.strip() == text}
    whole = {task: label for task, label in holding.items() if words.search(label)}
    return equal or whole or _with_values(text, labels) or (holding if loosely else {})


def _with_values(text: str, labels: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Select the labels with all of the text's `name=value` pairs, if it consists of such."""
    if not (wanted := _pairs(text)) or _PAIR.sub("", text).strip(", "):
        return {}
    return {task: label for task, label in labels if wanted <= _pairs(label)}


def _pairs(text: str) -> set[tuple[str, str | Decimal]]:
    """Return the names with their values, such that `'lr': 0.01` and `--lr 1e-2` are alike."""
    text = re.sub(r"(--[\w.-]+) +(?!--)", r"\1=", re.sub("['\"]", "", text))
    pairs = _PAIR.findall(text)
    return {(name, Decimal(value) if _NUMBER.fullmatch(value) else value) for name, value in pairs}


def only_match(text: str, matches: Mapping[str, str], among: str) -> TaskId:
    """Return the id of the one match, or raise a ControlError that lists the candidates."""
    if not matches:
        raise ControlError(
            f"'{printable(text)}' is no task id, such as 1.3, and no {among} has it in its label."
        )
    if len(matches) > 1:
        listed = first_few((f"{task} ({label})" for task, label in matches.items()), _MOST_LISTED)
        raise ControlError(
            printable(f"'{text}' could be any of {', '.join(listed)}: give one's id.")
        )
    return TaskId.of(next(iter(matches)))
