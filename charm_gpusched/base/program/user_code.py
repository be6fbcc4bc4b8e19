"""Tells the user's own files from Python's, installed packages' and this package's."""

import functools
import os

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def is_installed(file: str) -> bool:
    """Return whether the file belongs to a package that pip or the system has installed."""
    return not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))


def is_standard(file: str) -> bool:
    """Return whether the file belongs to Python's standard library."""
    return file.startswith((_STANDARD_LIBRARY, "<frozen ")) and not is_installed(file)


@functools.cache
def is_users_file(file: str) -> bool:
    """Return whether the file is Python source that the user wrote, and so may edit."""
    is_library = is_installed(file) or is_standard(file) or file.startswith(PACKAGE_FOLDER)
    return file.endswith(".py") and not is_library
