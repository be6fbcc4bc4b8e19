"""Stands for a large library. HEAVY says what importing it costs."""

import os
import time

KIND = os.environ.get("HEAVY")

if KIND == "time":
    time.sleep(3)
elif KIND == "memory":
    BALLAST = b"." * 300_000_000
elif KIND == "torch":
    import torch  # noqa: F401


def kernel(seconds):
    """Gives when it began and ended."""
    start = time.time()
    time.sleep(seconds)
    return start, time.time()
