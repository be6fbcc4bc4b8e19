"""Plain TCP, to compare with: `tcp.py` receives, and `tcp.py HOST...` sends to all at once."""

import json
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

PORT, BLOCKS = 5001, 64
BLOCK = b"." * (8 << 20)


def receive():
    with socket.create_server(("", PORT)) as server:
        print("listening", flush=True)
        buffer = bytearray(len(BLOCK))
        with server.accept()[0] as connection:
            while connection.recv_into(buffer):
                pass


def send(host):
    with socket.create_connection((host, PORT)) as connection:
        for _ in range(BLOCKS):
            connection.sendall(BLOCK)
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)


if hosts := sys.argv[1:]:
    start = time.perf_counter()
    with ThreadPoolExecutor(len(hosts)) as threads:
        list(threads.map(send, hosts))
    rate = len(hosts) * BLOCKS * len(BLOCK) / 1e6 / (time.perf_counter() - start)
    print("FIGURE", json.dumps(["tcp", rate]))
else:
    receive()
