"""Serial scripts port by changing two lines, and then give the same numbers."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.conditions import require

SERIAL = Path(__file__).with_name("serial")
JOBLIB = """
import charm_gpusched, joblib
charm_gpusched.register_joblib()
joblib.parallel_config("charm_gpusched")
"""


def numbers_of(machines, source, tasks=0):
    program = machines.spawn(sys.executable, machines.write("app.py", source)).wait(300, check=True)
    assert not tasks or f"{tasks} tasks done, 0 failed" in program.output
    lines = [line.split()[1:] for line in program.output.splitlines() if line.startswith("= ")]
    return [float(word) for line in lines for word in line]


def serial_and_ported(machines, name, old, new, tasks):
    """Run a script as it is, and on two GPUs with one more import and one line changed."""
    machines.driver.set(2)
    source = (SERIAL / name).read_text()
    assert source.count(old) == 1
    ported = f"from charm_gpusched import pool\n{source.replace(old, new)}"
    return numbers_of(machines, source), numbers_of(machines, ported, tasks)


def test_a_pytorch_sweep(local):
    require(find_spec("torch"), "this test needs torch")
    change = "[train(config) for config in configs]", "pool.map(train, configs)"
    serial, ported = serial_and_ported(local, "sweep.py", *change, tasks=6)
    assert ported == serial and len(set(serial[2::3])) == 6


def test_embeddings_into_a_memmap(local):
    require(find_spec("torch") and find_spec("transformers"), "this test needs transformers")
    # The script downloads its model, in whichever way this machine is set up to.
    prefixes = "HF_", "SSL_CERT_", "REQUESTS_CA_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"
    local.environment |= {k: v for k, v in os.environ.items() if k.upper().startswith(prefixes)}
    local.environment.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    arguments = "(embed, range(0, len(SENTENCES), BATCH))"
    change = f"list(map{arguments})", f"pool.map{arguments}"
    serial, ported = serial_and_ported(local, "embeddings.py", *change, tasks=6)
    # A runner has fewer threads than the script alone, which can change how sums are rounded.
    assert ported == pytest.approx(serial, abs=1e-5)
    assert len(serial) == 2 * 12 * 384 and len(set(serial)) > 9000


def test_a_scikit_learn_search(local):
    require(find_spec("sklearn") and find_spec("pandas"), "this test needs scikit-learn and pandas")
    change = "list(map(evaluate, candidates))", "pool.map(evaluate, candidates)"
    serial, ported = serial_and_ported(local, "search.py", *change, tasks=8)
    assert ported == serial and len(set(serial)) == 8

    under_joblib = JOBLIB + (SERIAL / "search.py").read_text()
    assert numbers_of(local, under_joblib, tasks=24) == serial
