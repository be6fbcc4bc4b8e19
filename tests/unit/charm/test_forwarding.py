"""Messages between the scheduler's job and two allocations, each a gateway and two more PEs."""

import itertools
from collections import deque

import pytest

from charm_gpusched.base.loop import Loop
from charm_gpusched.charm.router import Router, first_pe

A, B = first_pe(1), first_pe(2)
PES = 0, A, A + 1, A + 2, B, B + 1, B + 2


class Jobs:
    def __init__(self):
        self.loop, self.datagrams, self.seen = Loop(), deque(), []
        self.routers = {pe: self._router(pe) for pe in PES}
        for gateway in A, B:
            self.routers[0].sockets[gateway] = self.routers[gateway].receive
            self.routers[gateway].sockets[0] = self.routers[0].receive

    def _router(self, pe):
        def transmit(batches):
            assert all(self.routers[to].leader == router.leader for to in batches)
            self.datagrams.extend(batches.items())

        router = Router(pe, self.loop, transmit)
        router.on({str: lambda text: self.seen.append((router.sender, pe, text))})
        return router

    def settle(self):
        """Deliver the newest datagram first, as Charm++ may."""
        while self.loop.run_soon_callbacks() or self.datagrams:
            while self.datagrams:
                pe, data = self.datagrams.pop()
                self.routers[pe].receive(data)
        return self.seen


@pytest.fixture
def jobs():
    made = Jobs()
    yield made
    made.loop.close()


def test_each_pe_reaches_every_other_in_its_own_name(jobs):
    pairs = list(itertools.product(PES, PES))
    for sender, receiver in pairs:
        jobs.routers[sender].send(receiver, "hello")
    assert sorted(jobs.settle()) == [(*pair, "hello") for pair in pairs]


def test_what_a_worker_tells_its_gateway_never_passes_what_it_has_told_the_scheduler(jobs):
    jobs.routers[A].on({int: lambda _: jobs.routers[A].send(0, "started")})
    for receiver, message in (0, "reading"), (A, 1):
        jobs.routers[A + 1].send(receiver, message)
        jobs.loop.run_soon_callbacks()
    assert jobs.settle() == [(A + 1, 0, "reading"), (A, 0, "started")]


def test_nothing_passes_to_or_from_a_job_whose_gateway_is_lost(jobs):
    jobs.routers[0].lost.add(A)
    for sender, receiver in (A + 1, 0), (A + 1, B + 1), (B + 1, A + 1), (0, A + 2), (B + 1, 0):
        jobs.routers[sender].send(receiver, "hello")
    assert jobs.settle() == [(B + 1, 0, "hello")]
