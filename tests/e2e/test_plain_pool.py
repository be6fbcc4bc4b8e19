"""`Pool` in an ordinary script on one host: how it starts and ends, and that it is a good guest."""

import json
import os
import signal
import sys

import psutil
import pytest

from support import roles, stranger
from support.apps import app, held, script, shown, started
from support.conditions import wait_until
from support.driver import GIB, VERSION_MISMATCH, FakeGpu

EVERY_WORKER = """
    def every_worker(pool):
        size, place = pool.size, f"all{time.time_ns()}"
        return sorted(pool.map(lambda n: meet(place, n, size) or where(n)[1], range(size)))
"""


def run(local, body, top="", check=True, **options):
    return local.start_plain(script(body, top), **options).wait(90, check)


def test_it_uses_every_gpu_or_the_freest_few(local):
    local.driver.set([FakeGpu(processes={os.getpid(): 8 * GIB}), FakeGpu(), FakeGpu()])
    body = """
        with Pool(2) as few, Pool(gpu_policy="any") as all_of_them:
            show([every_worker(few), every_worker(all_of_them)])
    """
    assert shown(run(local, body, EVERY_WORKER)) == [[["1", "2"], ["0", "1", "2"]]]
    assert not local.processes()


def test_without_a_gpu_it_has_cpu_workers_and_its_arguments_are_each_calls_defaults(local):
    body = """
        with Pool(3, str.upper, ["state"], 1, retries=0) as pool:
            states, pids = zip(*pool.map(lambda _: (context().state, os.getpid()), range(4)))
            show([pool.size, list(set(states)), len(set(pids))])
            show(pool.map(lambda _: context().state, [0], initializer=list))
            with raises(TaskCrashedError) as caught:
                pool.map(os._exit, [1])
            assert "attempts" not in str(caught.error)
    """
    assert shown(run(local, body)) == [[3, ["STATE"], 4], [[]]]


def test_it_takes_over_nothing_and_prints_no_banner(local):
    local.driver.set(1)
    body = """
        import signal, threading

        def belongings():
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            files = [os.fstat(descriptor).st_ino for descriptor in (0, 1, 2)]
            return handlers, files, sys.stdout, sys.stderr, sys.excepthook, dict(os.environ)

        print("top level")
        fake_cuda.visible_uuids()  # A caller that has used CUDA is no obstacle.
        before, descriptors = belongings(), len(os.listdir("/proc/self/fd"))
        with Pool(progress=False) as pool:
            pool.map(lambda _: print("from a task", len(fake_cuda.visible_uuids())), [0])
            print("after the call")
            assert belongings() == before and "charm4py" not in sys.modules
        until(lambda: threading.active_count() == 1)
        assert len(os.listdir("/proc/self/fd")) == descriptors
        sys.exit(7)
    """
    program = run(local, body, check=False)
    assert program.output == f"top level\n[1.0 {local.hosts[0]}:0] from a task 1\nafter the call\n"
    assert program.returncode == 7


def test_its_socket_is_the_owners_alone_and_gone_once_connected(local, as_root):
    held_back = """
        import os, sys, time
        while 'launcher' in sys.orig_argv[-1] and not os.path.exists('go'):
            time.sleep(0.02)
    """
    local.write("slow/sitecustomize.py", held_back)
    env = {"PYTHONPATH": f"{local.directory}/slow:{local.environment['PYTHONPATH']}"}
    program = local.start_plain(script("pool = Pool(1)\nshow('up')\ntime.sleep(600)"), env=env)

    def named_sockets():
        return [c.laddr for c in program.process.net_connections("unix") if c.laddr]

    (name,) = wait_until(named_sockets)
    assert stranger.knock(local, name) == "turned away"
    local.write("go", "")
    wait_until(lambda: shown(program))
    assert stranger.knock(local, name) == "refused"


def test_close_lets_the_work_finish_and_terminate_does_not(local):
    body = """
        pool = Pool(2)
        futures = [pool.apply_async(abs, [-n]) for n in range(20)]
        results = pool.imap(abs, (-n for n in range(500)))
        with raises(ValueError, "close()"):
            pool.join()
        pool.close()
        with raises(ValueError, "not running"):
            pool.map(abs, [1])
        pool.join()
        show([future.get() for future in futures] + list(results) == [*range(20), *range(500)])

        with Pool(1) as pool:
            future = pool.map_async(lambda n: n and hold(n), range(3))
            until(lambda: list(Path().glob("started.*")) and pool.status()["tasks"]["done"])
        with raises(TaskCancelledError, "closed") as caught:
            future.get()
        show(caught.error.partial_results)
        pool.terminate()
        pool.join()
    """
    assert shown(run(local, body)) == [True, {"0": 0}] and not local.processes()


