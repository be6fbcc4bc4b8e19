"""Declares the settings of a run, each with its default and its check."""

import re
import shlex
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from ..text import parse_size, suggest
from . import checks
from .call_options import CallDefaults
from .checks import declare, flag_from_text, number_from_text, optional, seconds_from_text

GPU_POLICIES = ("any", "free_memory", "no_own_process", "exclusive")
DATAGRAM_SIZES = range(512, 9001)


def _percent(value: object, name: str) -> float:
    percent = checks.number(value, name)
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
    return tuple(str(checks.directory(entry, name)) for entry in entries)


def _command_words(value: object, name: str) -> str | None:
    """Accept a command line or a list of words, and return the words in shell quoting."""
    words = [] if value is None else value
    if isinstance(value, str):
        try:
            words = shlex.split(value)
        except ValueError as error:
            raise ConfigError(f"{name}={value!r} cannot be split into words: {error}.") from None
    if not isinstance(words, list | tuple) or not all(
        isinstance(word, str) and "\0" not in word for word in words
    ):
        raise ConfigError(f"{name}={value!r} cannot be: give words as on a command line.")
    return shlex.join(words) or None


def _srun_options(value: object, name: str) -> str | None:
    words = _command_words(value, name)
    if words and not shlex.split(words)[0].startswith("-"):
        raise ConfigError(f"{name}={value!r} cannot be: give only options, as in '--mpi=pmix'.")
    return words


def _program(value: object, name: str) -> str:
    if not isinstance(value, str | Path) or not str(value).strip() or "\0" in str(value):
        raise ConfigError(f"{name}={value!r} cannot be: give a program's name or path.")
    return str(value)


def _run_name(value: object, name: str) -> str:
    text = str(value).strip() if isinstance(value, str | int) else ""
    if not 0 < len(text) <= 100 or not text.isprintable() or isinstance(value, bool):
        raise ConfigError(f"{name}={value!r} cannot be: give one line of up to 100 characters.")
    return text


def _datagram_size(value: object, name: str) -> int:
    if (size := checks.count(value, name)) not in DATAGRAM_SIZES:
        raise ConfigError(
            f"{name}={size} cannot be: give {DATAGRAM_SIZES[0]} to {DATAGRAM_SIZES[-1]} bytes, "
            "at most the network's MTU less 28."
        )
    return size


@dataclass(frozen=True, kw_only=True)
class Settings(CallDefaults):
    """The settings, which docs/api.md explains. None means no limit, or that the hosts decide."""

    name: str | None = declare(None, optional(_run_name))
    require_gpus: bool | None = declare(None, optional(checks.flag), flag_from_text)
    devices: tuple[str, ...] = declare((), _devices)
    exclude_devices: tuple[str, ...] = declare((), _devices)
    gpu_policy: str | None = declare(None, optional(_policy))
    min_free_percent: float = declare(90, _percent, lambda text: number_from_text(text, {"%": 1}))
    host_cpus: float | None = declare(None, optional(checks.positive), number_from_text)
    host_memory: int | None = declare(None, optional(parse_size))
    idle_timeout: float = declare(300, checks.number, seconds_from_text)
    spare_runners: bool = declare(True, checks.flag, flag_from_text)
    host_timeout: float = declare(60, checks.positive, seconds_from_text)
    survive_losses: bool = declare(True, checks.flag, flag_from_text)
    state_dir: Path = declare(Path(), checks.directory)
    trusted_folders: tuple[str, ...] = declare((), _folders)
    trusted_network: bool = declare(False, checks.flag, flag_from_text)
    label_output: bool = declare(True, checks.flag, flag_from_text)
    debug: bool = declare(False, checks.flag, flag_from_text)
    use_all_gpus: bool = declare(False, checks.flag, flag_from_text)
    command_prefix: str | None = declare(None, _command_words)
    python: str | None = declare(None, optional(_program))
    srun_options: str | None = declare(None, _srun_options)
    datagram_size: int | None = declare(None, optional(_datagram_size), number_from_text)


def read_setting(key: str, value: object) -> tuple[str, Any]:
    """Check a setting as a user has typed it, and return its proper name and its value."""
    name = key.strip().lower().replace("-", "_")
    declared = {setting.name: setting.metadata for setting in fields(Settings)}
    if name not in declared:
        raise ConfigError(f"{key!r} is not a setting. {suggest(name, declared)}")
    if isinstance(value, str):
        value = declared[name]["from_text"](value)
    return name, declared[name]["check"](value, name)
