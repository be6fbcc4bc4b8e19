"""Reports, labels and logs in real runs."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from charm_gpusched.runs.records.record import stored_runs
from charm_gpusched.runs.records.trials import read_trials
from support.apps import app, script, shown, start_in, started
from support.cases import FORMS, in_both_forms, until
from support.conditions import require, wait_until


@pytest.fixture(scope="module")
def checks(local_checks):
    return local_checks("trials.py")


@pytest.mark.slow
@pytest.mark.parametrize(("form", "name"), in_both_forms("trials.py"))
def test_check(checks, form, name):
    checks[form].verify(name)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_concurrent_bars_keep_their_marks(checks, form):
    lines = checks[form].output.split("\n")
    bars = [line for line in lines if "%|" in line]
    for line in bars:
        assert re.fullmatch(r"\[\d+\.(0 \S+\] \w+ A|1 \S+\] \w+ B): [^\r\x1b\[]+\[[^\[]*", line)
    assert sum("2/2" in line for line in bars) >= 2 and len(bars) < 50


FAILS = """
    def divide(x):
        print("about to divide")
        return 1 / x
"""


@pytest.mark.parametrize("is_plain", [False, True])
def test_an_uncaught_error_shows_its_traceback_once_and_its_log_outlives_the_run(local, is_plain):
    local.driver.set(1)
    call = "pool.map(divide, [0], label='by zero')"
    if is_plain:
        output = local.start_plain(script(call, FAILS)).wait().output
    else:
        output = local.run(app(call, FAILS), 2, check=False).output
    assert output.count("return 1 / x") == 1, output
    assert re.search(r"task 1.0 \(divide, item 0: by zero\) on GPU \S+ failed: ZeroDiv", output)
    hint = re.search(r"It was at \S+\.py:\d+\. `charm-gpusched (logs 1.0 --run \S+)`", output)

    for words in hint[1].split(), ["logs", "zero", "--follow"]:
        log = local.cli(*words).output
        assert "about to divide" in log and "return 1 / x" in log
    assert "no record that task 1.1" in local.cli("logs", "1.1", check=False).output


@pytest.mark.parametrize("form", ["Charm4py", "plain"])
def test_a_trial_that_is_run_again_after_a_loss_keeps_its_label_reports_and_log(two_hosts, form):
    two_hosts.driver.set(1)
    top = """
        configure(host_timeout=3)
        def train(name):
            here = context()
            print("on", here.host, flush=True)
            answer = here.report(step=10 - here.attempt, **{here.host: 1})
            hold(name)
            return answer
    """
    body = """
        options = {"label": "trial {}".format, "on_report": lambda r: (r.item, r.attempt)}
        show(sorted(pool.map(train, "xy", **options), key=lambda answer: answer[1]))
    """
    program = start_in(form, two_hosts, body, top)
    wait_until(lambda: len(started(two_hosts)) == 2, 90)
    (run,) = stored_runs(two_hosts.state_dir)

    def row(**fields):
        rows = (row for row in run.status()["running"] if row.items() >= fields.items())
        return next(rows, None)

    doomed = wait_until(lambda: row(host="hostb", step=10))
    task, label = doomed["task"], doomed["label"]
    wait_until(run.log_of(task).end)
    assert f"Task {task} on GPU hostb:0" in two_hosts.cli("stack", label).output
    follower = two_hosts.spawn("charm-gpusched", "logs", task, "--follow")
    two_hosts.network.crash("hostb")
    program.wait_for_output("Host hostb is lost")
    (two_hosts.directory / f"release.{row(host='hosta')['label'][-1]}").touch()
    again = wait_until(lambda: row(task=task, attempt=1, step=9))
    assert (again["label"], again["metrics"]) == (label, {"hosta": 1})
    (two_hosts.directory / "release").touch()
    assert shown(program.wait(check=True))[0][1] == [label[-1], 1]

    trial = read_trials(run.status(), run.events())[task]
    assert (trial.label, trial.step, trial.metrics) == (label, 9, {"hosta": 1})
    assert [(point.attempt, point.step) for point in trial.points] == [(0, 10), (1, 9)]
    log = follower.wait(check=True).output
    assert log.startswith("on hostb\n--- attempt 1\non hosta\n--- attempt 0 lost: Host hostb"), log


def test_the_other_host_sees_optunas_trials_beside_their_gpus(two_hosts):
    for module in "optuna", "sklearn", "torch":
        require(find_spec(module), f"the example needs {module}")
    two_hosts.driver.set(1)
    source = (Path(__file__).parents[2] / "examples" / "optuna_search.py").read_text()
    source = source.replace("    model = nn", '    print("width", width)\n    model = nn')
    search = two_hosts.start(source, 4, args=[10_000])
    search.wait_for_output("A new study created", timeout=120)
    (run,) = until(lambda: stored_runs(two_hosts.state_dir))

    watch = two_hosts.spawn("charm-gpusched", "status", "--watch", host="hostb")
    trial = r"width=\d+, learning_rate=\S+  step \d+, accuracy=[01]"
    for gpu in "hosta:0", "hostb:0":
        until(lambda gpu=gpu: re.search(rf"{gpu} .* busy .* {trial}", watch.output), timeout=150)
    until(lambda: re.search(r"after 1?\d epochs", search.output), timeout=150)
    number, epochs = re.search(r"trial (\d+): \S+ \S+ after (1?\d) epochs", search.output).groups()

    def curve():
        trial = read_trials(run.status(), run.events()).get(f"1.{number}")
        return trial and [point.step for point in trial.points]

    until(lambda: curve() == list(range(1, int(epochs) + 1)))
    log = two_hosts.spawn("charm-gpusched", "logs", "1.0", host="hostb").wait(check=True)
    assert re.fullmatch(r"width \d+\n", log.output)
    two_hosts.kill(search.charmrun)
    watch.wait(check=True)
