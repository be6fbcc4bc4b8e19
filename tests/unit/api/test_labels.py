"""The label that each task is sent with."""

import threading
from dataclasses import dataclass

import numpy as np
import pytest

from charm_gpusched import ConfigError, SerializationError
from charm_gpusched.runs.trials.labels import LONGEST_LABEL
from charm_gpusched.scheduler import messages as m


@dataclass
class Config:
    rate: float
    weights: bytes = b""


class Opaque:
    pass


class Broken:
    def __repr__(self):
        raise RuntimeError


def nothing(*_, **__):
    pass


def labels(connection):
    submitted = (sent for sent in connection.sent if isinstance(sent, m.TasksSubmitted))
    return [label for sent in submitted for label in sent.labels]


@pytest.mark.parametrize(
    ("item", "label"),
    [
        (0.1, "0.1"),
        (None, "None"),
        ("a\n\x1b", r"'a\n\x1b'"),
        ({"rate": 0.1, "layers": [2, 3]}, "{'rate': 0.1, 'layers': [2, 3]}"),
        (Config(0.1), "Config(rate=0.1, weights=b'')"),
        ((np.zeros((300, 400)), 1), "(<ndarray 300x400>, 1)"),
        (list(range(100_000)), f"[{', '.join(map(str, range(20)))}, ...]"),
        (Opaque(), "<Opaque>"),
        (Broken(), "<Broken>"),
    ],
    ids=range(9),
)
def test_the_default_is_a_short_repr(pool, connection, item, label):
    pool.map(nothing, [item])
    assert labels(connection) == [label]


def test_a_long_label_keeps_both_ends(pool, connection):
    pool.map(nothing, ["a" + "x" * 999 + "z", 10**900 + 7, Config(0.5, bytes(2**20))])
    text, number, config = labels(connection)
    assert text.startswith("'ax") and text.endswith("xz'") and number.endswith("07")
    assert config.startswith("Config(rate=0.5, ")
    assert max(map(len, (text, number, config))) <= LONGEST_LABEL


def test_each_kind_of_call_labels_what_the_user_gave(pool, connection):
    pool.starmap(nothing, [(1, "a")])
    pool.apply(nothing, [1], {"rate": 0.5})
    pool.apply(nothing, [2], label="mine\n")
    pool.apply(nothing, [3, 4], label=sum)
    list(pool.imap(nothing, [5], label="n={}".format))
    pool.executor(label=max).submit(nothing, 6, 7).result()
    pool.map(nothing, ["secret"], label="")
    assert labels(connection) == ["1, 'a'", "1, rate=0.5", r"mine\n", "7", "n=5", "7", ""]


def test_labels_stay_with_their_items_past_a_checkpoint(pool, connection, tmp_path):
    pool.map(abs, [2], checkpoint=tmp_path / "saved")
    pool.map(abs, [1, 2, 3], checkpoint=tmp_path / "saved")
    assert labels(connection) == ["2", "1", "3"]


def test_a_label_function_that_raises_costs_no_task(pool, connection, capfd):
    assert pool.map(abs, [0, 1, 0], label=lambda n: 1 / n) == [0, 1, 0]
    assert labels(connection) == ["<int>", "1.0", "<int>"]
    assert capfd.readouterr().err.count("label function has raised ZeroDivisionError") == 1


def test_an_item_that_cannot_travel_is_named_by_its_label(pool, capfd):
    with pytest.raises(SerializationError):
        pool.map(nothing, [("mine", threading.Lock())], label=lambda item: item[0])
    assert "item 0: mine" in capfd.readouterr().err


@pytest.mark.parametrize("option", ["label", "on_report"])
def test_an_option_of_the_wrong_kind_is_refused(pool, option):
    with pytest.raises(ConfigError, match=option):
        pool.map(abs, [1], **{option: 3})
