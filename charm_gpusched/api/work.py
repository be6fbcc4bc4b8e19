"""A call's function and options, packed once, and what the scheduler is told about them."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..core.errors import SerializationError, TaskTimeoutError
from ..core.messages import JobSpec
from ..core.text import printable
from ..runner.execution import CallStyle, Program
from ..runner.serialize import Packed, Payload, pack, parts_of
from ..store.checkpoint import Checkpoint, CheckpointStore
from .options import Options, name_of


@dataclass(frozen=True)
class Work:
    """A function with its options, packed."""

    function: Any
    style: CallStyle
    options: Options
    packed: bytes | Packed
    packed_setup: bytes | Packed | None
    setup_key: str

    @classmethod
    def of(cls, function: Any, style: CallStyle, options: Options) -> "Work":
        packed = _pack_or_explain((function, options.retry_on), f"The function {name_of(function)}")
        if options.initializer is None:
            return cls(function, style, options, packed, None, "")
        setup = _pack_or_explain((options.initializer, options.initargs), "The initializer")
        return cls(function, style, options, packed, setup, fingerprint(setup))

    def open_checkpoint(
        self, store: CheckpointStore, occurrences: dict[bytes, int] | None = None
    ) -> Checkpoint | None:
        options = self.options
        if options.checkpoint is None:
            return None
        setup = options.initializer, options.initargs
        star = self.style != "item"
        version = options.checkpoint_version
        return store.open(options.checkpoint, self.function, *setup, version, star, occurrences)

    def program(self, parcel: Callable[[bytes | Packed], Payload], nesting: int) -> Program:
        setup = parcel(self.packed_setup) if self.packed_setup else None
        return Program(
            parcel(self.packed), self.style, setup, self.setup_key, nesting, self.options.timeout
        )

    def job_spec(self, program: Program, total: int | None, caller_computes: bool) -> JobSpec:
        options = self.options
        # Calls of apply_async share a job, but one's failure must not cancel the others.
        is_map = self.style != "apply"
        return JobSpec(
            function=printable(name_of(self.function)),
            program=program,
            setup=self.setup_key,
            isolate=options.isolate,
            ncores=options.ncores,
            chunksize=options.chunksize,
            retries=options.retries,
            retry_timeouts=TaskTimeoutError in options.retry_on,
            maxtasksperchild=options.maxtasksperchild,
            max_failures=options.max_failures if is_map else None,
            stop_early=is_map and not options.return_exceptions and options.max_failures is None,
            caller_computes=caller_computes,
            nesting=program.nesting,
            total=total,
            progress=options.progress and not program.nesting,
        )


def fingerprint(packed: bytes | Packed) -> str:
    digest = hashlib.sha256()
    for part in parts_of(packed):
        digest.update(part)
    return digest.hexdigest()


def _pack_or_explain(value: object, what: str) -> bytes | Packed:
    try:
        return pack(value)
    except Exception as error:
        raise SerializationError(
            f"{what} cannot be pickled, with what it holds: {error}. "
            "Create such objects inside the task or the initializer."
        ) from error
