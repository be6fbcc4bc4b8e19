"""A call's function and options, checked and pickled before anything is sent."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import count, repeat
from typing import Any

from ...base.errors import ConfigError, SerializationError, TaskTimeoutError
from ...base.model.call_style import CallStyle
from ...base.settings.call_options import JobOptions
from ...base.text import printable
from ...caller_state import random_streams
from ...caller_state.carrying import CallState, Carried, Pickled, pickle_alone
from ...caller_state.cpu_choice import cpu_choice_notice
from ...caller_state.nfs_memmaps import refuse_if_on_nfs
from ...caller_state.random_streams import Seeds
from ...checkpoint.changes.inputs import Environment
from ...checkpoint.store import Checkpoint
from ...scheduler.messages import JobSpec
from ...scheduler.resources import PlacementGroup, Request
from ...values.checksum import checksum
from ...values.serialize import Packed, Payload, Shared, parts_of
from ...worker.execution import Program
from .. import notebook
from .client import Client
from .dependencies import dependencies_of, keeps_state
from .options import Options, declaration, is_coro, name_of, resolve

_JOB_OPTIONS = [option.name for option in fields(JobOptions)]


@dataclass(eq=False)
class Work:
    """What to do with each item: the function, its globals and the options, as of the call."""

    client: Client
    function: Any
    style: CallStyle
    options: Options
    pickled: Pickled
    """The function and `retry_on`."""
    state: CallState
    carried: Carried
    """The initializer, the globals and the environment that tasks are to see."""
    setup_key: str
    """A text that is equal for calls that can share runners."""
    seeds: Seeds
    began: float
    """When the call was made, by the monotonic clock."""
    tasks: Iterator[int] = field(default_factory=count)
    """Numbers the single tasks that are made of it."""
    wrapped_call: tuple[Any, Any] | None = None
    """The user's function and its input, for the record, if `function` only passes a call on."""

    @classmethod
    def of(
        cls,
        client: Client,
        function: Any,
        style: CallStyle,
        keywords: Mapping[str, Any],
        others: Iterable[Any] = (),
        is_shared: bool = False,
    ) -> "Work":
        """Check and pickle a call. `others` are further functions that its items will bring.

        `is_shared` is True if several single tasks will be made of it.
        """
        began = time.monotonic()
        options = resolve(keywords, [function, *others], client.welcome.settings)
        connection = client.connection
        if not (options.isolate or connection.runs_script or connection.is_in_process):
            raise ConfigError(
                "isolate=False and @coro run a task inside a PE of a Charm4py program, and the PEs "
                "behind a Pool() do not run your script. Drop them, or start it with charm.start."
            )
        setup = None if options.initializer is None else (options.initializer, options.initargs)
        state, pair = CallState(client.carrier, setup), (function, options.retry_on)
        try:
            alone = pickle_alone(pair, is_for_one_task=style == "apply" and not is_shared)
        except Exception as error:
            raise SerializationError(
                f"The function {name_of(function)} cannot be pickled, with what it holds: {error}. "
                "Create such objects inside the task or the initializer."
            ) from error
        carried = state.carry(alone)
        if carried.memmaps and client.workers.may_span_nodes:
            refuse_if_on_nfs(carried.memmaps)
        pickled, setup_key = state.link(pair, alone, function, is_function=True), carried.setup_key
        if _is_checked(options, client) and keeps_state(options.initializer, carried):
            setup_key += "watched"  # Nobody knows what the runners of other calls have read.
        seeds = Seeds(_next_key(client, function), random_streams.read_states())
        return cls(
            client, function, style, options, pickled, state, carried, setup_key, seeds, began
        )

    @property
    def is_small(self) -> bool:
        """True if the function, the initializer and the globals hold no large or shared data."""
        return isinstance(self.pickled.packed, bytes) and self.carried.is_small

    @property
    def given(self) -> list[object]:
        """The user's functions and classes that were passed to the call, apart from its items."""
        return [*self.pickled.pickler.definitions, self.options.initializer or self.function]

    @property
    def identity(self) -> object:
        """A key that is equal for calls that differ only in what each task can bring itself."""
        function = checksum(parts_of(self.pickled.packed))
        return self.client.welcome.run_id, function, self.setup_key, self.options.shared

    def request_for(self, item: Any) -> Request:
        """Return the resources that an item needs. Raise if the pool can never give them."""
        function, item = item if self.style == "pair" else (self.function, item)
        if self.style == "pair" and self.options.isolate and is_coro(function):
            raise ConfigError(
                f"The @coro function {name_of(function)} comes after a plain one. Give the pairs "
                "as a list, or say isolate=False."
            )
        return self.checked(self.options.request_for(function, item))

    def checked(self, request: Request) -> Request:
        # Under `debug` a task runs whatever it asks for, so it can be tested without a GPU.
        if not self.client.connection.is_debug:
            self.client.refuse_if_impossible(request)
            notice = self.client.workers.has_gpus_only_elsewhere and self._cpu_choice_notice
            if notice and any(bundle.cards for bundle in request.bundles):
                self.client.say_once(notice)
        elif isinstance(request, PlacementGroup):
            raise ConfigError(
                "A PlacementGroup's ranks run together, and under the setting debug tasks run one "
                "at a time. Turn debug off, or debug one rank with resources=Resources()."
            )
        return request

    @cached_property
    def _cpu_choice_notice(self) -> str | None:
        return cpu_choice_notice(self.client.workers.cluster.host_of(0).name, self.carried.inputs)

    @property
    def has_request_per_item(self) -> bool:
        source = self.options.resources or declaration(self.function)
        return self.style == "pair" or callable(source)

    def with_requests(self, items: Iterable[Any]) -> Iterator[tuple[Any, Request]]:
        items = map(tuple, items) if self.style == "star" else items
        if self.has_request_per_item:
            return ((item, self.request_for(item)) for item in items)
        return zip(items, repeat(self.request_for(None)))

    def progress_bar(self, tasks: int | None) -> notebook.ProgressBar | None:
        """In a notebook, add a call to the function's bar. The caller owes it `end_call`."""
        if not self.options.progress or not notebook.is_active():
            return None
        return notebook.begin_call(name_of(self.function), tasks, self.client.workers.planned)

    def open_checkpoint(self, occurrences: dict[bytes, int] | None) -> Checkpoint | None:
        options = self.options
        if options.checkpoint is None:
            return None
        setup, version = (options.initializer, options.initargs), options.checkpoint_version
        call = options.checkpoint, self.function, *setup, version, self.style != "item", occurrences
        if not _is_checked(options, self.client):
            return self.client.checkpoints.open(*call)
        handles = handles_in(self.pickled.packed)
        uses = dependencies_of(self.function, self.carried, self.given, handles)
        return self.client.checkpoints.open(*call, uses, Environment.read(options.checkpoint))

    def seeds_under(self, checkpoint: Checkpoint) -> Seeds:
        """Return the seeds for a checkpoint's items, which are the same when a run is resumed."""
        return self.seeds._replace(
            key=_next_key(self.client, self.function, checkpoint.tasks_folder)
        )

    def job_spec(
        self, function: Payload, total: int | None, prefetch: bool, checkpoint: Checkpoint | None
    ) -> JobSpec:
        options, nesting = self.options, self.client.connection.nesting()
        program = Program(
            function,
            self.style,
            self.setup_key,
            self.seeds,
            options.initializer and self.client.carrier.seeds_for_setup(self.setup_key),
            options.maxtasksperchild == 1,
            nesting,
            options.timeout,
            asks_caller=options.on_report is not None,
            records_results=options.label is None,
            watched=checkpoint.environment if checkpoint else None,
        )
        chosen = {name: getattr(options, name) for name in _JOB_OPTIONS}
        chosen["progress"] &= not nesting
        is_map = self.style != "apply"
        if not is_map:  # Its calls share a job, but one's failure must not cancel the others.
            chosen["max_failures"] = None
        return JobSpec(
            **chosen,
            function_name=printable(name_of(self.function)),
            program=program,
            setup_key=self.setup_key,
            retry_timeouts=TaskTimeoutError in options.retry_on,
            stop_early=is_map and not options.return_exceptions and options.max_failures is None,
            prefetch=prefetch,
            nesting=nesting,
            total=total,
            checkpoint=options.checkpoint,
        )


def handles_in(*parts: bytes | Packed | Carried | None) -> list[Shared]:
    """Return the handles to the shared values that these pickles and globals refer to."""
    handles: list[Shared] = []
    for part in parts:
        if isinstance(part, Packed | Carried):
            handles += part.shared if isinstance(part, Packed) else part.handles
    return handles


def _is_checked(options: Options, client: Client) -> bool:
    """Return whether the call has a checkpoint that refuses a change in what tasks use."""
    has_label, is_debug = options.checkpoint_version is not None, client.connection.is_in_process
    return not (options.checkpoint is None or has_label or is_debug)


def _next_key(client: Client, function: object, checkpoint: str | None = None) -> bytes:
    """Return what tells a call's random numbers from those of all others, also on other PEs."""
    caller = "" if client.connection.nesting() else client.welcome.first_job
    return random_streams.calls.next(f"{name_of(function)} {caller}", checkpoint)
