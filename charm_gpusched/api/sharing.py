"""`pool.put`: a value that each host holds once."""

import functools
import weakref

from ..chares.storage import Free
from ..core.errors import SerializationError
from ..runner.blobs import Blob
from ..runner.serialize import Packed, Shared, pack, parts_of, unpack
from ..store.fingerprint import digest
from .client import Client


def put(client: Client, value: object) -> Shared:
    hosts = client.welcome.cluster.hosts
    try:
        packed = pack(value)
    except Exception as error:
        raise SerializationError(f"The value for pool.put cannot be pickled: {error}") from error
    if isinstance(packed, Packed) and packed.shared:
        raise SerializationError(
            "The value for pool.put holds a handle from pool.put. Pass the two side by side."
        )
    blob = client.storage.keep(parts_of(packed))

    @functools.cache
    def content_digest() -> bytes:
        kept: list[Blob | bytes] = []
        client.storage.localize(blob, kept.append)
        return digest(
            unpack(kept[0].view(writable=False) if isinstance(kept[0], Blob) else kept[0])
        )

    def free() -> None:
        # Workers read it without asking its owner, who therefore does not know which of them have.
        for pe in {client.node.pe, *(pe for host in hosts for pe in host.worker_pes)}:
            client.node.send(pe, Free(blob.id))

    handle = Shared(blob, content_digest)
    weakref.finalize(handle, client.node.loop.call_soon, free).atexit = False
    return handle
