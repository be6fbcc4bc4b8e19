"""`Pool` inside a SLURM job, and with an allocation of its own. hosta plays the login node."""

import re
import sys

import psutil
import pytest

from support.apps import app, held, script, shown, started
from support.batch_jobs import queue
from support.conditions import wait_until
from support.kernels import Kernel
from support.roles import worker_of

ON_HOSTB = "--nodelist=hostb --gpus-per-node=2"
EVERY_WORKER = """
    def every_worker(pool):
        size = pool.size
        return sorted(pool.map(lambda n: meet("all", n, size) or where(n), range(size)))
"""


def start(cluster, body):
    cluster.write("app.py", script(body, EVERY_WORKER))
    return cluster.spawn(sys.executable, "app.py")


@pytest.mark.parametrize("command", [[sys.executable], ["charm-gpusched", "run"]])
def test_in_a_job_script_it_has_all_of_the_jobs_gpus(cluster, command):
    cluster.write("app.py", script("show(every_worker(Pool()))", EVERY_WORKER))
    job = "--nodes=2", "--gpus-per-node=2", "--output=log", "--wrap", " ".join([*command, "app.py"])
    cluster.spawn("sbatch", *job).wait(check=True)
    wait_until(lambda: not queue(cluster), 90)
    log = (cluster.directory / "log").read_text()
    assert '[["hosta", "0"], ["hosta", "1"], ["hostb", "0"], ["hostb", "1"]]' in log
    assert "srun:" not in log


def test_from_a_login_node_it_says_why_it_waits_and_gives_the_allocation_back(cluster):
    cluster.spawn("sbatch", "--nodelist=hostb", "--gpus=4", "--wrap", "sleep 600").wait(check=True)
    (blocker,) = wait_until(lambda: queue(cluster, "--states=R"))
    cluster.write("lazy.py", "VERSION = 1")
    body = f"""
        with Pool(slurm={ON_HOSTB!r}) as pool:
            show(every_worker(pool))
            assert pool.apply(lambda: __import__("lazy").VERSION) == 1
    """
    program = start(cluster, body)
    program.wait_for_output("waits in the queue: Resources")
    cluster.write("lazy.py", "VERSION = 22")
    cluster.spawn("scancel", blocker).wait(check=True)
    assert shown(program.wait(90, check=True)) == [[["hostb", "0"], ["hostb", "1"]]]
    wait_until(lambda: not queue(cluster), 10)
    cluster.wait_until_no_process_is_left()


@pytest.mark.parametrize("is_granted", [False, True])
def test_a_killed_caller_leaves_an_empty_queue(cluster, is_granted):
    options = ON_HOSTB + ("" if is_granted else " --begin=now+1hour")
    program = start(cluster, f"Pool(slurm={options!r}).map(hold, 'ab')")
    wait_until(lambda: len(started(cluster)) == 2 if is_granted else queue(cluster), 60)
    cluster.kill(program)
    cluster.wait_until_no_process_is_left(timeout=5)
    wait_until(lambda: not queue(cluster), 10)


@pytest.mark.parametrize(
    ("ending", "reason"),
    [("scancel {}", "has ended: .*cancel"), ("scontrol update job={} EndTime=now+1", "time limit")],
)
def test_when_the_allocation_ends_first_calls_fail_with_the_reason(cluster, ending, reason):
    body = f"""
        with Pool(slurm={ON_HOSTB!r}) as pool, raises(GpuSchedError) as caught:
            pool.map(lambda n: n and hold(n), range(3))
        show([str(caught.error), caught.error.partial_results])
    """
    program = start(cluster, body)
    wait_until(lambda: len(started(cluster)) == 2, 60)
    cluster.spawn(*ending.format(*queue(cluster)).split()).wait(check=True)
    ((message, partial_results),) = shown(program.wait(120, check=True))
    assert re.search(rf"SLURM job \d+ .*{reason}", message, re.IGNORECASE), message
    assert partial_results == {"0": 0}


def test_a_request_that_slurm_refuses_says_why(cluster):
    body = """
        with raises(ConfigError, "SLURM gave no allocation", "invalid partition"):
            Pool(slurm="--partition=nowhere")
    """
    start(cluster, body).wait(check=True)


def test_a_notebook_maps_on_another_host_is_interrupted_and_maps_again(cluster):
    definitions = """
        import os, pathlib, time
        from charm_gpusched import Pool, context

        def train(seconds):
            pathlib.Path(f"began-{context().task_id}").touch()
            while len(list(pathlib.Path().glob("began-*"))) % 2:
                time.sleep(0.02)
            time.sleep(seconds)
            return context().host, context().gpu_ids
    """
    both_gpus = "[('hostb', [0]), ('hostb', [1])]"
    with Kernel(cluster) as kernel:
        kernel.run(definitions)
        assert kernel.run("os.uname().nodename").result["text/plain"] == "'hosta'"
        kernel.run(f"pool = Pool(slurm={ON_HOSTB!r})")
        assert kernel.run("sorted(pool.map(train, [0, 0]))").result["text/plain"] == both_gpus
        endless = kernel.start("pool.map(train, [600] * 10)")
        wait_until(lambda: len(list(cluster.directory.glob("began-*"))) == 4)
        kernel.interrupt()
        kernel.read_until(lambda: endless.is_over)
        assert endless.error["ename"] == "KeyboardInterrupt"
        assert kernel.run("sorted(pool.map(train, [0, 0]))").result["text/plain"] == both_gpus
        assert len(queue(cluster)) == 1
    wait_until(lambda: not queue(cluster), 10)
    cluster.wait_until_no_process_is_left()


@pytest.mark.parametrize("frame", [app, script])
def test_a_job_that_slurm_suspends_loses_nothing(cluster, frame):
    cluster.write("app.py", frame("show([pool.map(hold, 'ab'), pool.size])"))
    job = "--nodes=2", "--gpus-per-node=1", "--output=log", "--wrap", "charm-gpusched run app.py"
    cluster.spawn("sbatch", *job).wait(check=True)
    wait_until(lambda: len(started(cluster)) == 2, 90)
    workers = list(map(worker_of, held(cluster)))
    (number,) = queue(cluster)
    cluster.spawn("scontrol", "suspend", number).wait(check=True)
    starters = [worker.parent() for worker in workers]  # Only SLURM itself stops these.
    wait_until(lambda: {each.status() for each in workers + starters} == {psutil.STATUS_STOPPED})
    cluster.write("release", "")
    cluster.spawn("scontrol", "resume", number).wait(check=True)
    wait_until(lambda: not queue(cluster), 90)
    assert 'SHOWN [["a", "b"], 2]' in (cluster.directory / "log").read_text()
    assert len(started(cluster)) == 2
