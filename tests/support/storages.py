"""The storages of PEs that are objects in this process. A test delivers their Charm++ messages."""

import contextlib
import os
from collections import deque

from charm_gpusched.base.loop import Loop
from charm_gpusched.base.model.cluster import Host
from charm_gpusched.charm.router import Router
from charm_gpusched.values.transfer.downloads import Unreachable
from charm_gpusched.values.transfer.storage import Free, Storage


class _LoopWithoutClock(Loop):
    def __init__(self):
        super().__init__()
        self.periodic = []

    def every(self, seconds, callback):
        self.periodic.append(callback)


class Storages:
    def __init__(self, pes_of_hosts, address="127.0.0.1"):
        self.wire, self.complaints = deque(), []
        self.stopped = set()
        """PEs whose loops stand still."""
        self.loops, self.routers, self.pes = [], [], []
        for number, count in enumerate(pes_of_hosts):
            first = len(self.pes)
            host = Host(
                f"host{number}", first, tuple(range(first + 1, first + count)), (), (), 1, 1
            )
            for pe in host.pes:
                self.loops.append(loop := _LoopWithoutClock())
                self.routers.append(Router(pe, loop, lambda b: self.wire.extend(b.items())))
                self.pes.append(Storage(loop, self.routers[pe], lambda: address))
                self.pes[pe].bind(host)
        self.routers[0].on({Unreachable: self.complaints.append})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.tick(300)  # Which closes every connection.
        for loop, storage in zip(self.loops, self.pes, strict=True):
            for name in list(storage._kept):
                storage._drop(name)
            if storage._server:
                storage._server._listener.close()
            loop.close()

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

    def tick(self, count=1):
        """Let half a second pass, that many times."""
        for _ in range(count):
            for pe, loop in enumerate(self.loops):
                for callback in loop.periodic if pe not in self.stopped else ():
                    callback()

    def lose(self, pe):
        self.stopped.add(pe)
        for router, storage in zip(self.routers, self.pes, strict=True):
            if router.pe != pe:
                router.lost.add(pe)
                storage.note_losses()

    def free(self, blob):
        self.routers[0].send(0, Free(blob.id))

    def holders(self):
        return [pe for pe, storage in enumerate(self.pes) if storage._kept or storage._downloading]


def content(answers):
    (local,) = answers
    return local if isinstance(local, bytes) else bytes(local.view(writable=False))


def open_memory_files():
    found = 0
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found += "memfd:charm-gpusched" in os.readlink(f"/proc/self/fd/{descriptor}")
    return found
