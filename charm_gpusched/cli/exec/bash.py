"""Finds bash, and encodes text for it."""

import shutil

from ...base.errors import ConfigError


def find_bash() -> str:
    if not (path := shutil.which("bash")):
        raise ConfigError("A command file needs bash, and there is none on PATH. Install it.")
    return path


def as_bytes(text: str) -> bytes:
    """Return the bytes that the text had in its file, whatever this host's locale is."""
    return text.encode("utf-8", "surrogateescape")
