"""Measures a pool of one-GPU jobs on the test hosts' SLURM. hosta plays the login node."""

import json
import re
import sys
import time

from support import daemons

JOBS = daemons.GPUS_PER_NODE
IDLE_SECONDS = 20
PROGRAM = f"""
import json, os, time
from pathlib import Path
from charm_gpusched import Pool

def task(_):
    start = time.time()
    time.sleep(2)
    return os.environ["SLURM_JOB_ID"], start, time.time()

def pause(name):
    print(name, flush=True)
    while not Path(name).exists():
        time.sleep(0.2)

with Pool(slurm="--nodelist=hostb --gpus=1", allocations={JOBS}) as pool:
    pause("without-jobs")
    print("TASKS", json.dumps(pool.map(task, range({30 * JOBS}))))
    pause("with-jobs")
"""


def login_nodes_load(machines):
    """The memory in MB (PSS), and the % of a core, that the idle pool takes on the login node."""
    processes = machines.processes("hosta")

    def cpu_seconds():
        return sum(sum(process.cpu_times()[:4]) for process in processes)

    before = cpu_seconds()
    time.sleep(IDLE_SECONDS)
    cpu = 100 * (cpu_seconds() - before) / IDLE_SECONDS
    return sum(process.memory_full_info().pss for process in processes) / 1e6, cpu


def busy_share(tasks):
    """Each job counts from the start of its first task to the end of the call."""
    end = max(end for _, _, end in tasks)
    first_starts = {job: start for job, start, _ in sorted(tasks, reverse=True)}
    granted = sum(end - start for start in first_starts.values())
    return 100 * sum(end - start for _, start, end in tasks) / granted


def table(machines):
    (folder := machines.root / "slurm").mkdir()
    with daemons.slurm(machines.network, folder) as slurm:
        machines.write("app.py", PROGRAM)
        program = machines.spawn(sys.executable, "app.py", env={"SLURM_CONF": slurm})
        loads = []
        for pause in "without-jobs", "with-jobs":
            program.wait_for_output(pause, 300)
            loads.append(login_nodes_load(machines))
            machines.write(pause, "")
        output = program.wait(check=True).output
    (memory, cpu), (all_memory, all_cpu) = loads
    jobs_memory, jobs_cpu = (all_memory - memory) / JOBS, (all_cpu - cpu) / JOBS
    busy = busy_share(json.loads(re.search("^TASKS (.*)", output, re.MULTILINE)[1]))
    yield f"| {JOBS} one-GPU SLURM jobs | Figure | Floor |\n| --- | --- | --- |"
    yield f"| busy share of the granted GPUs, 2 s tasks (%) | {busy:.1f} | 95 or more |"
    yield f"| login node's memory for each job (MB) | {jobs_memory:.0f} | 150 or less |"
    yield f"| its idle CPU for each job (% of a core) | {jobs_cpu:.1f} | 2 or less |"
    yield f"| the same two for the pool without a job | {memory:.0f} and {cpu:.1f} | |"
