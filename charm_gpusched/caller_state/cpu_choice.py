"""Notices a choice of the CPU that the caller may have made only because its host has no GPU."""

import inspect
import re
import sys
from collections.abc import Iterator, Sequence

from ..base.text import printable
from .globals.slots import Reference

_SWITCH = re.compile(r"((use|has|is)_)?(cuda|gpu)(_available)?", re.IGNORECASE)


def cpu_choice_notice(host: str, inputs: Sequence[Reference]) -> str | None:
    """Return a line for the user if a global would keep tasks off GPUs that `host` lacks."""
    if not (choice := next(_cpu_choices(inputs), None)):
        return None
    return printable(
        f"Tasks that have a GPU get the caller's {choice}, and the pool has no GPU on the caller's "
        f"host, {host}. If that value was worked out there, choose the device inside the "
        "task. If tasks need no GPU, say resources=Resources(gpus=0)."
    )


def _cpu_choices(inputs: Sequence[Reference]) -> Iterator[str]:
    """Yield each global that stands for the CPU, or whose entry `device` does, as an assignment."""
    for slot, _, value in inputs:
        if (_is_cpu(value) and "cpu" not in slot.name.lower()) or (
            value is False and _SWITCH.fullmatch(slot.name)
        ):
            yield f"{slot} = {value!r}"
        elif type(value) is dict and _is_cpu(device := value.get("device")):
            yield f"{slot}['device'] = {device!r}"
        elif _is_cpu(device := inspect.getattr_static(value, "device", None)):
            yield f"{slot}.device = {device!r}"


def _is_cpu(value: object) -> bool:
    kinds = str, getattr(sys.modules.get("torch"), "device", str)
    return type(value) in kinds and str(value) == "cpu"
