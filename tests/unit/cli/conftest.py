import argparse

import pytest

from charm_gpusched.cli import control, report, results, runs
from charm_gpusched.runs.records import record
from support.records import MadeUpRun


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("CHARM_GPUSCHED_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(record, "STALE_SECONDS", 600)  # These runs do not keep publishing.
    monkeypatch.setattr("charm_gpusched.runs.records.results._PATIENCE_SECONDS", 0)
    monkeypatch.setattr("charm_gpusched.runs.records.results._own_run", None)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "state"


@pytest.fixture
def run(state):
    made_up = MadeUpRun(state)
    yield made_up
    made_up.record.close()


@pytest.fixture
def command(state, capsys):
    parser = argparse.ArgumentParser()
    subparsers = parser.add_subparsers()
    for module in control, report, results, runs:
        module.add_commands(subparsers)

    def call(*words):
        args = parser.parse_args(words)
        assert args.handler(args) == 0
        out, call.notes = capsys.readouterr()
        return out

    return call
