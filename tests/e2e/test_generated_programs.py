"""Generated programs give what the plain call gives. GENERATED_PROGRAMS=10000 runs that many."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from support.generated import driver
from support.generated.faults import FAULTS
from support.generated.generator import program

PROGRAMS = int(os.environ.get("GENERATED_PROGRAMS", 80))
FIRST = int(os.environ.get("GENERATED_FIRST", 0))
AT_ONCE = {"plain": 150, "Charm4py": 50}


def compare(machines, form, first, count, **env):
    """Return the number of calls, the errors that name their cause, and all other differences."""
    # As a copy, since all that is near a program's own modules is pinned with them.
    shutil.copytree(
        Path(driver.__file__).parent, machines.directory / "generated", dirs_exist_ok=True
    )
    script = machines.write("app.py", "import generated.driver\ngenerated.driver.main(globals())")
    machines.driver.set(2)
    outcomes = {}
    for each in "serial", form:
        command = [script, each, first, count]
        command = (
            ["charmrun", "+p3", *command, "++local"]
            if each == "Charm4py"
            else [sys.executable, *command]
        )
        machines.spawn(*command, env=env if each == form else {}).wait(600, check=True)
        outcomes[each] = json.loads((machines.directory / f"{each}.json").read_text())
    calls, refused, wrong = 0, [], []
    for seed, expected in outcomes["serial"].items():
        for number, (right, found) in enumerate(zip(expected, outcomes[form][seed], strict=True)):
            assert all(right), f"Program {seed} fails as a serial one."
            calls += 1
            names_the_lock = all(
                w in found for w in ("SerializationError", f"store_{seed}_", "lock")
            )
            if found != right:
                (refused if names_the_lock else wrong).append((int(seed), number, right, found))
    return calls, refused, wrong


@pytest.mark.parametrize("form", ["plain", "Charm4py"])
def test_each_result_is_that_of_the_plain_call(local, form):
    in_plain = PROGRAMS * 3 // 4
    seeds = range(FIRST, FIRST + PROGRAMS)
    seeds = seeds[:in_plain] if form == "plain" else seeds[in_plain:]
    calls = errors = 0
    for first in seeds[:: AT_ONCE[form]]:
        made, refused, wrong = compare(local, form, first, min(AT_ONCE[form], seeds.stop - first))
        assert not wrong, "\n".join([*map(str, wrong[:5]), *program(wrong[0][0])])
        calls, errors = calls + made, errors + len(refused)
    print(f"{form}: {len(seeds)} programs, {calls} calls, {errors} errors that name their cause")
    assert errors < calls / 25


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_noticed(local, fault):
    _, _, wrong = compare(local, "plain", 0, 15, FAULT=fault)
    assert any(isinstance(found, list) for *_, found in wrong)
