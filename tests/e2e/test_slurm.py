"""The shipped templates and `run`, on a real SLURM cluster of the two test hosts."""

import re

import pytest

from support import daemons
from support.apps import app
from support.conditions import wait_until
from support.launched import ALL_AT_ONCE, ASK_EVERY_PE, ENDLESS, gpus, result
from support.machines import TESTS
from support.network import Network

TEMPLATES = TESTS.parent / "jobscripts"


class Job:
    def __init__(self, cluster, *sbatch_args):
        self._cluster = cluster
        self.id = self._ask("sbatch", "--parsable", *sbatch_args).strip()

    @property
    def log(self) -> str:
        path = self._cluster.directory / f"slurm-{self.id}.out"
        return path.read_text() if path.exists() else ""

    def field(self, name: str) -> str:
        return re.search(rf"\b{name}=(\S*)", self._ask("scontrol", "show", "job", self.id))[1]

    def wait_for_log(self, text: str, count: int = 1) -> None:
        wait_until(lambda: self.log.count(text) >= count, 90, lambda: self.log)

    def wait(self, code: int | None = 0) -> "Job":
        ended = "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"
        wait_until(lambda: self.field("JobState") in ended, 90, lambda: self.log)
        assert code is None or self.field("ExitCode") == f"{code}:0", self.log
        return self

    def _ask(self, *command) -> str:
        return self._cluster.spawn(*command).wait(check=True).output


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with Network(tmp_path_factory.mktemp("network")) as hosts:
        yield hosts


@pytest.fixture(scope="module")
def slurm_conf(network, tmp_path_factory):
    with daemons.slurm(network, tmp_path_factory.mktemp("slurm")) as path:
        yield path


@pytest.fixture
def cluster(two_hosts, slurm_conf):
    two_hosts.environment["SLURM_CONF"] = str(slurm_conf)
    two_hosts.driver.set(daemons.GPUS_PER_NODE)
    two_hosts.write("app.py", ALL_AT_ONCE)
    yield two_hosts
    two_hosts.spawn("scancel", "--me").wait()
    wait_until(lambda: not two_hosts.spawn("squeue", "--noheader").wait().output, 90)


def assert_ended_cleanly(cluster, job):
    assert "CANCELLED" not in job.log and "srun:" not in job.log
    assert not list(cluster.directory.glob("charmrun.*"))
    cluster.wait_until_no_process_is_left()


def test_the_requeue_template_resumes_until_the_work_is_done(cluster):
    source = """
        import os, time
        from charm4py import charm
        from charm_gpusched import pool

        def work(item):
            with open("started", "a") as log:
                print(item, file=log)
            while item == 3 and "SLURM_RESTART_COUNT" not in os.environ:
                time.sleep(1)
            return item * item

        def main(args):
            results = pool.imap(work, range(4), chunksize=1, checkpoint="saved")
            first = [next(results) for _ in range(3)]
            charm.sleep(1)  # A checkpoint may lose the last second.
            print("three are done")
            print("result", [*first, *results])
            charm.exit()

        charm.start(main)
    """
    cluster.write("app.py", source)
    job = Job(cluster, "--gpus-per-node=1", TEMPLATES / "requeue.sbatch")
    job.wait_for_log("three are done")
    # The limit is now near. SLURM looks every 30 s, so this test comes first and waits least.
    cluster.spawn("scontrol", "update", f"JobId={job.id}", "TimeLimit=2").wait(check=True)
    job.wait_for_log("requeue 1 of at most 10")
    wait_until(lambda: job.field("JobState") == "PENDING", 90)
    # SLURM would hold it back for two minutes. It cannot start in the second in which it was
    # requeued, as the nodes would take its new credential for the revoked one.
    go_on = "scontrol", "update", f"JobId={job.id}", "TimeLimit=60", "StartTime=now+2"
    cluster.spawn(*go_on).wait(check=True)
    assert result(job.wait().log) == [0, 1, 4, 9]
    assert job.field("Restarts") == "1"
    assert sorted((cluster.directory / "started").read_text().split()) == [*"01233"]


def test_the_requeue_template_gives_up_after_the_stated_number(cluster):
    cluster.write("app.py", "import time; print('working'); time.sleep(600)")
    job = Job(cluster, "--nodes=1", "--export=ALL,MAX_REQUEUES=0", TEMPLATES / "requeue.sbatch")
    job.wait_for_log("working")
    cluster.spawn("scancel", "--batch", "--signal=USR1", job.id).wait(check=True)
    assert "Not finished after 0 requeues" in job.wait(code=1).log


@pytest.mark.parametrize("template", ["multi_node", "multi_node_charmrun"])
def test_a_multi_node_template_uses_its_gpus_and_never_another_jobs(cluster, template):
    holding = "echo holds $CUDA_VISIBLE_DEVICES; exec sleep 600"
    Job(cluster, "--nodelist=hostb", "--gres=gpu:1", "--wrap", holding).wait_for_log("holds 0\n")
    job = Job(cluster, TEMPLATES / f"{template}.sbatch").wait()
    assert result(job.log) == gpus(cluster, hosta=[0, 1], hostb=[1, 2])
    assert "CANCELLED" not in job.log and "srun:" not in job.log
    assert not list(cluster.directory.glob("charmrun.*"))


