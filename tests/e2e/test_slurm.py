"""The shipped templates and `run`, on a real SLURM cluster of the two test hosts."""

import json
import re
import sys
import time

import psutil
import pytest

from support.apps import app, script, shown, started
from support.batch_jobs import Job
from support.conditions import wait_until
from support.launched import ALL_AT_ONCE, ASK_EVERY_PE, ENDLESS, gpus, result
from support.machines import TESTS

TEMPLATES = TESTS.parent / "jobscripts"


@pytest.fixture(autouse=True)
def default_program(cluster):
    cluster.write("app.py", ALL_AT_ONCE)


def assert_ended_cleanly(cluster, job):
    assert "CANCELLED" not in job.log and "srun:" not in job.log
    cluster.wait_until_no_process_is_left()


def workers_in(plan):
    return " ".join(map(":".join, re.findall(r"(\w+) +\d+ +worker +(\d)", plan)))


def hold_a_gpu_of_hostb(cluster):
    holding = "echo holds $CUDA_VISIBLE_DEVICES; exec sleep 600"
    Job(cluster, "--nodelist=hostb", "--gres=gpu:1", "--wrap", holding).wait_for_log("holds 0\n")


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
    hold_a_gpu_of_hostb(cluster)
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


def test_a_suspended_node_is_not_taken_for_a_silent_one(cluster):
    cluster.write("app.py", app("show(pool.map(hold, 'a'))", "configure(host_timeout=2)"))
    salloc = "salloc", "--nodelist=hostb", "--gres=gpu:1", "charm-gpusched", "run", "app.py"
    program = cluster.spawn(*salloc)
    wait_until(lambda: started(cluster), explain=lambda: program.output)
    job, starter = (
        re.search(r"allocation (\d+)", program.output)[1],
        cluster.agent("hostb").parent(),
    )
    cluster.spawn("scontrol", "suspend", job).wait(check=True)
    wait_until(lambda: starter.status() == psutil.STATUS_STOPPED)
    time.sleep(4)  # Longer than host_timeout.
    cluster.spawn("scontrol", "resume", job).wait(check=True)
    cluster.write("release", "")
    assert shown(program.wait(check=True)) == [["a"]]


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


PINNED = """
    import helper

    def versions(_):
        import lazy
        return "first", helper.VERSION, lazy.VERSION, os.path.basename(sys.argv[0]), __file__

"""


@pytest.mark.parametrize(
    ("form", "template"),
    [(app, "multi_node"), (app, "multi_node_charmrun"), (script, "multi_node")],
)
def test_a_job_that_waits_runs_the_code_as_it_was_submitted(cluster, form, template):
    path = cluster.write("app.py", form("show(pool.map(versions, range(2)))", PINNED))
    cluster.write("helper.py", "VERSION = 1")
    cluster.write("lazy.py", "VERSION = 1")
    text = cluster.cli("jobscript", "--nodes=2", f"--template={template}", "app.py").output
    job = Job(cluster, "--hold", cluster.write("job.sh", text))
    cluster.write("app.py", "def half_sa")
    cluster.write("helper.py", "VERSION = 22")
    (cluster.directory / "lazy.py").unlink()
    cluster.spawn("scontrol", "release", job.id).wait(check=True)
    assert f"SHOWN {json.dumps([['first', 1, 1, 'app.py', str(path)]] * 2)}" in job.wait().log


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


EVERY_GPU = {"hosta": [0, 1, 2, 3], "hostb": [0, 1, 2, 3]}
RUN = "--wrap", "charm-gpusched run app.py"
PLAN = "--wrap", "charm-gpusched plan"


@pytest.mark.parametrize(
    ("inside", "options"),
    [
        ("srun --gres=gpu:1", "-N2 --gres=gpu:4"),
        ("srun -n1 --gpus-per-task=1 --mem-per-gpu=10", "-N2 --gpus=8 --mem=100"),
        ("salloc --gpus-per-node=1", "-N2 --gres=gpu:4"),
        ("salloc --gpus=1 --mem=10", "-N2 --gres=gpu:a100:4 --mem-per-cpu=100"),
        ("", "-N2 --gres=gpu:2 --exclusive"),
        ("", "-N2 --gpus=2 --exclusive"),
    ],
)
def test_the_gpus_are_those_granted_whatever_was_asked_or_inherited(cluster, inside, options):
    log = Job(cluster, *options.split(), *PLAN, inside=inside).wait().log
    assert workers_in(log).split() == [f"{host}:{n}" for host in EVERY_GPU for n in range(4)]
    assert "granted" not in log


