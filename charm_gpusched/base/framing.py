"""Divides a stream of bytes into messages. Each *frame* is its length, and then its content."""

import struct
from typing import IO

_LENGTH = struct.Struct("<Q")


def frame(content: bytes) -> bytes:
    """Return the bytes to write to a stream, for the reader to get `content` in one piece."""
    return _LENGTH.pack(len(content)) + content


def read_frame(stream: IO[bytes]) -> bytes:
    """Wait for the next frame of a buffered stream, and return its content.

    Raises EOFError if the stream ends first.
    """
    (length,) = _LENGTH.unpack(_read_exactly(stream, _LENGTH.size))
    return _read_exactly(stream, length)


def _read_exactly(stream: IO[bytes], size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise EOFError
    return data


class FrameReader:
    """Collects frames from bytes that arrive in pieces, for a reader that must not block."""

    def __init__(self) -> None:
        self._received = bytearray()

    def feed(self, data: bytes | memoryview) -> list[bytes]:
        """Take the next bytes, and return the content of each frame that they complete."""
        self._received += data
        contents, position, size = [], 0, len(self._received)
        with memoryview(self._received) as received:
            while (start := position + _LENGTH.size) <= size:
                end = start + _LENGTH.unpack_from(received, position)[0]
                if end > size:
                    break
                contents.append(bytes(received[start:end]))
                position = end
        del self._received[:position]
        return contents
