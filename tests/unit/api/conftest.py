import functools

import pytest

from charm_gpusched.api.calls.client import Client
from charm_gpusched.api.pool import BasePool
from support.memory_connection import MemoryConnection


@pytest.fixture
def new_pool():
    clients = []

    def make(**machine):
        client = Client(functools.partial(MemoryConnection, **machine))
        clients.append(client)
        return BasePool(lambda: client)

    yield make
    for client in clients:
        client.connection.close()
        client.finish_saving()


@pytest.fixture
def pool(new_pool):
    return new_pool()


@pytest.fixture
def connection(pool):
    return pool._client().connection
