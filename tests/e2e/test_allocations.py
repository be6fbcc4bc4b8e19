"""One `Pool` over SLURM jobs that come and go. hosta plays the login node."""

import json
import re
import shutil
import sys

import pytest

from support import roles, stranger
from support.apps import held, script, shown, started
from support.batch_jobs import queue
from support.conditions import wait_until
from support.network import ADDRESSES, HOSTS

ONE_GPU = "--nodelist=hostb --gpus=1 --time=20"


def block(cluster, gpus, *options):
    """Submit somebody else's job, and return its number."""
    command = "sbatch", "--parsable", "--nodelist=hostb", f"--gpus={gpus}", *options
    return cluster.spawn(*command, "--wrap", "sleep 600").wait(check=True).output.strip()


def start(cluster, body, *args):
    cluster.write("app.py", script(body))
    return cluster.spawn(sys.executable, "-u", "app.py", *args)


def wait_for_attempts(cluster, program, count):
    wait_until(lambda: len(started(cluster)) >= count, 120, lambda: program.output)


def status(cluster):
    return json.loads(cluster.cli("status", "--json").output)


SWEEP = """
    import random
    import numpy as np

    def trial(number, table):
        import helper
        first_draw = context().directory / "first"
        if not first_draw.exists():
            first_draw.write_text(str(random.random()))
        elif context().attempt:
            Path(f"resumed.{number}").touch()
        drawn = np.random.rand(20_000) * table[number] * helper.SCALE
        hold(number)
        return first_draw.read_text(), drawn

    random.seed(1)
    np.random.seed(2)
    with Pool(**json.loads(sys.argv[1]), host_timeout=10) as pool:
        table = pool.put(np.arange(1.0, 200_000))
        results = pool.starmap(trial, [(n, table) for n in range(8)], checkpoint="ck", retries=0)
    show([[first, drawn.sum()] for first, drawn in results])
"""


def test_a_seeded_sweep_over_many_jobs_gives_the_numbers_of_one_gpu(cluster, slurm):
    cluster.write("helper.py", "SCALE = 3")
    release = cluster.write("release", "")
    on_one_gpu = shown(start(cluster, SWEEP, '{"processes": 1}').wait(check=True))
    assert len({total for _, total in on_one_gpu[0]}) == 8
    shutil.rmtree(cluster.directory / "ck")
    for path in release, *cluster.directory.glob("started.*"):
        path.unlink()

    program = start(cluster, SWEEP, json.dumps({"slurm": ONE_GPU, "allocations": 2}))
    wait_for_attempts(cluster, program, 2)
    cluster.write("helper.py", "SCALE = 4000")
    jobs = set(queue(cluster))
    cluster.spawn("scontrol", "update", f"job={min(jobs)}", "EndTime=now+1").wait(check=True)
    wait_for_attempts(cluster, program, 3)
    jobs.update(queue(cluster))
    assert "time limit" in program.output

    urgent = block(cluster, 4, "--partition=urgent", "--nodes=1")
    program.wait_for_output("preempted", count=2)
    assert status(cluster)["gpus"] == []
    cluster.spawn("scancel", urgent).wait(check=True)
    wait_for_attempts(cluster, program, 5)
    jobs.update(queue(cluster))

    with slurm.outage():
        for number in 0, 1:
            cluster.write(f"release.{number}", "")
        wait_for_attempts(cluster, program, 7)
        cluster.kill(roles.worker_of(*held(cluster, "2.*")))
        program.wait_for_output("controller does not answer", 90)
    wait_for_attempts(cluster, program, 8)
    jobs.update(queue(cluster))

    cluster.write("release", "")
    assert shown(program.wait(check=True)) == on_one_gpu
    assert len(jobs) == 6 and len(list(cluster.directory.glob("resumed.*"))) == 3
    wait_until(lambda: not queue(cluster), 90)
    cluster.wait_until_no_process_is_left(60)


def test_jobs_are_asked_for_and_given_back_as_the_work_needs(cluster):
    blocker = block(cluster, 3)
    wait_until(lambda: queue(cluster, "--states=R"))
    body = f"""
        with Pool(slurm={ONE_GPU!r}, allocations=3, idle_timeout=1) as pool:
            show([pool.size, pool.status()["allocations"]["jobs"]])
            show(pool.map(hold, "abc"))
            until(lambda: not pool.status()["allocations"]["jobs"])
            show(pool.size)
            until(Path("again").exists)
            show(pool.apply(where, [0])[0])
    """
    program = start(cluster, body)
    wait_for_attempts(cluster, program, 1)

    def has_one_running_and_two_waiting():
        jobs = status(cluster)["allocations"]["jobs"]
        return [job["state"] for job in jobs if job["seconds_left"] or job["reason"]] == [
            "running",
            "queued",
            "queued",
        ]

    wait_until(has_one_running_and_two_waiting, explain=lambda: status(cluster))
    cluster.write("release", "")
    wait_until(lambda: len(shown(program)) == 3, explain=lambda: program.output)
    wait_until(lambda: queue(cluster) == [blocker])
    cluster.write("again", "")
    assert shown(program.wait(check=True)) == [[0, []], list("abc"), 0, "hostb"]


