"""Gathers the settings from `configure()`, the environment and the two files."""

import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from .. import files
from ..errors import ConfigError
from ..text import shortened
from ..text_files import read_text
from .fields import Settings, read_setting

_PREFIX = "CHARM_GPUSCHED_"
_APP = "charm-gpusched"
_MOST_BYTES = 64 << 10
_LONGEST_LINE = 4000
"""A limit, since TOML's parser takes quadratic time and memory for a long dotted key."""
_HINT_TO_KEEP_FLAT = "A setting is one value or one list, and stands under no [heading]."

_configured: dict[str, Any] = {}
_in_use = False


class LoadedSettings(NamedTuple):
    settings: Settings
    origins: dict[str, str]
    """The file, variable or call from which each setting's value came."""


def configure(**settings: object) -> None:
    """Set settings for this program, above the environment and the files.

    Call it at the script's top level, or in `main()` before the pool's first use.
    """
    if _in_use:
        raise ConfigError(
            "configure() came too late: the pool has already started. "
            "Call it before the pool's first use."
        )
    _configured.update(_checked(settings, "configure()"))


def load_settings(**pool_settings: object) -> LoadedSettings:
    """Read the settings from all their sources. Those given to a `Pool` beat the others."""
    chosen: dict[str, Any] = {"state_dir": platformdirs.user_state_path(_APP)}
    origins = {setting.name: "default" for setting in fields(Settings)}
    for origin, given in (*_layers(), ("Pool()", pool_settings)):
        layer = _checked(given, origin)
        chosen.update(layer)
        origins.update(dict.fromkeys(layer, origin))
    state_dir = os.path.expanduser(os.path.expandvars(chosen.pop("state_dir")))
    trusted = files.with_trust(state_dir, chosen.get("trusted_folders", ()))
    return LoadedSettings(Settings(**chosen, state_dir=trusted), origins)


def settle_settings() -> Settings:
    """Return the settings that a run starts with, and make `configure()` refuse from now on."""
    global _in_use
    _in_use = True
    return load_settings().settings


def _layers() -> Iterator[tuple[str, Mapping[str, object]]]:
    """Yield the name and the content of each source of settings, the weakest first."""
    for path in platformdirs.user_config_path(_APP) / "config.toml", Path(f"{_APP}.toml"):
        if os.path.exists(path):
            yield str(path.absolute()), _read_file(path.absolute())
    for variable, value in sorted(os.environ.items()):
        if variable.upper().startswith(_PREFIX) and value.strip():
            yield variable, {variable[len(_PREFIX) :].lower(): value}
    yield "configure()", _configured


def _read_file(path: Path) -> dict[str, object]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        lines = read_text(path, "settings file", _MOST_BYTES, _LONGEST_LINE).splitlines()
        given = tomllib.loads("\n".join(map(_lower_boolean, lines)))
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply. {_HINT_TO_KEEP_FLAT}") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(
            f"{path} is not valid TOML: {error}. Each line is a name, '=' and a value, "
            'with quotes around text: gpu_policy = "exclusive".'
        ) from None
    for key, value in given.items():
        entries = value if isinstance(value, list) else [value]
        if any(isinstance(entry, list | dict) for entry in entries):
            raise ConfigError(
                f"{path}: {shortened(key)!r} is a table or a nested list. {_HINT_TO_KEEP_FLAT}"
            )
        if any(isinstance(entry, int) and entry.bit_length() > 64 for entry in entries):
            raise ConfigError(f"{path}: {shortened(key)!r} is a number of more than 64 bits.")
    return given


def _lower_boolean(line: str) -> str:
    """Turn `True` and `False`, as Python programmers write them, into TOML's lower case."""
    value = line.partition("=")[2].partition("#")[0].strip()
    return line.lower() if value.lower() in ("true", "false") else line


def _checked(given: Mapping[str, object], origin: str) -> dict[str, Any]:
    try:
        return dict(read_setting(key, value) for key, value in given.items())
    except ConfigError as error:
        raise ConfigError(f"{origin}: {shortened(str(error), 1000)}") from None
