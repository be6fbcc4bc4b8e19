"""The settings of a run, and how their values are read."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import values
from .errors import ConfigError
from .text import parse_size, suggest

GPU_POLICIES = ("any", "free_memory", "no_own_process", "exclusive")


@dataclass(frozen=True)
class Settings:
    """docs/api.md explains each. None means: no limit, or decided by what the hosts report."""

    require_gpus: bool | None = None
    devices: tuple[str, ...] = ()
    exclude_devices: tuple[str, ...] = ()
    gpu_policy: str | None = None
    min_free_percent: float = 90
    host_cpus: float | None = None
    host_memory: int | None = None
    idle_timeout: float = 300
    host_timeout: float = 60
    state_dir: Path = Path()
    label_output: bool = True
    retries: int = 2
    timeout: float | None = None
    maxtasksperchild: int | None = None
    max_failures: int | None = None
    progress: bool = True


def read_setting(key: str, value: object) -> tuple[str, Any]:
    """A setting's proper name and value, from the forms that files and variables hold."""
    name = key.strip().lower().replace("-", "_")
    if name not in _CHECKS:
        raise ConfigError(f"{key!r} is not a setting. {suggest(name, _CHECKS)}")
    return name, _CHECKS[name](value, name)


def _also_as_text(check: values.Check[Any], units: dict[str, int] | None = None) -> Any:
    def read(value: object, name: str) -> Any:
        if not isinstance(value, str):
            return check(value, name)
        text = value.strip().lower()
        if text in ("none", "unlimited", "auto"):
            return check(None, name)
        match = re.fullmatch(r"([-+]?(?:\d+\.?\d*|\.\d+))\s*(\D*)", text)
        scale = {"": 1, **(units or {})}.get(match[2]) if match else None
        return check(float(match[1]) * scale if match and scale else value, name)

    return read


def _flag(value: object, name: str) -> bool:
    words = {"true": True, "yes": True, "on": True, "1": True}
    words |= {"false": False, "no": False, "off": False, "0": False}
    if isinstance(value, str):
        value = words.get(value.strip().lower(), value)
    return values.flag(value, name)


def _percent(value: object, name: str) -> float:
    percent = values.number(value, name)
    if percent > 100 or 0 < percent < 1:
        raise ConfigError(f"{name}={value!r} cannot be: give a percentage, such as 90 for 90%.")
    return percent


def _policy(value: object, name: str) -> str:
    policy = str(value).strip().lower().replace("-", "_")
    if policy not in GPU_POLICIES:
        raise ConfigError(f"{name}={value!r} is not a policy. {suggest(policy, GPU_POLICIES)}")
    return policy


def _devices(value: object, name: str) -> tuple[str, ...]:
    entries = value if isinstance(value, list | tuple | set | range) else [value]
    if value is None:
        return ()
    if not all(type(entry) in (str, int) for entry in entries):
        raise ConfigError(f"{name}={value!r} cannot be: name GPUs as in 'hosta:0,hostb:2'.")
    text = re.sub(r"\s*:\s*", ":", ",".join(map(str, entries)))
    return tuple(text.replace(",", " ").split())


_SECONDS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_CHECKS: dict[str, values.Check[Any]] = {
    "require_gpus": values.optional(_flag),
    "devices": _devices,
    "exclude_devices": _devices,
    "gpu_policy": values.optional(_policy),
    "min_free_percent": _also_as_text(_percent, {"%": 1}),
    "host_cpus": _also_as_text(values.optional(values.positive)),
    "host_memory": values.optional(parse_size),
    "idle_timeout": _also_as_text(values.number, _SECONDS),
    "host_timeout": _also_as_text(values.positive, _SECONDS),
    "state_dir": values.directory,
    "label_output": _flag,
    "retries": _also_as_text(values.count),
    "timeout": _also_as_text(values.optional(values.positive), _SECONDS),
    "maxtasksperchild": _also_as_text(values.optional(values.positive_count)),
    "max_failures": _also_as_text(values.optional(values.positive_count)),
    "progress": _flag,
}
