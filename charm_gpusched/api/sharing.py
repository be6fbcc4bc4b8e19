"""`pool.put`: a value that each host holds once."""

import functools
import weakref

from ..base.errors import SerializationError
from ..values.identity.fingerprint import digest
from ..values.serialize import Packed, Shared, Trace, pack, parts_of, unpack
from .calls.client import Client


def put(client: Client, value: object) -> Shared:
    _, connection = client.welcome, client.connection
    trace = Trace()
    try:
        packed = pack(value, trace=trace)
    except Exception as error:
        raise SerializationError(f"The value for pool.put cannot be pickled: {error}") from error
    if isinstance(packed, Packed) and packed.shared:
        raise SerializationError(
            "The value for pool.put holds a handle from pool.put. Pass the two side by side."
        )
    blob = connection.keep(parts_of(packed))

    @functools.cache
    def content_digest() -> bytes:
        """Of the value as it was put, which the caller may have changed since."""
        return digest(unpack(connection.read(blob)))

    handle = Shared(blob, content_digest, trace.definitions)
    weakref.finalize(handle, connection.free, blob, is_shared=True).atexit = False
    return handle
