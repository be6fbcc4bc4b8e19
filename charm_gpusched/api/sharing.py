"""Implements `pool.put`, which sends a value to each host only once."""

import functools

from ..base.errors import SerializationError
from ..caller_state.globals.pickling import CallPickler
from ..values.blobs import Blob
from ..values.identity.fingerprint import digest
from ..values.serialize import Packed, Shared, parts_of, unpack
from .calls.client import Client


def put(client: Client, value: object) -> Shared:
    _, connection = client.welcome, client.connection
    pickler = CallPickler()
    try:
        packed = pickler.pack(value)
    except Exception as error:
        raise SerializationError(f"The value for pool.put cannot be pickled: {error}") from error
    if isinstance(packed, Packed) and packed.shared:
        raise SerializationError(
            "The value for pool.put holds a handle from pool.put. Pass the two side by side."
        )

    @functools.cache
    def content_digest(blob: Blob, reads_memmaps: bool) -> bytes:
        # Of the copy, because the caller may have changed the value since.
        return digest(unpack(connection.read(blob)), reads_memmaps)

    def make_handle(blob: Blob) -> Shared:
        own_digest = functools.partial(content_digest, blob)
        return Shared(blob, own_digest, pickler.definitions, pickler.memmaps)

    return connection.share(parts_of(packed), make_handle)