def test_an_mpi_group_across_nodes_and_what_its_runners_inherit(cluster):
    body = """
        def rank(_):
            names = {"SLURM_JOB_ID", "SLURM_PROCID", "SLURM_NTASKS"} & os.environ.keys()
            return context().comm.allgather(context().host), sorted(names)

        group = PlacementGroup([Resources()] * 2, "STRICT_SPREAD", mpi=True)
        print("result", json.dumps(pool.map(rank, [0], resources=group)))
    """
    cluster.write("app.py", app(body))
    for template in "multi_node", "multi_node_charmrun":
        job = Job(cluster, TEMPLATES / f"{template}.sbatch").wait()
        assert result(job.log) == [[[["hosta", "hostb"], ["SLURM_JOB_ID"]]] * 2]


def test_the_single_node_template(cluster):
    job = Job(cluster, "--nodelist=hostb", TEMPLATES / "single_node.sbatch").wait()
    assert result(job.log) == gpus(cluster, hostb=[0, 1])
    assert_ended_cleanly(cluster, job)


def test_a_job_total_of_gpus_may_fall_unequally(cluster):
    job = Job(cluster, "--nodes=2", "--gpus=3", "--wrap", "charm-gpusched run app.py").wait()
    assert result(job.log) == gpus(cluster, hosta=[0, 1], hostb=[0])
    assert_ended_cleanly(cluster, job)


@pytest.mark.parametrize(
    ("options", "workers"),
    [
        ("--nodes=2 --gres=gpu:2", "hosta:0 hosta:1 hostb:0 hostb:1"),
        ("--nodes=2 --gpus-per-node=1 --ntasks-per-node=3", "hosta:0 hostb:0"),
        ("--nodes=2 --ntasks=3 --gpus-per-task=1", "hosta:0 hosta:1 hostb:0"),
        ("-N2 -n4 --gpus-per-node=2 --gpu-bind=single:1", "hosta:0 hosta:1 hostb:0 hostb:1"),
    ],
)
def test_every_way_to_ask_for_gpus_gets_them_all(cluster, options, workers):
    log = Job(cluster, *options.split(), "--wrap", "charm-gpusched plan").wait().log
    assert " ".join(map(":".join, re.findall(r"(\w+) +\d+ +worker +(\d)", log))) == workers


def test_salloc_on_a_login_node_reaches_the_allocated_one(cluster):
    salloc = "salloc", "--nodelist=hostb", "--gres=gpu:1", "charm-gpusched", "run", "app.py"
    run = cluster.spawn(*salloc, env={"CUDA_VISIBLE_DEVICES": "3"}).wait(check=True)
    assert result(run.output) == gpus(cluster, hostb=[0])


def test_every_pe_has_all_the_cores_of_its_node(cluster):
    cluster.write("app.py", ASK_EVERY_PE)
    question = "[len(os.sched_getaffinity(0)), os.environ['SLURM_CPUS_ON_NODE']]"
    options = "--nodes=2", "--gres=gpu:1", "--ntasks-per-node=2", "--cpus-per-task=1"
    log = (
        Job(cluster, *options, "--wrap", f'nproc; charm-gpusched run app.py "{question}"')
        .wait()
        .log
    )
    assert result(log) == [[int(log.split()[0]), "2"]] * 4


def test_a_generated_script_passes_arguments_and_the_exit_code(cluster):
    source = """
        import json
        from charm4py import charm

        def main(args):
            print("result", json.dumps([args, charm.numHosts(), charm.numPes()]))
            charm.exit(7)

        charm.start(main)
    """
    argv = ["my app.py", "+p1", "it's $(id)", "a\n#SBATCH --nodes=9"]
    cluster.write(argv[0], source)
    script = cluster.cli("jobscript", "--nodes", 2, "--gpus-per-node", 1, *argv).output
    job = Job(cluster, cluster.write("job.sh", script)).wait(code=7)
    assert result(job.log) == [argv, 2, 4]
    assert_ended_cleanly(cluster, job)


def test_scancel_leaves_nothing_on_any_node(cluster):
    cluster.write("app.py", ENDLESS)
    job = Job(cluster, "--gpus-per-node=1", TEMPLATES / "multi_node.sbatch")
    job.wait_for_log("working", count=2)
    cluster.spawn("scancel", job.id).wait(check=True)
    cluster.wait_until_no_process_is_left()
    assert not list(cluster.directory.glob("charmrun.*"))
    assert "libcharm" not in job.wait(code=None).log


@pytest.mark.parametrize(
    ("options", "command", "message"),
    [
        ("--gpus-per-node=1", "srun charm-gpusched run app.py", "Leave srun out"),
        ("--export=ALL,CHARM_GPUSCHED_REQUIRE_GPUS=1", "charm-gpusched run app.py", "no GPU"),
    ],
)
def test_what_cannot_work_is_refused_with_the_lines_to_use(cluster, options, command, message):
    log = Job(cluster, "--nodes=2", options, "--wrap", command).wait(code=1).log
    assert message in log and "#SBATCH --nodes=2\n#SBATCH --gpus-per-node=1\n" in log


def test_plain_charmrun_on_one_of_several_nodes_warns(cluster):
    job = Job(cluster, "--nodes=2", "--gres=gpu:1", "--wrap", "charmrun +p2 app.py").wait()
    assert result(job.log) == gpus(cluster, hosta=[0])
    assert "all PEs are on hosta" in job.log and "charm-gpusched run app.py" in job.log
