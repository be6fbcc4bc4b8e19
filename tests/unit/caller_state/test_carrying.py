import argparse
import dataclasses
import functools
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from charm_gpusched.caller_state.carrying import Carrier
from charm_gpusched.caller_state.plain_data import plain_digest
from charm_gpusched.values.serialize import Trace

IN_STATIC, IN_CLASS, IN_PROPERTY, IN_CACHED, IN_PARTIAL = range(5)


class Model:
    @staticmethod
    def static():
        return IN_STATIC

    @classmethod
    def of_class(cls):
        return IN_CLASS

    @property
    def plain(self):
        return IN_PROPERTY

    @functools.cached_property
    def cached(self):
        return IN_CACHED

    partial = functools.partialmethod(lambda self, _: IN_PARTIAL, 1)


@dataclasses.dataclass
class Config:
    rate: object


def test_the_globals_of_every_kind_of_method_are_found():
    carrier = Carrier(
        SimpleNamespace(is_in_process=False, runs_script=False, share=lambda _: b""), print
    )
    carried = carrier.for_call(Trace([Model]), Trace(), None)
    found = {reference.name.path for reference in carried.inputs}
    assert found == {"IN_STATIC", "IN_CLASS", "IN_PROPERTY", "IN_CACHED", "IN_PARTIAL"}


@pytest.mark.parametrize(
    "make", [Config, lambda n: argparse.Namespace(rate=n), lambda n: {"a": [np.full(3, n)]}]
)
def test_plain_data_is_compared_by_its_content(make):
    assert plain_digest(make(1)) == plain_digest(make(1)) != plain_digest(make(2))


def test_anything_else_is_not_compared():
    loop = []
    loop.append(loop)
    assert [plain_digest(each) for each in (Config(threading.Lock()), Model(), loop)] == [None] * 3
