"""Declares the options of a call, and checks them before anything runs."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, TypedDict

from ...base.errors import ConfigError
from ...base.files import working_directory
from ...base.settings import checks
from ...base.settings.call_options import CallDefaults, JobOptions
from ...base.settings.checks import declare
from ...base.settings.fields import Settings
from ...base.text import suggest
from ...runs.trials.reports import Report
from ...scheduler.resources import PlacementGroup, Request, RequestSource, Resources, check_source
from ...scheduler.resources import declared_by as declared_resources

SCHEDULER = "per_host"
_FROM_SETTINGS = [option.name for option in fields(CallDefaults)]
_defaults_in = attrgetter(*_FROM_SETTINGS)
_PLAIN = frozenset({type(None), bool, int, float, str, Resources})
_NEED_A_RUNNER = ("timeout", "maxtasksperchild")
_DEFAULT_REQUEST = Resources()


class Keywords(TypedDict, total=False):
    """`Options` as type checkers and editors see them. docs/api.md explains each."""

    scheduler: str
    resources: RequestSource | None
    priority: int
    initializer: Callable[..., Any] | None
    initargs: Iterable[Any]
    maxtasksperchild: int | None
    timeout: float | None
    retries: int
    retry_on: type[BaseException] | Iterable[type[BaseException]]
    return_exceptions: bool
    max_failures: int | None
    checkpoint: str | os.PathLike[str] | None
    checkpoint_version: str | int | None
    progress: bool | None
    isolate: bool
    label: str | Callable[[Any], object] | None
    on_report: Callable[[Report], object] | None


def _function(value: object, name: str) -> object:
    if not callable(value):
        raise ConfigError(f"{name}={value!r:.80} cannot be: give a function, without calling it.")
    return value


def _arguments(value: object, name: str) -> tuple[Any, ...]:
    if not isinstance(value, tuple | list):
        raise ConfigError(f"{name} must be a tuple. For one argument write {name}=(value,).")
    return tuple(value)


def _exception_types(value: object, name: str) -> tuple[Any, ...]:
    types = tuple(value) if isinstance(value, tuple | list | set) else (value,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in types):
        raise ConfigError(f"{name}={value!r} cannot be: give exception types, as in (OSError,).")
    return types


def _label(value: object, name: str) -> object:
    if not (isinstance(value, str) or callable(value)):
        raise ConfigError(
            f"{name}={value!r:.80} cannot be: give text, or a function from the item to text."
        )
    return value


def _path(value: object, name: str) -> str:
    path = os.path.expanduser(checks.directory(value, name))
    return os.path.normpath(path if os.path.isabs(path) else f"{working_directory()}/{path}")


@dataclass(frozen=True, kw_only=True)
class Options(JobOptions):
    """All options of a call: the scheduler's `JobOptions`, and those that the caller acts on."""

    resources: RequestSource | None = declare(None, checks.optional(check_source))
    priority: int = declare(0, checks.priority)
    initializer: Callable[..., Any] | None = declare(None, checks.optional(_function))
    initargs: tuple[Any, ...] = declare((), _arguments)
    retry_on: tuple[type[BaseException], ...] = declare((), _exception_types)
    return_exceptions: bool = declare(False, checks.flag)
    checkpoint: str | None = declare(None, checks.optional(_path))
    checkpoint_version: str | int | None = declare(None, lambda value, _: value)
    label: str | Callable[[Any], object] | None = declare(None, checks.optional(_label))
    on_report: Callable[[Report], object] | None = declare(None, checks.optional(_function))

    @functools.cached_property
    def shared(self) -> str:
        """A text that is equal for the options of single tasks that can be in one job."""
        # Each task has its own of the first four, and a call's `setup_key` stands for the others.
        own = "resources", "priority", "label", "on_report", "initializer", "initargs"
        return repr([getattr(self, name) for name in _CHECKS if name not in own])

    def request_for(self, function: object, item: object) -> Request:
        """Return the call's `resources`, or else what `@requires` declared, or else the default."""
        source = self.resources or declaration(function) or _DEFAULT_REQUEST
        request = source(item) if callable(source) else source
        if not isinstance(request, Request):
            raise ConfigError(
                f"The resources function gave {request!r}. "
                "It must return a Resources or a PlacementGroup."
            )
        if not self.isolate and (isinstance(request, PlacementGroup) or not _is_one_gpu(request)):
            raise ConfigError(
                f"{request!r} needs a runner, as a worker PE is bound to exactly one GPU. "
                "Drop isolate=False and @coro."
            )
        return request


