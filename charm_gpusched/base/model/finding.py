"""What `doctor` reports."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """The result of one check."""

    verdict: Literal["ok", "note", "FAIL"]
    subject: str
    detail: str
    fix: str = ""
