"""What a release offered is still there. It may have gained names, flags and optional arguments."""

import json
import sys
from pathlib import Path

import pytest

from support.apps import app, shown

TESTS = Path(__file__).parents[1]
STATUS_FIELDS = {
    None: "format run script started time state tasks gpus running jobs waiting"
    " age computing pending_commands",
    "tasks": "queued running done restored failed retries",
    "gpus": "id uuid name state reason tasks memory_used memory_total utilization busy_share",
    "running": "task function host gpus attempt seconds",
    "jobs": "id function total done restored failed queued running seconds progress",
    "waiting": "job function tasks reason",
}
ADDED_BY_THE_READER = {"format", "age", "computing", "pending_commands"}


def assert_kept(released, current, path):
    if path[-1] == "call":
        assert_call_is_kept(released, current, path)
    elif isinstance(released, dict):
        for key, value in released.items():
            assert key in current, (*path, key)
            assert_kept(value, current[key], (*path, key))
    elif isinstance(released, list):
        assert set(released) <= set(current), path
    else:
        assert released == current, path


def assert_call_is_kept(released, current, path):
    positional = [parameter for parameter in released if parameter[1].startswith("POSITIONAL")]
    assert current[: len(positional)] == positional, path
    assert all(parameter in current for parameter in released), path
    added = [parameter for parameter in current if parameter not in released]
    assert all(default is not None or kind.startswith("VAR") for _, kind, default in added), path


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_names_signatures_options_settings_and_flags(local, release):
    pinned = TESTS / "data" / f"interface-{release}.json"
    current = local.spawn(sys.executable, TESTS / "support" / "interface.py").wait(check=True)
    assert_kept(json.loads(pinned.read_text()), json.loads(current.output), ("interface",))


def test_status_fields_and_a_futures_attributes(local):
    local.driver.set(1)
    body = """
        futures = [pool.apply_async(hold, [name]) for name in "ab"]
        until(lambda: connect().status()["waiting"], charm.sleep)
        show([pool.status(), connect().status()])
        Path("release").touch()
        show([futures[0].get(), futures[0].task_id, futures[0].host, futures[0].gpu_ids])
    """
    (inside, outside), attributes = shown(local.run(app(body), 2))
    assert attributes == ["a", "1.0", local.hosts[0], [0]]
    for status, absent in (inside, ADDED_BY_THE_READER), (outside, set()):
        for part, fields in STATUS_FIELDS.items():
            found = status if part is None else status[part]
            assert set(fields.split()) - absent <= set(found[0] if type(found) is list else found)