@pytest.mark.parametrize("template", ["multi_node", "multi_node_charmrun"])
def test_a_template_submitted_from_inside_another_job(cluster, template):
    options = "--gpus-per-node=1", "--exclusive", "--mem-per-cpu=400"
    inside = "salloc --gpus=1 --mem=10 srun"
    job = Job(cluster, *options, TEMPLATES / f"{template}.sbatch", inside=inside).wait()
    assert result(job.log) == gpus(cluster, **EVERY_GPU)


@pytest.mark.parametrize("command", ["charm-gpusched run app.py", "charmrun +p3 app.py"])
def test_one_node_does_not_take_the_outer_steps_gpus_for_its_own(cluster, command):
    hold_a_gpu_of_hostb(cluster)
    options = "--nodelist=hostb", "--gres=gpu:2", "--wrap", command
    job = Job(cluster, *options, inside="srun --nodelist=hosta --gres=gpu:2").wait()
    assert result(job.log) == gpus(cluster, hostb=[1, 2])


def test_salloc_inside_srun_uses_the_new_job(cluster):
    outer, inner = "srun -w hosta --gres=gpu:1", "salloc -w hosta --gres=gpu:2"
    plan = cluster.spawn(*f"{outer} {inner} charm-gpusched plan".split()).wait(check=True)
    assert workers_in(plan.output) == "hosta:1 hosta:2"


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_memory_budget_is_this_jobs(cluster, nodes):
    cluster.write("app.py", "import os; print([n for n in os.environ if 'MEM_PER' in n])")
    options = f"--nodes={nodes}", "--gres=gpu:1", "--mem-per-cpu=100"
    log = Job(cluster, *options, *RUN, inside="salloc --mem=3000").wait(code=None).log
    assert "['SLURM_MEM_PER_CPU']" in log


def test_a_step_without_a_grant_keeps_off_its_gpus_whatever_is_set(cluster):
    cluster.driver.set(1, "hostb")  # No more than the job has on hosta, as under a cgroup.
    step = "srun -N1 -n1 -w hostb --gres=none charm-gpusched plan"
    options = "-N2", "--gres=gpu:1", "--wrap", f"CHARM_GPUSCHED_USE_ALL_GPUS=1 {step}"
    log = Job(cluster, *options).wait(code=1).log
    assert not workers_in(log) and "this job step has no GPU" in log


@pytest.mark.parametrize(
    ("options", "steps"),
    [("--gpus=8", 1), ("--ntasks-per-node=2 --gpus-per-task=1", 1), ("--gpus=3", 2)],
)
def test_nodes_with_equal_counts_share_one_step(cluster, options, steps):
    cluster.write("app.py", ASK_EVERY_PE)
    command = "charm-gpusched run app.py \"os.environ['SLURM_STEP_ID']\""
    log = Job(cluster, "--nodes=2", *options.split(), "--wrap", command).wait().log
    assert len(set(result(log))) == steps


def test_the_step_keeps_the_jobs_other_generic_resources(cluster):
    cluster.write("app.py", "import os; os.system('scontrol show step')")
    log = Job(cluster, "-N2", "--gres=gpu:1,scratch:5", *RUN).wait(code=None).log
    assert re.search(r"TresPerNode=.*scratch[:=]5", log), log


@pytest.mark.parametrize(
    ("command", "granted", "used"),
    [
        ("CUDA_VISIBLE_DEVICES=1 charm-gpusched run app.py", 4, 3),
        ("srun -N1 -n1 charm-gpusched run app.py", 4, 2),
        ("CUDA_VISIBLE_DEVICES=1 charmrun +p2 app.py", 2, 1),
    ],
)
def test_using_fewer_gpus_than_were_granted_is_said(cluster, command, granted, used):
    log = Job(cluster, "-N2", "--gres=gpu:2", "--wrap", command).wait().log
    assert f"granted this job {granted} GPUs, but the run can use only {used}." in log
    assert len(result(log)) == used


def test_a_site_without_gres_is_one_setting(cluster):
    assert "set use_all_gpus to true" in Job(cluster, "-N2", *PLAN).wait().log
    cluster.write("charm-gpusched.toml", "use_all_gpus = true")
    cluster.driver.set(2)
    log = Job(cluster, "-N2", *RUN).wait().log
    assert result(log) == gpus(cluster, hosta=[0, 1], hostb=[0, 1])


