"""The notice that a global keeps tasks on the CPU, from a caller whose host has no GPU."""

import argparse
import sys

import pytest

from charm_gpusched import Resources
from support.memory_connection import MemoryConnection

DEVICE = CPU = OPTIONS = USE_CUDA = NO_CUDA = None
ON_LOGIN_NODE = {"gpus": 0, "other_hosts": {"b": 1}}


def train(_):
    return len([DEVICE, CPU, OPTIONS, USE_CUDA, NO_CUDA])


@pytest.fixture
def said(new_pool, monkeypatch, capfd):
    """A function that sets some globals, makes two calls, and returns the lines about the CPU."""
    monkeypatch.setattr(MemoryConnection, "is_in_process", False)  # Or no globals are read.

    def call(values, machine=ON_LOGIN_NODE, function=train, **options):
        for name, value in values.items():
            monkeypatch.setattr(sys.modules[__name__], name, value)
        pool = new_pool(**machine)
        pool.map(function, [0], **options)
        pool.apply(function, [0], **options)
        return [line for line in capfd.readouterr().err.splitlines() if "choose the dev" in line]

    return call


@pytest.mark.parametrize(
    ("values", "shown"),
    [
        ({"DEVICE": "cpu"}, "DEVICE = 'cpu'"),
        ({"OPTIONS": argparse.Namespace(device="cpu")}, "OPTIONS.device = 'cpu'"),
        ({"OPTIONS": {"device": "cpu"}}, "OPTIONS['device'] = 'cpu'"),
        ({"USE_CUDA": False}, "USE_CUDA = False"),
    ],
)
def test_it_names_the_global_once(said, values, shown):
    (line,) = said(values)
    assert shown in line and "the caller's host, a." in line


def test_it_knows_pytorchs_devices(said):
    (line,) = said({"DEVICE": pytest.importorskip("torch").device("cpu")})
    assert "DEVICE = device(type='cpu')" in line


def test_other_values_are_not_mentioned(said):
    assert not said({"DEVICE": "cuda", "CPU": "cpu", "USE_CUDA": True, "NO_CUDA": False})


@pytest.mark.parametrize(
    "case",
    [
        {"machine": {"gpus": 1}},
        {"machine": {"gpus": 0}},
        {"function": abs},
        {"resources": Resources(gpus=0)},
    ],
    ids=["the caller has a GPU", "nobody has", "tasks do not read it", "tasks ask for none"],
)
def test_nothing_is_said_where_it_does_no_harm_or_was_meant(said, case):
    assert not said({"DEVICE": "cpu"}, **case)
