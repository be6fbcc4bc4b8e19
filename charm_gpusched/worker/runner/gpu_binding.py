"""Keeps a task on its own GPUs, whatever it or its modules assign to CUDA_VISIBLE_DEVICES."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping

from ...base.processes.environment import binding


@contextlib.contextmanager
def protected(warn: Callable[[str], None]) -> Iterator[None]:
    """Within the block, ignore changes to the variables that choose the GPUs, and warn."""
    fixed = {name: os.environ.get(name) for name in binding(())}
    environ, plain, putenv = os.environ, type(os.environ), os.putenv

    def is_ignored(name: str, value: str | None) -> bool:
        if name not in fixed or value == fixed[name]:
            return False
        warn(
            f"A task, or a module that it imports, changes {name}. That is ignored, so that each "
            "task keeps its own GPUs, which CUDA numbers from 0. Choose GPUs with resources=, and "
            "give a subprocess another value with env=."
        )
        return True

    class GuardedEnviron(plain):  # type: ignore[valid-type, misc]
        def __setitem__(self, name: str, value: str) -> None:
            if not is_ignored(name, value):
                super().__setitem__(name, value)

        def __delitem__(self, name: str) -> None:
            if not is_ignored(name, None):
                super().__delitem__(name)

        def clear(self: Mapping[str, str]) -> None:
            """Delete the other variables. The inherited method would loop until none is left."""
            for name in self.keys() - fixed.keys():
                del environ[name]

    def guarded_putenv(name: str | bytes, value: str | bytes) -> None:
        if not is_ignored(os.fsdecode(name), os.fsdecode(value)):
            putenv(name, value)

    environ.__class__, os.putenv = GuardedEnviron, guarded_putenv  # type: ignore[assignment]
    try:
        yield
    finally:
        environ.__class__, os.putenv = plain, putenv
