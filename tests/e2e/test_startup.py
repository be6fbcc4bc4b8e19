"""How PEs come to their GPUs, and what a program that starts wrongly is told."""

import sys

import pytest

from support.apps import app, shown
from support.driver import GPU_IS_LOST, NO_PERMISSION, VERSION_MISMATCH, FakeGpu, FakeSlice

EVERY_WORKER = """
    size = pool.size
    show(sorted(pool.map(lambda n: meet("all", n, size) or where(n), range(size))))
"""


def visible_devices(program):
    return [names for _, names in shown(program)[0]]


def test_an_inherited_list_is_kept_to_and_spare_pes_idle(local):
    local.driver.set(4)
    program = local.run(app(EVERY_WORKER), 5, env={"CUDA_VISIBLE_DEVICES": "3,1,-1,0"})
    assert visible_devices(program) == ["1", "3"] and "2 PEs without a GPU" in program.output


def test_slices_are_workers_and_bad_gpus_are_named(local):
    sliced = FakeGpu(slices=[FakeSlice(), FakeSlice()])
    local.driver.set([FakeGpu(), FakeGpu(error=GPU_IS_LOST), FakeGpu(error=NO_PERMISSION), sliced])
    program = local.run(app(EVERY_WORKER), 4)
    assert visible_devices(program) == ["0", *sorted(s.uuid for s in local.driver.gpus()[3].slices)]
    assert ":1 (GPU is lost)" in program.output and ":2 (Insufficient Perm" in program.output


def test_unequal_hosts_with_settings_read_on_the_first(two_hosts):
    two_hosts.driver.set(3, "hosta")
    two_hosts.driver.set(2, "hostb")
    two_hosts.write("charm-gpusched.toml", 'exclude_devices = "hosta:0"')
    program = two_hosts.run(app(EVERY_WORKER), 5)
    assert shown(program) == [[["hosta", "1"], ["hosta", "2"], ["hostb", "0"]]]
    assert "1 GPU will stay idle: hostb:1" in program.output and "+p6" in program.output


def test_round_robin_pes_that_each_inherit_their_own_gpu(two_hosts):
    """As under `srun -m cyclic --gpu-bind=single:1`."""
    two_hosts.driver.set(3)
    starts = [
        f"{two_hosts.remote_shell} {two_hosts.hosts[pe % 2]} env -C {two_hosts.directory} "
        f'PMI_RANK={pe} PMI_SIZE=6 CUDA_VISIBLE_DEVICES={2 - min(pe // 2, 2) % 2} "$3" &'
        for pe in range(6)
    ]
    launcher = two_hosts.write("launcher", "\n".join(["#!/bin/sh", *starts, "wait"]))
    launcher.chmod(0o755)
    two_hosts.write(
        "app.py",
        app("show(pool.map(lambda n: meet('all', n, 4) or (context().pe, *where(n)), range(4)))"),
    )
    program = two_hosts.spawn("charmrun", "app.py", "+p6", "++mpiexec", "++remote-shell", launcher)
    assert sorted(shown(program.wait(check=True))[0]) == [
        [2, "hosta", "1"],
        [3, "hostb", "1"],
        [4, "hosta", "2"],
        [5, "hostb", "2"],
    ]


@pytest.mark.parametrize("machines", ["local", "two_hosts"])
def test_each_forked_pe_sleeps_on_its_own_socket(machines, request):
    """On its parent's, it would hear of a message only when its sleep runs out."""
    top = """
        class Asked(Chare):
            def socket(self):
                import gc
                from charm_gpusched.charm.internals.network import CharmNetwork

                (network,) = (o for o in gc.get_objects() if type(o) is CharmNetwork)
                return os.fstat(network.datagrams.fileno()).st_ino
    """
    program = request.getfixturevalue(machines).run(
        app("show(Group(Asked).socket(ret=True).get())", top), 6
    )
    assert len(set(shown(program)[0])) == 6


def test_cuda_at_import_under_a_list_that_the_script_sets(local):
    local.driver.set(3)
    top = """
        os.environ["CUDA_VISIBLE_DEVICES"] = "1,2"
        os.at_import = fake_cuda.visible_uuids()  # A global would get the caller's value.
    """
    body = """
        show(sorted(pool.map(lambda n: meet("all", n, 2) or os.at_import, range(2))))
        with raises(ConfigError, "CUDA was initialised in PE", "isolate=False"):
            pool.map(where, [0], isolate=False)
    """
    program = local.run(app(body, top), 3)
    assert shown(program) == [sorted([gpu.uuid] for gpu in local.driver.gpus()[1:])]
    assert "the PEs may now hold GPU memory" in program.output


