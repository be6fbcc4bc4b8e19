"""Runs each example as its docstring says. The GPUs are fake, so torch computes on the CPU."""

import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import nbformat
import pytest

from support.conditions import require
from support.kernels import Kernel

EXAMPLES = Path(__file__).parents[2] / "examples"


def require_modules(*names):
    for name in names:
        require(find_spec(name), f"this example needs {name}")


def run_example(machines, name, *args, gpus):
    machines.driver.set(gpus)
    return machines.cli("run", EXAMPLES / name, *args, timeout=240).output


def hub_environment():
    """The variables by which Hugging Face's client finds its hub, and trusts it."""
    wanted = r"HF_\w+|SSL_CERT_\w+|\w+_CA_BUNDLE|\w+_PROXY"
    return {name: os.environ[name] for name in os.environ if re.fullmatch(wanted, name, re.I)}


def test_quickstart_uses_the_gpus_of_both_hosts_under_plain_charmrun(two_hosts):
    two_hosts.driver.set(1)
    output = two_hosts.run((EXAMPLES / "quickstart.py").read_text(), pes=4).output

    trials = re.findall(r"learning rate (\S+): loss (\S+) on (\w+), GPUs \[0\]", output)
    assert len(trials) == 5, output
    assert {host for _, _, host in trials} == {"hosta", "hostb"}
    for rate, loss, _ in trials:
        assert float(loss) == pytest.approx(25 * (1 - 2 * float(rate)) ** 200, rel=0.01)


def test_optuna_search_trains_for_fewer_epochs_than_without_pruning(local):
    require_modules("optuna", "sklearn", "torch")
    output = run_example(local, "optuna_search.py", 8, gpus=1)

    pattern = r"^trial (\d): accuracy (\S+) after (\d+) epochs on \S+, GPUs \[0\]"
    numbers, accuracies, epochs = zip(*re.findall(pattern, output, re.MULTILINE), strict=True)
    assert numbers == tuple("01234567"), output
    assert "8 tasks done, 0 failed" in output
    assert epochs[:2] == ("20", "20") and (total := sum(map(int, epochs))) < 140, output
    assert f"trained for {total} epochs, against 160 without pruning" in output
    best = max(float(a) for a, count in zip(accuracies, epochs, strict=True) if count == "20")
    assert best > 0.8
    assert f"best: accuracy {best:.3f} with {{'width': " in output


def test_batch_inference_loads_its_model_once_for_all_batches(local):
    require_modules("torch")
    output = run_example(local, "batch_inference.py", gpus=1)

    assert output.count("model loaded") == 1, output
    assert "20 tasks done" in output
    assert float(re.search(r"100000 samples, accuracy (\S+)", output)[1]) > 0.95


def test_two_stages_find_the_answers_with_real_models(local):
    require_modules("torch", "transformers")
    local.driver.set(2)
    program = local.spawn(sys.executable, EXAMPLES / "two_stages.py", env=hub_environment())
    output = program.wait(300, check=True).output

    answers = re.findall(r"^[A-Z][\w ]+\? (\w+ \w+ \w+ \w+)", output, re.MULTILINE)
    assert answers == [
        "Jupiter is the largest",
        "Mercury is the only",
        "Water boils at 100",
        "Bees make honey from",
    ], output


def test_ensemble_computes_only_the_members_that_are_missing(local):
    for count, computed in (4, ["0", "1", "2", "3"]), (6, ["4", "5"]):
        output = run_example(local, "ensemble.py", count, gpus=2)

        assert sorted(re.findall(r"simulated member (\d)", output)) == computed, output
        estimate = re.search(rf"diffusion constant (\S+) from {count} members", output)[1]
        assert float(estimate) == pytest.approx(0.5, abs=0.01)


def test_data_parallel_ranks_agree_on_the_weights(local):
    require_modules("torch")
    output = run_example(local, "data_parallel.py", gpus=2)

    ranks = re.findall(r"rank \d on \S+, GPUs \[(\d)\]: weights (\S+) (\S+)", output)
    assert sorted(gpu for gpu, *_ in ranks) == ["0", "1"], output
    first, second = ([float(weight) for weight in weights] for _, *weights in ranks)
    assert first == second == pytest.approx([2, -3], abs=0.05)


def test_cli_sweep_reports_good_and_failed_runs(local):
    require_modules("torch")
    output = run_example(local, "cli_sweep.py", "0.01", "fast", gpus=2)

    assert float(re.search(r"learning rate 0.01: loss (\S+) on cpu", output)[1]) < 0.01
    assert "invalid float value: 'fast'" in output
    assert re.search(r"learning rate fast: failed.*exit status 2", output)


def test_lightning_runs_a_trial_on_each_gpu_and_then_one_across_a_group(local):
    require_modules("lightning")
    output = run_example(local, "lightning_trials.py", gpus=2)

    trials = re.findall(r"learning rate \S+: loss (\S+) on \S+, GPUs \[(\d)\]", output)
    assert len(trials) == 3 and {gpu for _, gpu in trials} == {"0", "1"}, output
    assert float(trials[0][0]) > float(trials[1][0]) > float(trials[2][0])
    ranks = re.findall(r"rank \d/2 on \S+, GPUs \[(\d)\]: weights (\S+) (\S+)", output)
    assert sorted(gpu for gpu, *_ in ranks) == ["0", "1"], output
    first, second = ([float(weight) for weight in weights] for _, *weights in ranks)
    assert first == second == pytest.approx([2, -3], abs=0.05)


def test_hydra_sweep_logs_every_trial_into_each_runs_own_file(local):
    local.driver.set(2)
    overrides = "--multirun", "learning_rates=[0.001,0.01]", "momenta=[0]", "steps=50,100"
    local.spawn(sys.executable, EXAMPLES / "hydra_sweep.py", *overrides).wait(check=True)

    logs = [path.read_text() for path in sorted(local.directory.glob("multirun/**/*.log"))]
    for steps, log in zip((50, 100), logs, strict=True):
        assert len(re.findall(r"momentum 0: loss \S+ on GPUs \[\d\]", log)) == 2, log
        assert f"best: loss {25 * 0.98 ** (2 * steps):.3g} with rate 0.01" in log


def test_the_notebook_runs_from_top_to_bottom(local):
    local.driver.set(2)
    cells = nbformat.read(EXAMPLES / "notebook.ipynb", 4).cells
    with Kernel(local) as kernel:
        shown, _, swept, _ = (kernel.run(c.source) for c in cells if c.cell_type == "code")

    assert shown.result["text/html"].count("<td>idle</td>") == 2
    assert swept.result["text/plain"] == "{0.1: 0.0, 0.01: 0.44, 0.001: 16.75}"
    assert swept.text.count("ran on GPUs") == 3
