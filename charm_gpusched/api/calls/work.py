"""A call's function and options, checked and packed before anything is sent."""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from itertools import repeat
from operator import attrgetter
from typing import Any

from ...base.errors import ConfigError, SerializationError, TaskTimeoutError
from ...base.model.call_style import CallStyle
from ...base.settings.call_options import JobOptions
from ...base.text import printable
from ...caller_state.carrying import Carried
from ...checkpoint.store import Checkpoint
from ...scheduler.messages import JobSpec
from ...scheduler.resources import Request
from ...values.serialize import INLINE_BYTES, Packed, Trace, pack, parts_of
from ...worker.execution import Program
from .client import Client
from .dependencies import dependencies_of
from .options import Options, check_keywords, code_of, declaration, name_of, resolve

_JOB_OPTIONS = [option.name for option in fields(JobOptions)]
_NOT_SHARED = "resources", "label", "on_report", "initializer", "initargs"
"""Each task has its own of the first three, and `setup_key` stands for the others."""
_shared_options = attrgetter(*(f.name for f in fields(Options) if f.name not in _NOT_SHARED))


@dataclass(frozen=True, eq=False)
class Work:
    client: Client
    function: Any
    style: CallStyle
    options: Options
    packed: bytes | Packed
    packed_setup: bytes | Packed | None
    setup_key: str
    carried: Carried

    @classmethod
    def of(
        cls,
        client: Client,
        function: Any,
        style: CallStyle,
        keywords: Mapping[str, Any],
        others: Iterable[Any] = (),
    ) -> "Work":
        """`others` are further functions that the items will bring along."""
        checked = check_keywords(keywords)
        options = resolve(checked, [function, *others], client.welcome.settings)
        connection = client.connection
        if not (options.isolate or connection.runs_script or connection.is_in_process):
            raise ConfigError(
                "isolate=False and @coro run a task inside a PE of a Charm4py program, and the PEs "
                "behind a Pool() do not run your script. Drop them, or start it with charm.start."
            )
        what, trace, setup_trace = f"The function {name_of(function)}", Trace(), Trace()
        packed, setup = _pack_or_explain((function, options.retry_on), what, trace), None
        if options.initializer is not None:
            pair = options.initializer, options.initargs
            setup = _pack_or_explain(pair, "The initializer", setup_trace)
        carried = client.carrier.for_call(trace, setup_trace, options.initializer)
        setup_key = (fingerprint(setup) if setup else "") + carried.setup_key
        return cls(client, function, style, options, packed, setup, setup_key, carried)

    @property
    def is_small(self) -> bool:
        """Whether it holds neither large nor shared data."""
        is_small = isinstance(self.packed, bytes) and not isinstance(self.packed_setup, Packed)
        return is_small and not self.carried.handles

    @functools.cached_property
    def may_share_job(self) -> bool:
        """Whether its tasks may join those of another partial or closure of the same code.

        A checkpoint and `ncores` belong to one function with its bound arguments.
        """
        options = self.options
        return (
            self.style == "apply"
            and (isinstance(self.packed, bytes) or self.packed.size <= INLINE_BYTES)
            and not (options.checkpoint or options.ncores)
        )

    @functools.cached_property
    def code(self) -> object:
        return code_of(self.function)

    @functools.cached_property
    def identity(self) -> tuple[object, str, str]:
        """Equal for calls that differ only in what each task can have for itself."""
        function = self.code if self.may_share_job else fingerprint(self.packed)
        return function, self.setup_key, repr(_shared_options(self.options))

    @functools.cached_property
    def only_request(self) -> Request | None:
        """That of every item, unless it depends on the item."""
        if self.style == "pair" or callable(self.options.resources or declaration(self.function)):
            return None
        return self._checked_request(None)

    def request_for(self, item: Any) -> Request:
        """Raises where that can never be had."""
        return self.only_request or self._checked_request(item)

    def _checked_request(self, item: Any) -> Request:
        function, item = item if self.style == "pair" else (self.function, item)
        request = self.options.request_for(function, item)
        self.client.refuse_if_impossible(request)
        return request

    def with_requests(self, items: Iterable[Any]) -> Iterator[tuple[Any, Request]]:
        if request := self.only_request:
            return zip(items, repeat(request))
        return ((item, self._checked_request(item)) for item in items)

    def open_checkpoint(self, occurrences: dict[bytes, int] | None) -> Checkpoint | None:
        options = self.options
        if options.checkpoint is None:
            return None
        setup, version = (options.initializer, options.initargs), options.checkpoint_version
        is_star, uses = self.style != "item", None
        if version is None and not self.client.connection.is_in_process:
            uses = dependencies_of(self.function, self.carried, self.client.connection.runs_script)
        return self.client.checkpoints.open(
            options.checkpoint, self.function, *setup, version, is_star, occurrences, uses
        )

    def job_spec(self, total: int | None, prefetch: bool, checkpoint: Checkpoint | None) -> JobSpec:
        """Its program's payloads are to be freed."""
        client, options = self.client, self.options
        nesting = client.connection.nesting()
        program = Program(
            client.parcel(self.packed, carried=self.carried),
            self.style,
            client.parcel(self.packed_setup) if self.packed_setup else None,
            self.setup_key,
            nesting,
            options.timeout,
            self.may_share_job,
            options.on_report is not None,
            checkpoint.tasks_folder if checkpoint else None,
        )
        chosen = {name: getattr(options, name) for name in _JOB_OPTIONS}
        chosen["progress"] &= not nesting
        is_map = self.style != "apply"
        if not is_map:  # Its calls share a job, but one's failure must not cancel the others.
            chosen["max_failures"] = None
        return JobSpec(
            **chosen,
            function=printable(name_of(self.function)),
            program=program,
            setup=self.setup_key,
            retry_timeouts=TaskTimeoutError in options.retry_on,
            stop_early=is_map and not options.return_exceptions and options.max_failures is None,
            prefetch=prefetch,
            nesting=nesting,
            total=total,
            checkpoint=options.checkpoint,
            warning=checkpoint.warning if checkpoint else None,
        )


def fingerprint(packed: bytes | Packed) -> str:
    digest = hashlib.sha256()
    for part in parts_of(packed):
        digest.update(part)
    return digest.hexdigest()


def _pack_or_explain(value: object, what: str, trace: Trace) -> bytes | Packed:
    try:
        return pack(value, trace=trace)
    except Exception as error:
        raise SerializationError(
            f"{what} cannot be pickled, with what it holds: {error}. "
            "Create such objects inside the task or the initializer."
        ) from error
