"""Prints an uncaught exception as Python would, where Charm4py aborts with pages of C frames."""

import os
import sys
import traceback

import charm4py

from ...base.errors import GpuSchedError
from ...base.program.user_code import PACKAGE_FOLDER

_LIBRARY_FOLDERS = os.path.dirname(charm4py.__file__), PACKAGE_FOLDER


def print_uncaught(error: BaseException) -> bool:
    """Print from the user's first frame on. Return False if the error passed through none."""
    frames = error.__traceback__
    while frames and _is_library_file(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    if remote := getattr(error, "remote_stacktrace", None):
        pe, text = remote
        print(f"Traceback on PE {pe}:\n{text}", file=sys.stderr)
    report = traceback.TracebackException(type(error), error, frames or error.__traceback__)
    if frames and (isinstance(error, GpuSchedError) or hasattr(error, "partial_results")):
        # The pool raised it on purpose, so the pool's own frames explain nothing.
        while _is_library_file(report.stack[-1].filename):
            report.stack.pop()
    print("".join(report.format()), end="", file=sys.stderr)
    return frames is not None


def _is_library_file(path: str) -> bool:
    return path.startswith(_LIBRARY_FOLDERS) or path.endswith(".pyx")