def test_jobs_on_two_nodes_keep_their_groups_and_their_ports_to_themselves(cluster):
    body = """
        def rank(item):
            hold(f"{item[0]}-{context().rank}")
            return os.environ["SLURM_JOB_ID"], context().host, item[1]

        with Pool(slurm="--nodes=2 --gpus-per-node=1", allocations=2) as pool:
            large = os.urandom(2**20)
            pair = PlacementGroup([Resources()] * 2)
            for ranks in pool.map(rank, [("a", large), ("b", large)], resources=pair):
                jobs, hosts, items = zip(*ranks)
                show([len(set(jobs)), sorted(hosts), set(items) == {large}])
            with raises(UnschedulableError):
                pool.apply(abs, [1], resources=PlacementGroup([Resources()] * 3))
    """
    program = start(cluster, body)
    wait_for_attempts(cluster, program, 4)
    for host in HOSTS:
        ports = [p for p in cluster.network.ports(host, "udp") if p.address[0] == ADDRESSES[host]]
        assert len(ports) == 4
        stranger.assert_dropped(cluster, host, ports, "hostb")
    cluster.write("release", "")
    assert shown(program.wait(check=True)) == [[1, list(HOSTS), True]] * 2
    assert "TCP" not in program.output


def test_a_cancelled_job_is_not_replaced_and_the_call_fails_without_any(cluster):
    body = f"""
        with Pool(slurm={ONE_GPU!r}, allocations=2) as pool:
            with raises(GpuSchedError, "cancelled", "resume"):
                pool.map(hold, "abc", retries=0)
            until(Path("again").exists)
            pool.resume("allocations")
            show(pool.apply(abs, [-1]))
    """
    program = start(cluster, body)
    wait_for_attempts(cluster, program, 2)
    first, second = queue(cluster)
    cluster.spawn("scancel", first).wait(check=True)
    program.wait_for_output("cancelled")
    for name in "ab":
        cluster.write(f"release.{name}", "")
    wait_until(lambda: started(cluster, "c.*"), explain=lambda: program.output)
    assert queue(cluster) == [second]
    cluster.spawn("scancel", second).wait(check=True)
    cluster.write("again", "")
    assert shown(program.wait(90, check=True)) == [1]


@pytest.mark.parametrize(
    ("options", "cause", "submitted"),
    [("--partition=nowhere", "invalid partition", 0), ("--nodelist=hostb", "no GPU", 3)],
    ids=["refused", "cannot start"],
)
def test_after_three_failures_the_pool_stops_asking(cluster, options, cause, submitted):
    body = f"""
        with Pool(slurm={options!r}, allocations=8, host_timeout=4, require_gpus=True) as pool:
            for _ in range(2):
                with raises(GpuSchedError, {cause!r}):
                    pool.map(abs, range(100))
    """
    before = block(cluster, 1)
    start(cluster, body).wait(90, check=True)
    assert int(block(cluster, 1)) - int(before) - 1 == submitted


def test_a_killed_caller_leaves_only_other_peoples_jobs(cluster):
    blocker = block(cluster, 3)
    wait_until(lambda: queue(cluster, "--states=R"))
    program = start(cluster, f"Pool(slurm={ONE_GPU!r}, allocations=3).map(hold, 'abc')")
    wait_for_attempts(cluster, program, 1)
    wait_until(lambda: len(queue(cluster, "--states=PD")) == 2)
    cluster.kill(program)
    wait_until(lambda: queue(cluster) == [blocker], 30)
    wait_until(lambda: not cluster.processes("hosta"), 30, lambda: cluster.processes("hosta"))


def test_exec_outlives_a_preemption_and_a_cancel_and_is_steered_from_outside(cluster):
    command = 'echo "$SLURM_JOB_ID" >>began; until [ -e release ]; do sleep 0.1; done'
    cluster.write("work.sh", f"{command}; hostname >>done\n")
    cluster.write("sweep.sh", "sh work.sh a\nsh work.sh b\n")
    options = "--slurm", "--nodelist=hostb --gpus=1 --time=20", "--allocations", 2, "--retries=0"
    program = cluster.spawn("charm-gpusched", "exec", *options, "sweep.sh")

    def jobs_after(attempts):
        def began():
            return (path := cluster.directory / "began").exists() and path.read_text().split()

        wait_until(lambda: len(began() or ()) >= attempts, 120, lambda: program.output)
        return began()[-2:]

    first, second = jobs_after(2)
    wait_until(lambda: re.search(rf"\n{second} +running +1\dm", cluster.cli("status").output))
    cluster.spawn("scancel", first).wait(check=True)
    wait_until(lambda: "keeps at most 1 job" in cluster.cli("status").output)
    assert "may keep 2 SLURM jobs" in cluster.cli("resume", "allocations").output
    jobs_after(3)
    urgent = "--partition=urgent", "--nodelist=hostb", "--exclusive", "--wrap=true"
    cluster.spawn("sbatch", *urgent).wait(check=True)
    assert not {first, second} & set(jobs_after(5))
    cluster.write("release", "")
    assert "2 tasks done, 0 failed" in program.wait(90, check=True).output
    assert (cluster.directory / "done").read_text() == "hostb\nhostb\n"
    cluster.cli("report", "--trace", "--output", "trace.json")
    events = json.loads((cluster.directory / "trace.json").read_text())["traceEvents"]
    fates = [event["args"]["state"] for event in events if event["name"] == "granted"]
    assert sorted(fates)[:3] == ["cancelled", "preempted", "preempted"]
    wait_until(lambda: not queue(cluster))
