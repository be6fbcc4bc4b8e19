"""What a launcher reports of its SLURM job, and that the job always leaves the queue."""

import json
import math
import signal
import sys
from pathlib import Path

import pytest

from support import daemons
from support.batch_jobs import queue
from support.conditions import wait_until

PROGRAM = Path(__file__).with_name("programs") / "allocating.py"
ALL_OF_HOSTB = "--nodelist=hostb", f"--gpus={daemons.GPUS_PER_NODE}"
LATER = "--begin=now+1hour"
PROLOGS = "Prolog", "PrologSlurmctld"
"""Each of these fails for the jobs in a partition of its name."""


@pytest.fixture(scope="module")
def slurm(slurm_network, tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    settings = ["MessageTimeout=3"]
    for name in PROLOGS:
        (folder / name).write_text(f'#!/bin/sh\n[ "$SLURM_JOB_PARTITION" != {name} ]\n')
        (folder / name).chmod(0o755)
        settings += f"{name}={folder / name}", f"PartitionName={name} Nodes=ALL"
    with daemons.slurm(slurm_network, folder, settings) as running:
        yield running


def run(cluster, *command):
    return cluster.spawn(*command).wait(check=True).output


class Launcher:
    def __init__(self, cluster, *options, env=None):
        self._cluster = cluster
        self.program = cluster.spawn(sys.executable, PROGRAM, *ALL_OF_HOSTB, *options, env=env)

    def news(self, kind):
        lines = [line for line in self.program.output.splitlines() if line.endswith("}")]
        return [news for news in map(json.loads, lines) if news["kind"] == f"Slurm{kind}"]

    def wait_for(self, kind):
        return wait_until(lambda: self.news(kind), 60, lambda: self.program.output)[0]

    def wait_until_it_runs(self):
        wait_until((self._cluster.directory / "alive").exists, 60, lambda: self.program.output)
        return self.wait_for("Granted")["job"]

    def ending(self):
        self.program.wait(90)
        (ended,) = self.news("Ended")
        return ended


def wait_until_nothing_is_left(cluster):
    cluster.wait_until_no_process_is_left(60)
    wait_until(lambda: not queue(cluster))


def test_a_job_is_queued_granted_and_released(cluster):
    launcher = Launcher(cluster, LATER, "--time=10", env={"SQUEUE_PARTITION": "urgent"})
    job = launcher.wait_for("Queued")["job"]
    launcher.program.wait_for_output("BeginTime, expected to start at 20")
    run(cluster, "scontrol", "update", f"job={job}", "StartTime=now")
    assert 500 < launcher.wait_for("Granted")["seconds_left"] <= 600
    assert launcher.wait_until_it_runs() == job
    cluster.write("release", "")
    assert launcher.ending()["how"] == "released"
    assert launcher.program.returncode == 0
    wait_until_nothing_is_left(cluster)


def test_a_refusal_gives_slurms_reason(cluster):
    ended = Launcher(cluster, "--partition=nowhere").ending()
    assert ended["how"] == "refused"
    assert "invalid partition" in ended["message"]
    wait_until_nothing_is_left(cluster)


@pytest.mark.parametrize("options", [[], ["--quiet", "--job-name=mine"]])
def test_a_cancel_in_the_queue_is_a_cancel(cluster, options):
    launcher = Launcher(cluster, LATER, *options)
    run(cluster, "scancel", launcher.wait_for("Queued")["job"])
    assert launcher.ending()["how"] == "cancelled"


@pytest.mark.parametrize(
    ("partition", "command", "how"),
    [
        ("all", "scancel {}", "cancelled"),
        ("all", "scontrol update job={} EndTime=now+1", "time limit"),
        ("all", "sbatch --partition=urgent --nodelist=hostb --gpus=1 --wrap=true", "preempted"),
        ("graceful", "sbatch --partition=urgent -w hostb --gpus=1 --wrap=true", "preempted"),
    ],
)
def test_slurms_cause_is_reported_once_the_jobs_processes_have_gone(
    cluster, partition, command, how
):
    launcher = Launcher(cluster, f"--partition={partition}")
    job = launcher.wait_until_it_runs()
    assert launcher.wait_for("Granted")["seconds_left"] == math.inf
    run(cluster, *command.format(job).split())
    if how == "cancelled":
        cluster.write("fail", "")  # A launcher may notice before the step has ended.
    ended = launcher.ending()
    assert (ended["how"], ended["alive"]) == (how, False)
    assert job not in queue(cluster)


def test_a_node_that_goes_down_is_a_failure(cluster):
    launcher = Launcher(cluster)
    launcher.wait_until_it_runs()
    run(cluster, "scontrol", "update", "node=hostb", "state=down", "reason=test")
    try:
        cluster.write("fail", "")
        ended = launcher.ending()
    finally:
        run(cluster, "scontrol", "update", "node=hostb", "state=resume")
    assert ended["how"] == "failed"
    assert "NODE_FAIL" in ended["message"]


@pytest.mark.parametrize("prolog", PROLOGS)
def test_a_prolog_that_fails_is_no_cancel(cluster, prolog):
    try:
        ended = Launcher(cluster, f"--partition={prolog}").ending()
    finally:
        cluster.spawn("scontrol", "update", "node=hostb", "state=resume").wait()
    assert ended["how"] == "failed"
    assert prolog in ended["message"]


def test_a_failure_of_our_own_is_reported_once_the_job_is_over(cluster):
    launcher = Launcher(cluster)
    launcher.wait_until_it_runs()
    cluster.write("fail", "")
    ended = launcher.ending()
    assert (ended["how"], ended["message"]) == ("failed", "The body has failed.")
    assert not ended["alive"]
    assert not queue(cluster)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_takes_only_our_jobs_out_of_the_queue(cluster, number):
    other = run(cluster, "sbatch", "--parsable", LATER, "--wrap=true").split()
    running = Launcher(cluster)
    running.wait_until_it_runs()
    waiting = Launcher(cluster, "--job-name=mine", "--comment=mine")
    waiting.wait_for("Queued")
    for launcher in waiting, running:
        cluster.send_signal(launcher.program, number)
        if number == signal.SIGTERM:
            assert launcher.ending()["how"] == "released"
    cluster.wait_until_no_process_is_left(60)
    wait_until(lambda: queue(cluster) == other)


def test_jobs_live_through_an_outage_and_those_given_back_in_it_leave_afterwards(cluster, slurm):
    running = Launcher(cluster, "--nodelist=hosta")
    kept = [running.wait_until_it_runs()]
    waiting, withdrawn, killed = launchers = [Launcher(cluster, LATER) for _ in range(3)]
    kept += [launcher.wait_for("Queued")["job"] for launcher in launchers][:1]
    with slurm.outage():
        cluster.send_signal(withdrawn.program, signal.SIGTERM)
        cluster.kill(killed.program)
        refused = Launcher(cluster).ending()
        assert withdrawn.ending()["how"] == "released"
    assert refused["how"] == "refused"
    assert "controller does not answer" in refused["message"]
    wait_until(lambda: sorted(queue(cluster)) == sorted(kept), 60)
    assert not running.news("Ended")
    run(cluster, "scontrol", "update", f"job={kept[1]}", "StartTime=now")
    assert waiting.wait_for("Granted")["job"] == kept[1]


def test_a_failure_in_an_outage_is_reported_after_host_timeout(cluster, slurm):
    launcher = Launcher(cluster, env={"HOST_TIMEOUT": 1})
    launcher.wait_until_it_runs()
    with slurm.outage():
        cluster.write("fail", "")
        assert launcher.ending()["how"] == "failed"
    wait_until_nothing_is_left(cluster)


def test_a_submission_that_times_out_but_goes_through_is_withdrawn(cluster, slurm):
    before = queue(cluster, "--states=CANCELLED")
    with slurm.overload():
        assert Launcher(cluster, LATER).ending()["how"] == "refused"
    wait_until_nothing_is_left(cluster)
    assert set(queue(cluster, "--states=CANCELLED")) - set(before)
