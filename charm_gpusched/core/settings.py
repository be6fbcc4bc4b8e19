"""The settings of a run, and how their values are read."""

import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from . import values
from .errors import ConfigError
from .options import CallDefaults
from .text import parse_size, suggest
from .values import declare, flag_from_text, number_from_text, optional, seconds_from_text

GPU_POLICIES = ("any", "free_memory", "no_own_process", "exclusive")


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


def _folders(value: object, name: str) -> tuple[str, ...]:
    entries = value.split(":") if isinstance(value, str) else value
    if not isinstance(entries, list | tuple):
        entries = [] if value is None else [value]
    return tuple(str(values.directory(entry, name)) for entry in entries)


@dataclass(frozen=True, kw_only=True)
class Settings(CallDefaults):
    """docs/api.md explains each. None means: no limit, or decided by what the hosts report."""

    require_gpus: bool | None = declare(None, optional(values.flag), flag_from_text)
    devices: tuple[str, ...] = declare((), _devices)
    exclude_devices: tuple[str, ...] = declare((), _devices)
    gpu_policy: str | None = declare(None, optional(_policy))
    min_free_percent: float = declare(90, _percent, lambda text: number_from_text(text, {"%": 1}))
    host_cpus: float | None = declare(None, optional(values.positive), number_from_text)
    host_memory: int | None = declare(None, optional(parse_size))
    idle_timeout: float = declare(300, values.number, seconds_from_text)
    host_timeout: float = declare(60, values.positive, seconds_from_text)
    state_dir: Path = declare(Path(), values.directory)
    trusted_folders: tuple[str, ...] = declare((), _folders)
    label_output: bool = declare(True, values.flag, flag_from_text)


def read_setting(key: str, value: object) -> tuple[str, Any]:
    """A setting's proper name and value, from the forms that files and variables hold."""
    name = key.strip().lower().replace("-", "_")
    declared = {setting.name: setting.metadata for setting in fields(Settings)}
    if name not in declared:
        raise ConfigError(f"{key!r} is not a setting. {suggest(name, declared)}")
    if isinstance(value, str):
        value = declared[name]["from_text"](value)
    return name, declared[name]["check"](value, name)
