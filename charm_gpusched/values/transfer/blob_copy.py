"""One PE's copy of a blob, which may still be arriving."""

import os
import threading

from ...base.processes import descriptors
from .. import blobs, huge_pages
from ..blobs import Blob, BlobId, Buffer


class BlobCopy:
    """Holds a blob's bytes in a memory file, or in ordinary memory where the PE can have no file.

    Transports' threads may fill it and read it while the PE's loop closes it.
    """

    def __init__(self, id: BlobId, host: str, content: int | bytes, size: int | None = None):
        """Take over a descriptor or bytes. With `size`, they are only the start of the blob."""
        self._file = descriptors.moved_up(content) if isinstance(content, int) else None
        self._memory: bytes | bytearray = b"" if isinstance(content, int) else content
        if self._file is None:
            blob = Blob(id, len(self._memory), host)
        else:
            blob = Blob.of_file(id, host, self._file)
        self.blob = blob if size is None else blob._replace(size=size)
        self.received = blob.size
        """The number of bytes that are here."""
        self.is_closed = False
        self.subscribers: set[int] = set()
        """The PEs to tell when this copy is freed."""
        self._changed = threading.Condition()

    @property
    def is_complete(self) -> bool:
        return self.received == self.blob.size

    @property
    def local(self) -> Blob | bytes:
        """The blob's description if other processes can open it, and else its bytes."""
        return bytes(self._memory) if self._file is None else self.blob

    def view(self) -> Buffer:
        """Return the whole content, without opening a descriptor. Writes to it stay private."""
        if self._file is None:
            return bytes(self._memory)
        return blobs.map_file(self._file, self.blob.size, writable=True)

    def read(self, offset: int, length: int) -> bytes:
        with self._changed:
            if self._file is None:
                return bytes(self._memory[offset : offset + length])
            return os.pread(self._file, length, offset)

    def duplicate_file(self) -> int | None:
        """Return a descriptor that stays valid after `close`, or None if there is no file."""
        with self._changed:
            return None if self._file is None else descriptors.moved_up(os.dup(self._file))

    def wait_for(self, offset: int, seconds: float) -> bool:
        """Wait until the byte at `offset` is here. Return False if it does not come in time."""
        with self._changed:
            self._changed.wait_for(lambda: self.received > offset or self.is_closed, seconds)
            return self.received > offset and not self.is_closed

    def append(self, offset: int, data: Buffer) -> bool:
        """Add the bytes that belong at `offset`. Return False if they are no longer needed."""
        with self._changed:
            if self.is_closed or offset != self.received:
                return False
            if self._file is not None:
                end = min(offset + len(data) + huge_pages.HUGE_PAGE - 1, self.blob.size)
                huge_pages.reserve(self._file, offset, end)  # The pages that this data begins.
                try:
                    blobs.write_all(self._file, data)
                except OSError:  # `ulimit -f`, or strict overcommit, stops the file from growing.
                    self._memory = blobs.read_file(self._file, self.received)
                    self._close_file()
            if self._file is None:
                self._memory = self._memory or bytearray()
                self._memory += data
            self.received += len(data)
            if self.is_complete:
                self._memory = bytes(self._memory)  # Once, so that `local` copies nothing.
            self._changed.notify_all()
            return True

    def close(self) -> None:
        with self._changed:
            self.is_closed, self._memory = True, b""
            self._close_file()
            self._changed.notify_all()

    def _close_file(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file, self.blob = None, self.blob._replace(path=None)
