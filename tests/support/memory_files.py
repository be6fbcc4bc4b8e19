"""Prints the inodes of the large memory files that the test's processes on this host hold.

The program's pinned code is left out, as it stays for as long as the pool does.
"""

import contextlib
import os
from pathlib import Path

from . import fence

_NAME = "memfd:charm-gpu"
_CODE = b"charm_gpusched.base.program.sources"

if __name__ == "__main__":
    held, code = set(), set()
    for process in fence.marked():
        with contextlib.suppress(OSError):  # It has ended since it was listed.
            maps = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
            held.update(int(line.split()[4]) for line in maps if _NAME in line)
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                with contextlib.suppress(OSError):  # It has been closed.
                    if _NAME in os.readlink(link) and link.stat().st_size > 2**16:
                        with link.open("rb") as file:
                            (code if _CODE in file.read(100) else held).add(link.stat().st_ino)
    print(*held - code)
