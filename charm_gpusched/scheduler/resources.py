"""The resources that a task asks for: `Resources`, `PlacementGroup` and `@requires`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from ..base.errors import ConfigError
from ..base.settings import checks
from ..base.text import format_size, parse_size, suggest

STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")
WHOLE = 720_720
"""One GPU or one CPU, in the integer units of the ledger. Every count up to 16 divides it."""

_DECLARED = "_charm_gpusched_resources"
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True, repr=False)
class Resources:
    """What one process needs. The default is one worker's GPU, or a CPU worker without GPUs."""

    gpus: float | None = None
    """0 for none, a fraction for a share of a card, or a number of cards on one host."""
    gpu_memory: int | str | None = None
    """The size of a share of a card, or with `gpus`, the memory that each card must have free."""
    cpus: float | None = None
    memory: int | str | None = None
    device: int | str | None = None
    """A GPU to run on (`host:index`, an index or a UUID), or a host's name."""

    def __post_init__(self) -> None:
        by_field = {"gpus": checks.number, "cpus": checks.positive, "device": _device}
        for field in fields(self):
            check = checks.optional(by_field.get(field.name, parse_size))
            object.__setattr__(self, field.name, check(getattr(self, field.name), field.name))
        if self.gpus is not None and self.gpus > 1 and self.gpus % 1:
            raise ConfigError(
                f"gpus={self.gpus} cannot be: ask for a share of one card (up to 1) or whole cards."
            )
        if self.gpus == 0 and self.gpu_memory:
            raise ConfigError("gpu_memory needs a GPU, but gpus=0. Leave one of them out.")

    def __repr__(self) -> str:
        def show(name: str, value: Any) -> str:
            if name.endswith("memory"):
                return f"{name}={format_size(value)!r}"
            return f"{name}={value!r}" if name == "device" else f"{name}={value:g}"

        given = [(field.name, getattr(self, field.name)) for field in fields(self)]
        return f"Resources({', '.join(show(n, v) for n, v in given if v is not None)})"

    @property
    def bundles(self) -> tuple["Resources", ...]:
        return (self,)

    @property
    def cards(self) -> int:
        return 1 if self.gpus is None else math.ceil(self.gpus)

    @property
    def needs_real_gpu(self) -> bool:
        return bool(self.gpus or self.gpu_memory)

    @property
    def gpu_bytes(self) -> int:
        return int(self.gpu_memory or 0)

    @property
    def host_bytes(self) -> int:
        return int(self.memory or 0)

    @property
    def cpu_units(self) -> int:
        # A GPU task that names no CPUs is charged none, so that few cores still run every GPU.
        if self.cpus is None:
            return 0 if self.cards else WHOLE
        return units(self.cpus)

    def share_of(self, card_bytes: int) -> int:
        """Return the part of a card of this size that the task takes, out of `WHOLE`."""
        by_size = max(1, WHOLE * self.gpu_bytes // card_bytes) if self.gpu_bytes else 0
        if self.gpus is None:
            return min(WHOLE, by_size or WHOLE)
        return min(WHOLE, max(by_size, units(self.gpus)))


@dataclass(frozen=True)
class PlacementGroup:
    """Several processes that start together or not at all, one for each bundle."""

    bundles: Sequence[Resources]
    strategy: str = "PACK"
    mpi: bool = False

    def __post_init__(self) -> None:
        bundles = tuple(self.bundles) if isinstance(self.bundles, Sequence) else ()
        if not bundles or not all(isinstance(bundle, Resources) for bundle in bundles):
            raise ConfigError(
                "A PlacementGroup takes a list of one or more Resources, "
                f"such as [Resources()] * 4, not {self.bundles!r}."
            )
        strategy = str(self.strategy).upper()
        if strategy not in STRATEGIES:
            hint = suggest(strategy, STRATEGIES)
            raise ConfigError(f"{self.strategy!r} is not a strategy. {hint}")
        object.__setattr__(self, "bundles", bundles)
        object.__setattr__(self, "strategy", strategy)
        object.__setattr__(self, "mpi", checks.flag(self.mpi, "mpi"))

    def __repr__(self) -> str:
        kinds = {bundle: self.bundles.count(bundle) for bundle in set(self.bundles)}
        listed = " + ".join(f"[{b!r}] * {kinds[b]}" for b in dict.fromkeys(self.bundles))
        return f"PlacementGroup({listed}, strategy={self.strategy!r})"


Request = Resources | PlacementGroup
RequestSource = Request | Callable[[Any], Request]


def requires(request: RequestSource | None = None, /, **keywords: Any) -> Callable[[F], F]:
    """Declare what a function needs: `Resources`' keywords, or whatever `resources=` takes."""
    known = [field.name for field in fields(Resources)]
    for name in keywords.keys() - set(known):
        raise ConfigError(f"@requires has no {name!r}. {suggest(name, known)}")
    if request is not None and keywords:
        raise ConfigError("@requires takes either keywords or one request, not both.")
    source = check_source(Resources(**keywords) if request is None else request, "@requires")

    def declare(function: F) -> F:
        if not callable(function):
            raise ConfigError("@requires needs its parentheses, as in @requires(gpus=1).")
        setattr(function, _DECLARED, source)
        return function

    return declare


def declared_by(function: object) -> RequestSource | None:
    return getattr(function, _DECLARED, None)


def check_source(source: object, name: str) -> RequestSource:
    if isinstance(source, Request) or (callable(source) and not isinstance(source, type)):
        return source
    raise ConfigError(
        f"{name} takes a Resources, a PlacementGroup or a function from the item to either, "
        f"such as Resources(gpus=1), not {source!r}."
    )


def units(amount: float) -> int:
    """Convert to the ledger's units, rounding down so that n parts of 1/n fit into a whole."""
    return max(1, math.floor(amount * WHOLE + 1e-6))


def _device(value: object, name: str) -> str:
    if type(value) not in (str, int) or not str(value).strip():
        raise ConfigError(f"{name}={value!r} cannot be: name a GPU as in 'hosta:0'.")
    return str(value).strip()
