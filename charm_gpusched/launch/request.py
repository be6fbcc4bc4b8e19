"""What a plain `Pool` asks of its launcher."""

from dataclasses import dataclass

from ..base.settings.fields import Settings
from .nodelist import Node


@dataclass(frozen=True)
class LaunchRequest:
    caller_pid: int
    socket_path: str
    argv: list[str]
    settings: Settings
    cores: frozenset[int]
    """The caller's. Its children may inherit fewer, once it has loaded OpenMP."""
    nodes: list[Node]
    salloc_options: list[str] | None
    most_workers: int | None
    cpu_workers: int | None
    """On each host, if there is no GPU and no `most_workers`."""
    caller_draws_bars: bool