def test_a_dropped_pool_finishes_its_calls_and_goes(local):
    body = """
        import psutil
        pool = Pool(1)
        future = pool.apply_async(abs, [-1])
        assert psutil.Process().children()
        del pool
        show(future.get())
        until(lambda: not psutil.Process().children())
    """
    assert shown(run(local, body)) == [1]


def test_an_interrupt_cancels_the_waiting_call_and_leaves_the_pool_usable(local):
    body = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with Pool(2) as pool:
            for call in lambda: pool.map(hold, "ab"), lambda: next(pool.imap(hold, "cd")):
                with raises(KeyboardInterrupt):
                    call()
                show(pool.map(abs, [-1, -2]))
    """
    program = local.start_plain(script(body))
    for count in 2, 4:
        wait_until(lambda count=count: len(started(local)) == count)
        local.signal_group(program, signal.SIGINT)
    assert shown(program.wait(check=True)) == [[1, 2]] * 2


@pytest.mark.parametrize("ending", ["SIGKILL", "SIGTERM", "exception", "launcher"])
def test_nothing_is_left_however_the_caller_ends(two_hosts, ending):
    two_hosts.driver.set(1)
    body = """
        def with_family(name):
            os.system("setsid sleep 600 >/dev/null 2>&1 &")
            return hold(name)

        future = pool.map_async(with_family, range(2))
        if not os.fork():  # A data loader, say, which has all of the caller's descriptors.
            os.environ.clear()
            Path("child").write_text(str(os.getpid()))
            until(Path("end child").exists, timeout=200)
            os._exit(0)
        until(lambda: Path("fail").exists() or future.ready())
        raise RuntimeError
    """
    program = two_hosts.start_plain(script(body))
    wait_until(lambda: len(started(two_hosts)) == 2 and (two_hosts.directory / "child").exists())
    child = two_hosts.process(int(wait_until((two_hosts.directory / "child").read_text)))
    if ending == "exception":
        two_hosts.write("fail", "")
    elif ending == "launcher":
        (launcher,) = set(program.process.children()) - {child}
        two_hosts.kill(launcher)
    else:
        two_hosts.send_signal(program, getattr(signal, ending))
    program.wait()
    wait_until(lambda: two_hosts.processes() == [child], timeout=5)


@pytest.mark.parametrize(("victim", "survive_losses"), [("scheduler", True), ("worker", False)])
def test_if_the_job_dies_every_waiting_call_fails_with_the_cause(local, victim, survive_losses):
    body = f"""
        pool = Pool(2, survive_losses={survive_losses})
        other = pool.apply_async(hold, ["other"])
        with raises(GpuSchedError, "The pool has ended", "was killed by SIGKILL") as caught:
            pool.map(lambda n: n and hold(n), range(3), checkpoint="saved")
        show(caught.error.partial_results)
        for call in other.get, pool.status, lambda: pool.map(abs, [1]):
            with raises(GpuSchedError, "was killed by SIGKILL"):
                call()
    """
    program = local.start_plain(script(body))
    wait_until(lambda: len(started(local)) == 2)
    local.kill(local.agent() if victim == "scheduler" else roles.worker_of(held(local)[0]))
    assert shown(program.wait(check=True)) == [{"0": 0}]
    local.wait_until_no_process_is_left()


def test_a_failed_start_is_an_ordinary_exception_with_the_fix(local):
    local.driver.set(1, init_error=VERSION_MISMATCH)
    body = """
        for arguments, words in [
            ({}, ["does not work", "nvidia-smi"]),
            ({"processes": 0}, ["above zero"]),
            ({"retrys": 1}, ["'retries'"]),
            ({"initargs": [1]}, ["without initializer"]),
            ({"hosts": ["a b"]}, ["give names"]),
            ({"hosts": ["-oProxyCommand=x"]}, ["not a host name"]),
            ({"hosts": "a", "slurm": "-N1"}, ["Give only one"]),
            ({"nodelist": "missing"}, ["cannot be read"]),
            ({"slurm": "2 nodes"}, ["--nodes=2"]),
        ]:
            with raises(ConfigError, *words):
                Pool(**arguments)
        os.environ["PATH"] = "/nowhere"
        with raises(ConfigError, "salloc", "login node"):
            Pool(slurm="-N1")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        show(Pool(1).map(abs, [-1]))
    """
    assert shown(run(local, body)) == [[1]] and not local.processes()


def test_it_is_refused_where_it_cannot_work(local):
    body = """
        with Pool(1) as pool:
            with raises(ConfigError, "A task cannot start a Pool"):
                pool.map(Pool, [1])
            with raises(SerializationError, "tasks cannot use it"):
                pool.map(abs, [pool])
            if not os.fork():
                with raises(ConfigError, "forked child"):
                    pool.map(abs, [1])
                sys.stdout.flush()
                os._exit(0)
            show([os.wait()[1], pool.map(abs, [-1])])
    """
    assert shown(run(local, body)) == [[0, [1]]]
    local.run(app("with raises(ConfigError, 'import pool'):\n    Pool()"), 2)


def test_status_drain_and_report_see_it(local):
    local.driver.set(2)
    program = local.start_plain(script("show(pool.map(hold, 'ab'))"), args=["--rate", "1"])
    wait_until(lambda: len(started(local)) == 2)
    local.cli("drain", "1")
    status = json.loads(local.cli("status", "--json").output)
    assert [gpu["state"] for gpu in status["gpus"]] == ["busy", "drained"]
    assert (status["script"], status["arguments"]) == ("app.py", ["--rate", "1"])
    local.write("release", "")
    assert shown(program.wait(check=True)) == [["a", "b"]]
    assert json.loads(local.cli("status", "--json").output)["state"] == "ended"
    local.cli("report")


def test_large_values_with_few_descriptors_to_spare(local):
    body = """
        import numpy as np, resource
        with Pool(2) as pool:
            shared, items = pool.put(np.ones(300_000)), [np.full(20_000, n) for n in range(300)]
            for limit in 64, len(os.listdir("/proc/self/fd")) - 1:
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, 1024))
                results = pool.map_async(lambda item: item + shared[0], items).get()
                resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
                show([int(r.sum()) for r in results] == [20_000 * (n + 1) for n in range(300)])
    """
    assert shown(run(local, body)) == [True, True]


def test_large_values_arrive_whole_when_pe_0_has_no_descriptor_to_spare(local):
    body = """
        with Pool(1) as pool:
            early = pool.put(bytes(2**20))
            show(pool.apply(len, [early]))
            until(Path("limited").exists)
            late = pool.put(b"x" * 2**20)
            joined = pool.map(lambda item: early + late + item, [b"y" * 2**20])
            show(joined == [bytes(2**20) + b"x" * 2**20 + b"y" * 2**20])
    """
    program = local.start_plain(script(body))
    wait_until(lambda: shown(program))
    (pe_0,) = wait_until(lambda: roles.agents(local.processes()))
    pe_0.rlimit(psutil.RLIMIT_NOFILE, (10, 10))
    local.write("limited", "")
    assert shown(program.wait(check=True)) == [2**20, True]


def test_over_ssh_the_callers_host_has_workers_only_if_it_is_named(two_hosts):
    two_hosts.driver.set(2)
    body = """
        for hosts in ["hostb"], "hostb, hosta":
            with Pool(hosts=hosts) as pool:
                show(sorted(gpu["id"] for gpu in pool.status()["gpus"]))
                show(pool.map(len, [bytes(200_000)], resources=Resources(device="hostb")))
    """
    two_hosts.write("app.py", script(body))
    program = two_hosts.spawn(sys.executable, "app.py").wait(90, check=True)
    both = ["hosta:0", "hosta:1", "hostb:0", "hostb:1"]
    assert shown(program) == [both[2:], [200_000], both, [200_000]]
    assert "idle" not in program.output


@pytest.mark.parametrize("start", [["app.py"], ["-m", "app"]])
def test_run_starts_a_plain_script_once(local, start):
    local.write("work.py", "from charm_gpusched import Pool")
    local.write("app.py", "import sys, work\nprint('ran', work.Pool().size)\nsys.exit(3)")
    program = local.cli("run", "--cpu-workers", 3, *start, check=False)
    assert program.returncode == 3 and program.output.count("ran 3\n") == 1


def test_run_still_starts_a_program_whose_charm4py_it_could_not_see(local):
    source = script("""
        charm = __import__("charm4py").charm
        charm.start(lambda args: (show(pool.map(abs, [-1])), charm.exit()))
    """)
    local.write("app.py", source)
    assert shown(
        local.cli("run", "app.py", env={"PYTHONPATH": local.environment["PYTHONPATH"]})
    ) == [[1]]


def test_ctrl_c_at_any_moment_leaves_the_pool_usable(local):
    body = """
        import random, signal
        pool, large, chance = Pool(2, progress=False), bytes(2**20), random.Random(1)
        executor = pool.executor()
        calls = [
            lambda: pool.map(abs, range(300)),
            lambda: pool.map(abs, range(9), checkpoint="saved"),
            lambda: list(pool.imap(abs, iter(range(300)))),
            lambda: [pool.apply_async(abs, [n]) for n in range(9)][-1].get(),
            lambda: pool.apply(len, [large]),
            lambda: list(executor.map(abs, range(9))),
            lambda: (pool.put(large), pool.status()),
        ]
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        sys.unraisablehook = lambda _: signal.setitimer(signal.ITIMER_REAL, 0.001)  # A finalizer.
        for number in range(60 * len(calls)):
            try:
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.0001, 0.003))
                while True:
                    calls[number % len(calls)]()
            except KeyboardInterrupt:
                assert pool.apply(abs, [-number]) == number
        pool.close()
        pool.join()
        show(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    """
    assert shown(local.start_plain(script(body)).wait(150, check=True)) == [True]
