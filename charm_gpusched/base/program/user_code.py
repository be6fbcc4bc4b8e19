"""Tells the user's own code from Python's, installed packages' and this package's."""

import functools
import os
import sys

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
IMMUTABLE_TYPE = 1 << 8
"""A flag that only classes written in C have."""


def is_installed(file: str) -> bool:
    """Return whether the file belongs to a package that pip or the system has installed."""
    return not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))


def is_standard(file: str) -> bool:
    """Return whether the file belongs to Python's standard library."""
    return file.startswith((_STANDARD_LIBRARY, "<frozen ")) and not is_installed(file)


@functools.cache
def _is_library_file(file: str) -> bool:
    return is_installed(file) or is_standard(file) or file.startswith(PACKAGE_FOLDER)


def is_users_file(file: str) -> bool:
    """Return whether the file is Python source that the user wrote, and so may edit."""
    return file.endswith(".py") and not _is_library_file(file)


def is_library_class(cls: type) -> bool:
    """Return whether the class comes with Python, an installed package or this package."""
    if cls.__module__ == "__main__":
        return False
    if file := getattr(sys.modules.get(cls.__module__), "__file__", None):
        return _is_library_file(file)
    return cls.__module__ in sys.stdlib_module_names or bool(cls.__flags__ & IMMUTABLE_TYPE)
