import subprocess
import sys

from charm_gpusched.base.model.attempts import Place, RunnerSpec
from charm_gpusched.base.processes.environment import for_runner


def environment(inherited, fraction=1):
    return for_runner(inherited, RunnerSpec(Place("a"), ("GPU-1",), ("1",), fraction, (0, 1), 2))


def test_rank_variables_go_and_the_job_stays():
    gone = "SLURM_PROCID SLURM_NTASKS SLURM_LOCALID PMI_FD PMIX_RANK NETSTART OMPI_COMM_WORLD_RANK"
    kept = "SLURM_JOB_ID SLURM_CPUS_ON_NODE OMPI_MCA_btl PATH"
    found = environment(dict.fromkeys(f"{gone} {kept}".split(), "1"))
    assert not found.keys() & set(gone.split()) and found.keys() >= set(kept.split())


def test_thread_counts_match_the_cores_unless_the_user_set_them():
    assert environment({})["MKL_NUM_THREADS"] == "2"
    found = environment({"OMP_NUM_THREADS": "7", "NUMBA_NUM_THREADS": "3"})
    assert [found[f"{name}_NUM_THREADS"] for name in ("OMP", "MKL", "NUMBA")] == ["7", "7", "3"]


def test_jax_gets_exactly_one_of_its_two_caps():
    found = environment({"XLA_CLIENT_MEM_FRACTION": ".9"}, fraction=0.5)
    assert {k: v for k, v in found.items() if "FRACTION" in k} == {
        "XLA_CLIENT_MEM_FRACTION": "0.4500"
    }
    assert not any("XLA" in name for name in environment({}))


def test_openmp_is_not_told_to_bind_a_runners_threads():
    spec = RunnerSpec(Place("a"), (), (), 1, (0, 1), 2)
    assert "OMP_PROC_BIND" not in for_runner({"OMP_PROC_BIND": "true"}, spec)


def test_a_runner_starts_without_the_scheduler_or_the_code_for_groups():
    check = "import sys, charm_gpusched.worker.runner.child; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", check], text=True).split()
    assert "charm_gpusched.worker.execution" in loaded
    unwanted = "core.messages", "core.cluster", "runner.group", "api", "store", "chares"
    assert not {f"charm_gpusched.{name}" for name in unwanted} & {*loaded}
