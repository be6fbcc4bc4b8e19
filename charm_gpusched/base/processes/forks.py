"""Keeps a forked child away from the pool, which it inherits without the threads that serve it."""

import os

from ..errors import ConfigError


def refuse_forked_child(owner_pid: int) -> None:
    """Raise ConfigError unless this is the process that started the pool."""
    if os.getpid() != owner_pid:
        raise ConfigError(
            "A forked child cannot use its parent's pool, or wait for its results. Do that in the "
            "parent. In a plain program, the child can make a Pool() of its own."
        )
