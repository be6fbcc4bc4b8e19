import argparse
import collections
import dataclasses
import enum
import json
import math
from pathlib import Path

import numpy
import pytest
from omegaconf import OmegaConf

from charm_gpusched.runs.trials import summaries
from charm_gpusched.runs.trials.summaries import DESCRIBED_TASKS, Summarizer, named_arguments


@dataclasses.dataclass
class Config:
    lr: float
    token: str = dataclasses.field(default="secret", repr=False)


class Plain:
    def __init__(self):
        self.depth, self._token = 3, "secret"


class Touchy:
    def __repr__(self):
        raise RuntimeError


class Lazy(collections.abc.Mapping):
    __iter__ = __getitem__ = None

    def __len__(self):
        return 1


Scores = collections.namedtuple("Scores", "loss accuracy")
Optimizer = enum.Enum("Optimizer", "ADAM")


def summary(value):
    found = Summarizer(is_wanted=True).of(0, value, True)
    assert json.loads(json.dumps(found, allow_nan=False)) == found
    return found


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (0.5, 0.5),
        (True, True),
        (2**64 + 1, 2**64 + 1),
        pytest.param(10**5000, "<int>", id="huge"),
        (-math.inf, ["-inf"]),
        ("inf", "inf"),
        (numpy.float32(0.5), 0.5),
        (numpy.array([7]), 7),
        (numpy.zeros((3, 4)), "<ndarray 3x4>"),
        (Path("a/b.png"), "a/b.png"),
        ({}, "{}"),
        ((0.1, "x"), {"0": 0.1, "1": "x"}),
        (Scores(1.5, None), {"loss": 1.5, "accuracy": None}),
        (
            {"opt": {"lr": 1}, "widths": [8, 8], 3: len},
            {"opt.lr": 1, "widths": "[8, 8]", "3": "len"},
        ),
        ({"opt": Optimizer.ADAM}, {"opt": "ADAM"}),
        (Config(0.1), {"lr": 0.1}),
        (argparse.Namespace(config=Config(0.1)), {"config.lr": 0.1}),
        (Plain(), {"depth": 3}),
        (
            OmegaConf.create({"a": {"b": 1}, "c": "${oc.env:HOME}"}),
            {"a.b": 1, "c": "${oc.env:HOME}"},
        ),
        ({"fine": 1, "touchy": Touchy()}, {"fine": 1, "touchy": "<Touchy>"}),
        (Lazy(), "<Lazy>"),
    ],
)
def test_values_become_plain_data(value, expected):
    found = summary(value)
    assert found == expected and type(found) is type(expected)


def test_large_and_endless_values_stay_small():
    endless = {"n": 1}
    endless["again"] = endless
    wide = {a: dict.fromkeys(range(400), 0) for a in range(400)}
    for value in endless, wide, "x" * 10**6, list(range(10**5)), dict.fromkeys(range(10**5)):
        assert len(json.dumps(summary(value))) < 10_000


def test_a_call_has_a_bound_on_its_tasks_and_on_their_values(monkeypatch):
    monkeypatch.setattr(summaries, "_MOST_FIELDS_IN_CALL", 4)
    summarizer = Summarizer(is_wanted=True)
    assert summarizer.of(DESCRIBED_TASKS, 1, True) is None
    assert [summarizer.of(0, (1, 2), True) for _ in range(3)][1:] == [
        {"0": 1, "1": 2},
        "<left out>",
    ]


def test_arguments_go_by_their_names():
    def fit(lr, depth, *more, seed=0):
        pass

    assert named_arguments((1, 2, 3), "star", fit) == {"lr": 1, "depth": 2, 2: 3}
    assert named_arguments(((1,), {"seed": 4}), "apply", fit) == {"lr": 1, "seed": 4}
    assert named_arguments((({"lr": 1},), {}), "apply", fit) == {"lr": 1}
    assert named_arguments((1, 2), "star", pow) == {0: 1, 1: 2}
    assert named_arguments(((), {}), "apply", fit) is None
