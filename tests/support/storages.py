"""The storages of PEs that are objects in this process. A test delivers their Charm++ messages."""

import contextlib
import os
import threading
from collections import deque

from charm_gpusched.base.loop import Loop
from charm_gpusched.base.model.cluster import Host
from charm_gpusched.charm.router import Router
from charm_gpusched.values.transfer.storage import Free, Storage


class Storages:
    def __init__(self, pes_of_hosts, address="127.0.0.1"):
        self.wire, self.notices = deque(), []
        self.stopped = set()
        """PEs whose loops stand still."""
        self.loops, self.routers, self.pes = [], [], []
        for number, count in enumerate(pes_of_hosts):
            first = len(self.pes)
            host = Host(
                f"host{number}", first, tuple(range(first + 1, first + count)), (), (), 1, 1
            )
            for pe in host.pes:
                self.loops.append(loop := Loop())
                self.routers.append(Router(pe, loop, lambda b: self.wire.extend(b.items())))
                self.pes.append(Storage(loop, self.routers[pe], address, self.notices.append))
                self.pes[pe].bind(host)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pe, storage in enumerate(self.pes):
            for name in list(storage._copies):
                storage._drop(name)
            if server := self.server(pe):
                threading.Thread(target=_stop, args=[server]).start()  # It takes half a second.
        for loop in self.loops:
            loop.close()

    def server(self, pe):
        """Return the PE's TCP server, or None if it has opened no port."""
        return self.pes[pe]._transports[0]._server

    def ask(self, pe, blob, **options):
        answers = []
        self.pes[pe].localize(blob, answers.append, **options)
        return answers

    def turn(self):
        for pe, loop in enumerate(self.loops):
            if pe not in self.stopped:
                loop.turn(0)

    def deliver(self, batches=10**6, newest_first=False):
        self.turn()
        while self.wire and batches:
            pe, data = self.wire.pop() if newest_first else self.wire.popleft()
            if pe not in self.stopped:
                self.routers[pe].receive(data)
            self.turn()
            batches -= 1

    def lose(self, pe):
        self.stopped.add(pe)
        for router, storage in zip(self.routers, self.pes, strict=True):
            if router.pe != pe:
                router.lost.add(pe)
                storage.note_losses()

    def free(self, blob):
        self.routers[0].send(0, Free(blob.id))

    def holders(self):
        return [pe for pe, storage in enumerate(self.pes) if storage._copies]


def _stop(server):
    server.shutdown()
    server.server_close()


def content(answers):
    (local,) = answers
    return local if isinstance(local, bytes) else bytes(local.view(writable=False))


def open_memory_files():
    found = 0
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found += "memfd:charm-gpusched" in os.readlink(f"/proc/self/fd/{descriptor}")
    return found
