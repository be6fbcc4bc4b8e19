"""Both ends of a TCP connection that carries one blob. All of this blocks, and runs on threads.

The client sends its key, and a frame that names a blob and an offset. The server answers with its
own key, and the blob's bytes from that offset on. Nothing is pickled. The server has chosen both
keys at random, and they have reached the client through Charm++.
"""

import hmac
import io
import os
import signal
import socket
import socketserver
import struct
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...base import ports
from ...base.framing import frame, read_frame
from ...base.processes import descriptors
from ..blobs import BlobId
from .blob_copy import BlobCopy

_KEY_BYTES = 16
_REQUEST = struct.Struct("<qQQ")
"""The blob's owner and serial number, and the offset."""
_BUFFER_BYTES = 1 << 20
_CLIENT_PATIENCE = 2.0
"""Seconds of silence after which a client gives up. That costs little, as it can come back."""
_SERVER_PATIENCE = 30
"""Seconds of silence after which the server frees a connection's thread."""
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class TcpSource(NamedTuple):
    """What a client must know to use a PE's server."""

    pe: int
    address: tuple[str, int]
    client_key: bytes
    server_key: bytes


def connect(source: TcpSource) -> socket.socket:
    """Raise OSError if the port cannot be reached. Its kernel answers however busy the PE is."""
    return socket.create_connection(source.address, _CLIENT_PATIENCE)


def receive(connection: socket.socket, source: TcpSource, copy: BlobCopy) -> None:
    """Fill the rest of the copy. Raise OSError if the server stops or is silent before the end."""
    # Otherwise each blob would keep a port in TIME_WAIT for a minute.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    offset, size = copy.received, copy.blob.size
    request = frame(_REQUEST.pack(*copy.blob.id, offset))
    connection.sendall(source.client_key + request, socket.MSG_NOSIGNAL)
    buffer = memoryview(bytearray(min(size, _BUFFER_BYTES)))
    with connection.makefile("rb") as stream:
        if not hmac.compare_digest(stream.read(_KEY_BYTES), source.server_key):
            raise ConnectionError("the server has not shown its key")
        while offset < size:
            if not (count := stream.readinto1(buffer[: size - offset])):
                raise ConnectionError("the server lacks the rest of the blob")
            if not copy.append(offset, buffer[:count]):
                return
            offset += count


class BlobServer(socketserver.ThreadingTCPServer):
    """Serves a PE's copies, also those that are still arriving, with a thread for each client."""

    daemon_threads = True

    def __init__(self, pe: int, address: str, copies: Mapping[BlobId, BlobCopy]) -> None:
        """Start to serve. Raises OSError without a port, and RuntimeError without a thread."""
        super().__init__((address, 0), _BlobSender)
        keys = os.urandom(_KEY_BYTES), os.urandom(_KEY_BYTES)
        self.source = TcpSource(pe, self.socket.getsockname(), *keys)
        self.copies = copies
        self._clients: set[object] = set()
        threading.Thread(target=self._serve, name="gpusched-tcp-server", daemon=True).start()

    def server_activate(self) -> None:
        ports.listen(self.socket)

    def _serve(self) -> None:
        # sendfile has no MSG_NOSIGNAL, and Charm++'s handler for SIGPIPE crashes the PE.
        # The clients' threads inherit this mask.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        self.serve_forever()

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            connection = ports.accept_with(self.socket, self.source.client_key)
        except OSError as error:
            if not isinstance(error, ConnectionError):
                time.sleep(0.1)  # Out of descriptors, the port stays readable and this would spin.
            raise
        return socket.socket(fileno=descriptors.moved_up(connection.detach())), None

    def verify_request(self, request: object, client_address: object) -> bool:
        self._clients.add(request)
        return len(self._clients) <= descriptors.most_connections()

    def close_request(self, request: Any) -> None:
        self._clients.discard(request)
        request.close()

    def handle_error(self, request: object, client_address: object) -> None:
        """Print nothing when a connection fails: its client takes another route."""


class _BlobSender(socketserver.StreamRequestHandler):
    """Answers one client, which has shown its key."""

    server: BlobServer
    rfile: io.BufferedReader
    timeout = _SERVER_PATIENCE
    disable_nagle_algorithm = True

    def handle(self) -> None:
        owner, serial, offset = _REQUEST.unpack(read_frame(self.rfile))
        if copy := self.server.copies.get(BlobId(owner, serial)):
            self.connection.sendall(self.server.source.server_key)
            self._send(copy, offset)

    def _send(self, copy: BlobCopy, offset: int) -> None:
        # With the kernel's timeout instead of Python's, one call sends all that is here. So the
        # bytes keep flowing while the user's code holds the GIL.
        self.connection.setblocking(True)
        timeout = struct.pack("ll", _SERVER_PATIENCE, 0)
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeout)
        while offset < copy.blob.size and copy.wait_for(offset, _SERVER_PATIENCE):
            length = copy.received - offset  # First: later bytes may never reach the file.
            if (file := copy.duplicate_file()) is None:
                offset += self.connection.send(copy.read(offset, _BUFFER_BYTES))
                continue
            try:
                offset += os.sendfile(self.connection.fileno(), file, offset, length)
            finally:
                os.close(file)
