"""Tells whether a value has changed within one run, by a checksum of its pickle."""

import hashlib
import zlib
from collections.abc import Iterable

from .blobs import Buffer

_SMALL = 4096
_CHUNK = 1 << 20


def checksum(parts: Iterable[Buffer]) -> bytes:
    """Return 16 bytes. Large parts go through CRC-32, the standard library's fastest checksum."""
    digest = hashlib.sha256()
    for part in parts:
        if len(part) < _SMALL:
            digest.update(part)
            continue
        view = memoryview(part)
        for at in range(0, len(view), _CHUNK):
            digest.update(b"%d," % zlib.crc32(view[at : at + _CHUNK]))
    return digest.digest()[:16]