_CHECKS = {option.name: option.metadata["check"] for option in fields(Options)}


def check_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Check the given options, and return them in their proper form."""
    given = dict(keywords)
    scheduler = given.pop("scheduler", SCHEDULER)
    if scheduler != SCHEDULER:
        raise ConfigError(
            f"{scheduler!r} is not a scheduler. {suggest(str(scheduler), [SCHEDULER])}"
        )
    for name in given.keys() - _CHECKS.keys():
        if name in (field.name for field in fields(Resources)):
            raise ConfigError(f"{name!r} is not an option. Write resources=Resources({name}=...).")
        raise ConfigError(f"{name!r} is not an option. {suggest(name, [*_CHECKS, 'scheduler'])}")
    if given.get("ncores") == -1:
        del given["ncores"]
    if given.get("progress", True) is None:
        del given["progress"]
    checked = {name: _CHECKS[name](value, name) for name, value in given.items()}
    for dependent, basis in ("initargs", "initializer"), ("checkpoint_version", "checkpoint"):
        if checked.get(dependent) and not checked.get(basis):
            raise ConfigError(f"{dependent} has no effect without {basis}. Give both.")
    return checked


def resolve(
    keywords: Mapping[str, Any], functions: Iterable[object], settings: Settings
) -> Options:
    """Return the options of a call, with the settings standing in for those not given."""
    is_coroutine = False
    for function in functions:
        if not callable(function):
            raise ConfigError(f"The function to run comes first, and {function!r:.80} is none.")
        is_coroutine |= is_coro(function)
    # A checkpoint's path depends on the directory, and the user's objects must not be kept.
    is_plain = "checkpoint" not in keywords and _PLAIN.issuperset(map(type, keywords.values()))
    return (_plain_options if is_plain else _options)(
        is_coroutine, _defaults_in(settings), **keywords
    )


def _options(is_coroutine: bool, from_settings: tuple[Any, ...], /, **keywords: Any) -> Options:
    checked = check_keywords(keywords)
    if is_coroutine and checked.get("isolate"):
        raise ConfigError("A @coro function runs in the worker PE. Drop isolate=True or @coro.")
    isolate = checked.get("isolate", not is_coroutine)
    defaults = dict(zip(_FROM_SETTINGS, from_settings, strict=True))
    for name in () if isolate else _NEED_A_RUNNER:
        defaults[name] = None
        if checked.get(name):
            raise ConfigError(
                f"{name} needs a runner, as a worker PE cannot be killed. "
                f"Drop {name}, or isolate=False and @coro."
            )
    return Options(**(defaults | checked | {"isolate": isolate}))


_plain_options = functools.lru_cache(64, typed=True)(_options)


def declaration(function: Any) -> RequestSource | None:
    """Return what `@requires` has declared for a function, also through partials."""
    declared = declared_resources(function)
    is_inside = not declared and isinstance(function, functools.partial)
    return declaration(function.func) if is_inside else declared


def is_coro(function: object) -> bool:
    return hasattr(function, "_ck_coro") or (
        isinstance(function, functools.partial) and is_coro(function.func)
    )


def name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def _is_one_gpu(request: Resources) -> bool:
    return request.gpus == 1 or (request.gpus is None and not request.gpu_memory)
