"""What a transport must do, and what it is given to work with.

To add a transport, such as RDMA, write a `BlobTransport` in a module beside this one, and put it
into the list in `Storage.__init__`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from ..blobs import Blob
from .blob_copy import BlobCopy


class Messenger(Protocol):
    """Sends small messages between PEs, in order, and calls their handlers in the PE's loop."""

    pe: int
    sender: int
    """The PE whose message is being handled."""
    lost: set[int]
    """The PEs that the watchdog has given up. A transport never decides that itself."""

    def on(self, handlers: dict[type, Callable[[Any], None]]) -> None: ...

    def send(self, pe: int, message: object) -> None: ...


@dataclass(frozen=True, eq=False)
class Download:
    """A blob on its way to this PE."""

    original: Blob
    copy: BlobCopy
    may_pass_on: bool
    """True if other hosts will want the blob too, and may get it from this PE."""
    advance: Callable[["Download"], None]
    """Ends the download if its copy is complete, and else offers it to the transports again."""
    waiting: list[Callable[[Blob | bytes], None]]
    """What the storage calls with the blob when the download ends."""


class BlobTransport(Protocol):
    """One way for a blob's bytes to reach this PE, with the part that sends them to others."""

    def fetch(self, download: Download) -> bool:
        """Start a step of the download without blocking, or return False to pass it over.

        A step appends any number of bytes to the copy, perhaps none. However it ends, the
        transport then calls `download.advance` in the PE's loop. It need not if the blob has
        been freed or its owner is lost. The download is then offered again, so a transport that
        has failed must pass it over.
        """
