"""Keeps a task on its own GPUs, whatever it or its modules assign to CUDA_VISIBLE_DEVICES."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping

from ...base.notices import say
from ...base.processes.environment import binding, keeps_jax_off_gpus

_VISIBLE = "CUDA_VISIBLE_DEVICES"


@contextlib.contextmanager
def protected(warn: Callable[[str], None]) -> Iterator[None]:
    """Within the block, ignore changes to the variables that choose the GPUs, and warn.

    A forked child may narrow the list of GPUs, which no later task will see.
    """
    fixed = {name: os.environ.get(name) for name in binding(())}
    environ, plain, putenv, pid = os.environ, type(os.environ), os.putenv, os.getpid()
    gpus = fixed[_VISIBLE] or ""

    def allowed(name: str, value: str) -> str | None:
        """Return the value to assign, or None to ignore the assignment."""
        if gpus and keeps_jax_off_gpus(name, value):
            from ...base.program import repeats  # Most runners start sooner without it.

            # A top level that the caller has run too has set it for the caller. JAX takes an
            # empty value for none, and the code can still read it back, as `setdefault` does.
            return "" if repeats.is_under_way() else value
        if name not in fixed or value == fixed[name]:
            return value
        if name == _VISIBLE and os.getpid() != pid and (part := _among(gpus, value)) is not None:
            return part
        complain(name)
        return None

    def complain(name: str) -> None:
        (warn if os.getpid() == pid else say)(  # Only the runner itself can reach the caller.
            f"A task, or a module that it imports, changes {name}. That is ignored, so that "
            "each task keeps its own GPUs, which CUDA numbers from 0. Choose GPUs with "
            f"resources=. A child process may be given some of the entries of {_VISIBLE}: "
            "by env=, or by setting it in the child."
        )

    class GuardedEnviron(plain):  # type: ignore[valid-type, misc]
        def __setitem__(self, name: str, value: str) -> None:
            if not isinstance(value, str):
                raise TypeError(f"str expected, not {type(value).__name__}")
            if (assigned := allowed(name, value)) is not None:
                super().__setitem__(name, assigned)

        def __delitem__(self, name: str) -> None:
            if fixed.get(name) is None:
                super().__delitem__(name)
            else:
                complain(name)

        def clear(self: Mapping[str, str]) -> None:
            """Delete the other variables. The inherited method would loop until none is left."""
            for name in self.keys() - fixed.keys():
                del environ[name]

    def guarded_putenv(name: str | bytes, value: str | bytes) -> None:
        if (assigned := allowed(os.fsdecode(name), os.fsdecode(value))) is not None:
            putenv(name, assigned)

    environ.__class__, os.putenv = GuardedEnviron, guarded_putenv  # type: ignore[assignment]
    try:
        yield
    finally:
        environ.__class__, os.putenv = plain, putenv


def _among(gpus: str, wanted: str) -> str | None:
    """Return the list for those of a task's GPUs that `wanted` names, or None if it names others.

    It may count them from 0, as CUDA does, unless such a number is also one of the entries.
    """
    entries = gpus.split(",") if gpus else []
    by_name = {entry: entry for entry in [*entries, "", "-1"]}
    by_position = {str(position): entry for position, entry in enumerate(entries)}
    known = by_name | by_position if by_name.keys().isdisjoint(by_position) else by_name
    names = wanted.replace(" ", "").split(",")
    return ",".join(known[name] for name in names) if known.keys() >= set(names) else None
