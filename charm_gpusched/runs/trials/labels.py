"""Makes a task's label: one short line about its item, as that was when it was submitted."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from ...base.model.call_style import CallStyle
from ...base.text import printable

LONGEST_LABEL = 200
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", set: "{}", dict: "{}"}
_MOST_ELEMENTS = 20
_DEEPEST = 3


def users_item(value: Any, style: CallStyle) -> Any:
    """Return the part of a task's input that the options `label` and `on_report` see."""
    return value[0] if style == "apply" else value[1] if style == "pair" else value


def label_for(
    value: Any,
    style: CallStyle,
    is_small: bool,
    option: str | Callable[[Any], object] | None,
    warn: Callable[[str], None],
) -> str:
    """Return an item's label, and never raise. With `is_small`, any `repr` of it is quick."""
    try:
        if option is None:
            return _one_line(_default(value, style, is_small))
        return _one_line(str(option(users_item(value, style)) if callable(option) else option))
    except Exception as error:
        if option is not None:  # The default is no way out, as the item may hold a secret.
            kind = type(error).__name__
            warn(f"The label function has raised {kind}, so such items get their type as a label.")
        return f"<{type(users_item(value, style)).__name__}>"


def _one_line(text: str) -> str:
    if not text.isprintable():
        text = printable(cut_to_label(text))
    return cut_to_label(text)


def cut_to_label(text: str) -> str:
    """Cut out the middle of a long text, as commands and paths often differ only at the end."""
    half = (LONGEST_LABEL - 3) // 2
    return text if len(text) <= LONGEST_LABEL else f"{text[:half]}...{text[-half:]}"


def _default(value: Any, style: CallStyle, is_small: bool) -> str:
    if style == "item" or style == "pair":
        return brief(users_item(value, style), is_small)
    args, keywords = value if style == "apply" else (value, {})
    named = (f"{name}={brief(each, is_small)}" for name, each in keywords.items())
    return _joined(itertools.chain((brief(each, is_small) for each in args), named))


def brief(value: Any, is_small: bool, depth: int = 0) -> str:
    """Return a `repr` whose cost does not grow with the value. (reprlib would sort a dict.)"""
    kind = type(value)
    if kind in (int, float, bool, type(None)):
        return repr(value)
    if kind is str or kind is bytes:
        return repr(value if is_small else value[:LONGEST_LABEL])
    if depth > _DEEPEST:
        return "..."

    def inner(element: object) -> str:
        return brief(element, is_small, depth + 1)

    if brackets := _BRACKETS.get(kind):
        pairs = kind is dict and (f"{inner(key)}: {inner(each)}" for key, each in value.items())
        return brackets[0] + _joined(pairs or map(inner, value)) + brackets[1]
    if isinstance(shape := getattr(value, "shape", None), tuple) and shape:
        return f"<{kind.__name__} {'x'.join(map(str, shape))}>"
    if dataclasses.is_dataclass(kind) and not is_small:
        names = [field.name for field in dataclasses.fields(value) if field.repr]
        return f"{kind.__name__}({_joined(f'{n}={inner(getattr(value, n))}' for n in names)})"
    if callable(value) and hasattr(value, "__name__"):
        return str(value.__name__)
    has_repr = kind.__repr__ is not object.__repr__  # type: ignore[comparison-overlap]
    return " ".join(repr(value).split()) if is_small and has_repr else f"<{kind.__name__}>"


def _joined(parts: Iterable[str]) -> str:
    taken: list[str] = []
    length = 0
    for part in parts:
        if len(taken) == _MOST_ELEMENTS or length > LONGEST_LABEL:
            return ", ".join([*taken, "..."])
        taken.append(part)
        length += len(part)
    return ", ".join(taken)
