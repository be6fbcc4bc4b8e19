"""What a pool whose SLURM jobs come and go shows in the terminal, the notebook and the trace."""

import json

import pytest

from charm_gpusched.api import notebook
from charm_gpusched.base.model.slurm_jobs import SlurmEnd
from charm_gpusched.cli.exec import file_run
from charm_gpusched.cli.main import main
from charm_gpusched.runs.views.progress import progress_line, summary_lines
from support.slurm_records import RecordedSimulation, three_jobs

MARKUP = "<b>[red]\x1b[2J"


def lines(text):
    return [" ".join(line.split()) for line in text.splitlines() if line]


@pytest.fixture
def waiting(state):
    """A pool whose first job is in the queue."""
    sim = RecordedSimulation(state, 1)
    sim.submit(5)
    sim.pass_time(1)
    sim.queue(1, "Priority")
    sim.publish()
    yield sim
    sim.run.record.close()


@pytest.fixture
def working(state):
    sim = three_jobs(state, MARKUP)
    yield sim
    sim.run.record.close()


def test_a_pool_without_a_gpu_says_why_it_waits(waiting, command):
    assert lines(command("status"))[2:5] == [
        "SLURM jobs: 1 of at most 1",
        "SLURM JOB STATE TIME LEFT GPUS HOSTS REASON",
        "1 queued - - Priority",
    ]
    status = waiting.publish()
    line = progress_line(status["jobs"][0], status)
    assert line == "job1: 0/5 done, no worker; SLURM jobs: 1 queued (Priority)"
    assert summary_lines(status)[1:] == ["No SLURM job has started."]
    assert notebook.describe_workers(waiting.cluster) == "no worker"
    assert notebook.pool_html("no worker", status).count("<table>") == 1


def test_a_pool_that_asks_for_no_more_says_why(waiting, command):
    waiting.end(1, SlurmEnd.REFUSED, "The account <a> is closed.")
    status = waiting.publish()
    assert "The account <a> is closed. The pool asks for no other job" in command("status")
    assert "The account &lt;a&gt; is closed." in notebook.pool_html("no worker", status)
    assert progress_line(status["jobs"][0], status).endswith("no worker; no SLURM job")


def test_each_job_has_its_time_left_and_slurms_text_stays_text(working, command):
    assert lines(command("status"))[4:6] == ["2 running 9m20s 1 a", r"3 queued - - <b>[red]\x1b[2J"]
    status = json.loads(command("status", "--json"))
    assert [(gpu["id"], gpu["busy_share"]) for gpu in status["gpus"]] == [("a@2:0", 0.75)]
    assert progress_line(status["jobs"][0], status).endswith(
        r"1/1 GPUs busy; SLURM jobs: 1 running (ends in 9m20s), 1 queued (<b>[red]\x1b[2J)"
    )
    html = notebook.pool_html("1 GPU", status)
    assert "<td>9m20s</td>" in html and "<td>&lt;b&gt;[red]" in html and "<b>[red]" not in html


def test_the_summary_counts_each_gpu_while_it_was_granted(working, command):
    line = "Time in tasks: 67% of 1m00s, summed over the workers of all SLURM jobs."
    assert summary_lines(working.publish())[1:] == [line]
    working.run.end(100)
    assert line in command("status")
    assert "TIME LEFT" not in command("status")


def test_the_time_of_an_interrupted_task_is_time_in_tasks(working):
    working.pass_time(20)
    working.end(2, SlurmEnd.PREEMPTED)
    assert working.publish()["granted"] == {"seconds": 80, "busy_share": 0.75}


def test_the_trace_has_each_jobs_time_in_the_queue_and_on_its_nodes(working, command, tmp_path):
    command("report", "--trace", "--output", "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["name"] in ("queued", "granted")]
    assert [
        (one["tid"], one["name"], (one["ts"] + one["dur"]) / 1e6, one["args"]["state"])
        for one in slices
    ] == [
        (1, "queued", 10, "preempted"),
        (1, "granted", 30, "preempted"),
        (2, "queued", 60, "running"),
        (2, "granted", 100, "running"),
        (3, "queued", 100, "queued"),
    ]


@pytest.mark.parametrize("words", [["--slurm", "--gpus=1"], ["--slurm=--gpus=1"]])
def test_exec_takes_options_for_slurm_that_look_like_its_own(state, monkeypatch, words):
    calls = []
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr(file_run, "run", lambda *arguments: calls.append(arguments) or 0)
    assert main(["exec", *words, "--allocations", "3", "--gpus=0.5", "sweep.sh"]) == 0
    ((file, options, _, *where),) = calls
    assert (file, options["resources"].gpus, where) == ("sweep.sh", 0.5, ["--gpus=1", 3])


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["--allocations=3"], "Give both"),
        (["--slurm=-N1", "--cpu-workers=2"], "Leave --cpu-workers out"),
        (["--slurm", "gpus=1"], "give options for salloc"),
        (["--slurm=-N1", "--allocations=501"], "above the limit"),
    ],
)
def test_exec_refuses_bad_options_for_slurm_at_once(state, monkeypatch, capsys, words, advice):
    monkeypatch.setattr("os.environ", {})
    assert main(["exec", *words, "--dry-run", "sweep.sh"]) == 1
    assert advice in capsys.readouterr().err
