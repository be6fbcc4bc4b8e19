"""Prints the inodes of the large memory files that the test's processes on this host hold."""

import contextlib
import os
from pathlib import Path

from . import fence

_NAME = "memfd:charm-gpu"

if __name__ == "__main__":
    for process in fence.marked():
        with contextlib.suppress(OSError):  # It has ended since it was listed.
            maps = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
            print(*(line.split()[4] for line in maps if _NAME in line))
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                with contextlib.suppress(OSError):  # It has been closed.
                    if _NAME in os.readlink(link) and link.stat().st_size > 2**16:
                        print(link.stat().st_ino)