def test_without_a_driver_tasks_run_on_the_cpu(local):
    program = local.run(app("show([pool.size, pool.map(lambda _: context().gpu_ids, [0])])"), 3)
    assert shown(program) == [[2, [[]]]]
    assert program.output.count("No NVIDIA GPU was found: tasks run on 2 CPU workers.") == 1


@pytest.mark.parametrize(
    ("broken", "words"), [(False, "Set require_gpus to false"), (True, "does not work")]
)
def test_no_quiet_fall_back_to_the_cpu(local, broken, words):
    if broken:
        local.driver.set(2, init_error=VERSION_MISMATCH)
    env = {"CHARM_GPUSCHED_REQUIRE_GPUS": not broken}
    program = local.run(app("pool.map(abs, [1])"), 3, env=env, check=False)
    assert program.returncode == 1 and words in program.output
    assert "libcharm" not in program.output


def test_plain_python_is_told_the_right_command(local):
    local.driver.set(2)
    local.write("app.py", app("pool.map(abs, [1])"))
    program = local.spawn(sys.executable, "app.py").wait()
    assert program.returncode == 1 and "`charmrun +p3 app.py`" in program.output


@pytest.mark.parametrize("order", ["charm_gpusched, charm4py", "charm4py, charm_gpusched"])
def test_a_stock_program_that_gains_the_import_behaves_as_before(local, order):
    local.driver.set(2)
    source = f"""
        import os, threading, {order}
        from charm4py import charm

        def add(a, b):
            return a + b, os.environ.get("CUDA_VISIBLE_DEVICES"), threading.active_count()

        def main(args):
            print(charm.pool.map(add, [(1, 2)]), os.path.exists({str(local.state_dir)!r}))
            print(charm.pool.map(len, [(1, 2)], scheduler="per_host"))
            charm.exit(7)

        if __name__ == "__main__":
            charm.start(main)
    """
    program = local.run(source, 3, check=False)
    assert "[(3, None, 1)] False\n" in program.output and "\n[2]\n" in program.output
    assert program.returncode == 7


def test_a_charm4py_that_lacks_private_parts_is_refused_at_the_start(local):
    top = """
        import charm4py.threads
        del charm4py.threads.LocalFuture, type(charm)._createInternalChares
        charm4py.charm4py_version = "7.7"
    """
    local.write("app.py", app("show('in main')", top))
    program = local.cli("run", "--cpu-workers", 1, "app.py", check=False)
    assert program.returncode == 1 and not shown(program)
    assert (
        "(version 7.7) lacks charm4py.charm._createInternalChares, charm4py.threads.LocalFuture"
        in program.output
    )
    assert "pip install --force-reinstall 'charm4py>=1.1,<1.2'" in program.output


def test_a_plain_entry_method_can_be_the_first_to_submit_and_any_pe_can_exit(local):
    top = """
        class Submitter(Chare):
            def submit(self):
                charm.pool.Task(Path("done").write_text, ["yes"], scheduler="per_host")

            def leave(self):
                charm.exit(3)
    """
    body = """
        submitter = Group(Submitter)[1]
        submitter.submit()
        charm.waitQD()
        show(Path("done").read_text())
        submitter.leave()
        charm.sleep(100)
    """
    program = local.run(app(body, top), 2, check=False)
    assert shown(program) == ["yes"] and program.returncode == 3


def test_editing_the_script_in_mid_run_changes_no_later_runner(local):
    body = """
        pool.size
        Path("app.py").write_text("raise SystemExit")
        show(pool.map(version, [0]))
    """
    assert shown(local.run(app(body, "def version(_): return 1"), 2)) == [[1]]


def test_without_mpi_only_mpi_groups_fail(local):
    body = """
        group = [Resources()] * 2
        with raises(ConfigError, "pip install mpich"):
            pool.map(abs, [1], resources=PlacementGroup(group, mpi=True))
        show(pool.map(abs, [-1], resources=PlacementGroup(group)))
    """
    assert shown(local.run(app(body), 3, env={"MPI4PY_LIBMPI": "/no/libmpi.so"})) == [[[1, 1]]]


def test_the_package_alone_does_not_load_charm(local):
    check = (
        "from charm_gpusched import connect, context; import sys; print('charm4py' in sys.modules)"
    )
    assert local.spawn(sys.executable, "-c", check).wait(check=True).output == "False\n"


def test_a_task_with_two_gpus_gets_a_pair_that_nvlink_joins(local):
    local.driver.set([FakeGpu(nvlink_group=group) for group in (0, 1, 0)])
    body = "show(pool.map(lambda _: sorted(context().gpu_ids), [0], resources=Resources(gpus=2)))"
    assert shown(local.run(app(body), 4)) == [[[0, 2]]]