def test_ssh_into_ones_own_job(cluster):
    hold_a_gpu_of_hostb(cluster)
    job = Job(cluster, "-N2", "--gres=gpu:1", "--wrap", "echo ready; exec sleep 600")
    job.wait_for_log("ready")
    # pam_slurm_adopt sets this one variable, and the job's cgroup hides the other GPUs.
    login = {"SLURM_JOB_ID": job.id}
    assert workers_in(cluster.cli("plan", env=login, host="hostb").output) == "hosta:0 hostb:1"
    login["FAKE_GPU_CGROUP"] = "0"
    plain = "charmrun", "+p2", "app.py", "++local"
    assert "set use_all_gpus to true" in cluster.spawn(*plain, env=login).wait().output
    login["CHARM_GPUSCHED_USE_ALL_GPUS"] = "true"
    assert result(cluster.spawn(*plain, env=login).wait().output) == gpus(cluster, hosta=[0])


def test_a_python_that_exists_only_in_a_container_on_every_node(cluster):
    (cluster.directory / "opt").mkdir()
    cluster.write("image/python", f'#!/bin/sh\nexec {sys.executable} "$@"').chmod(0o755)
    cluster.write("charm-gpusched.toml", 'python = "opt/python"')
    refusal = Job(cluster, "-N2", "--gres=gpu:1", *RUN).wait(code=1).log
    assert "set command_prefix" in refusal and "set srun_options" in refusal
    enter = """unshare --mount sh -c 'mount --bind image opt && exec "$@"' enter"""
    cluster.environment["CHARM_GPUSCHED_COMMAND_PREFIX"] = enter
    log = Job(cluster, "-N2", "--gres=gpu:1", *RUN).wait().log
    assert result(log) == gpus(cluster, hosta=[0], hostb=[0])


@pytest.mark.parametrize("nodes", [1, 2])
def test_srun_options_reach_srun_even_on_one_node(cluster, nodes):
    cluster.write("app.py", ASK_EVERY_PE)
    prolog = cluster.write("a prolog", "#!/bin/sh\necho export SITE=here")
    prolog.chmod(0o755)
    cluster.write("charm-gpusched.toml", f"srun_options = \"--task-prolog='{prolog}'\"")
    command = "charm-gpusched run app.py \"os.environ['SITE']\""
    log = Job(cluster, f"--nodes={nodes}", "--gres=gpu:1", "--wrap", command).wait().log
    assert result(log) == ["here"] * 2 * nodes


def test_a_generated_array_requeues_one_element_and_not_at_once(cluster):
    cluster.write("app.py", "import time; print('working'); time.sleep(600)")
    options = "--template=requeue --time=2:00 --array=0-1 --gpus-per-node=a100:2 --qos=normal"
    script = cluster.cli("jobscript", *options.split(), "--sbatch=output=slurm-%A.out", "app.py")
    assert "#SBATCH --signal=B:USR1@30\n" in script.output and "--export" not in script.output
    job = Job(cluster, cluster.write("job.sh", script.output))
    job.wait_for_log("working", count=2)
    cluster.spawn("scancel", "--batch", "--signal=USR1", f"{job.id}_1").wait(check=True)

    def states():
        queue = cluster.spawn("squeue", "--noheader", "--array", "--format=%K:%t").wait().output
        return sorted(queue.split())

    wait_until(lambda: states() == ["0:R", "1:PD"], 60, lambda: (states(), job.log))


HALF_DONE = """
    def work(item):
        time.sleep(600 * (item >= 3))

    results = pool.imap(work, range(5), chunksize=1, checkpoint="saved")
    until(lambda: connect().status()["tasks"]["done"] == 3, charm.sleep)
    print("half done")
    list(results)
"""


def test_the_time_limit_ends_with_what_was_done_and_how_to_resume(cluster):
    cluster.write("app.py", app(HALF_DONE))
    job = Job(cluster, "--gpus-per-node=1", TEMPLATES / "multi_node.sbatch")
    job.wait_for_log("half done")
    cluster.spawn("scontrol", "update", f"JobId={job.id}", "EndTime=now+1").wait(check=True)
    last = job.wait(code=None).log.splitlines()[-1]
    assert job.field("JobState") == "TIMEOUT"
    assert "Stopped by SIGTERM: 3 tasks done" in last and "2 left unfinished" in last, job.log
    assert re.search("resume from .*saved", last)
