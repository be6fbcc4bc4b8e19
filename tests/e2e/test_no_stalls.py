"""The pool goes on while main() does not yield: nothing here calls charm.sleep, or waits for it."""

import importlib.util
import json
import re
from textwrap import dedent

import pytest

from support.apps import app, shown, started
from support.conditions import require, wait_until

TOP = dedent("""
    def touch(name):
        time.sleep(0.05)
        Path(f"ran.{name}").touch()
        return name

    def have_run(count):
        return len(list(Path().glob("ran.*"))) == count

    def spin(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            pass

    def multiply(_):
        import numpy
        numpy.ones((300, 300)) @ numpy.ones((300, 300))
""")


@pytest.mark.parametrize(
    ("machines", "pes", "pause"),
    [("local", 3, "time.sleep"), ("local", 3, "spin"), ("two_hosts", 4, "multiply")],
)
def test_tasks_run_during_a_pause(request, machines, pes, pause):
    body = f"""
        future = pool.map_async(touch, range(24))
        until(lambda: have_run(24), {pause})
        results = pool.imap(touch, range(24, 100))
        until(lambda: have_run(100), {pause})
        show(future.get() + list(results))
    """
    assert shown(request.getfixturevalue(machines).run(app(body, TOP), pes)) == [list(range(100))]


def test_retries_timeouts_and_checkpoints_go_on_during_a_pause(local):
    top = """
        def task(name):
            with open("ran", "a") as log:
                print(name, file=log)
            if not context().attempt:
                os._exit(1) if name == "crash" else time.sleep(600)
            return name.upper()
    """
    body = """
        options = {"timeout": 1, "retry_on": TaskTimeoutError, "checkpoint": "saved"}
        future = pool.map_async(task, ["crash", "hang"], **options)

        def saved():
            return b"".join(path.read_bytes() for path in Path("saved").rglob("*.results"))

        until(lambda: b"CRASH" in saved() and b"HANG" in saved())
        show(future.get())
    """
    assert shown(local.run(app(body, top), 3)) == [["CRASH", "HANG"]]


def test_status_and_commands_work_during_a_pause(local):
    local.driver.set(2)
    body = """
        future = pool.map_async(hold, range(3), return_exceptions=True)
        until(Path("end").exists, spin)
        show([type(result).__name__ for result in future.get()])
    """
    program = local.start(app(body, TOP), 3)
    wait_until(lambda: len(started(local)) == 2)
    local.cli("drain", "1")
    local.cli("cancel", "1.0")
    status = json.loads(local.cli("status", "--json").output)
    assert [gpu["state"] for gpu in status["gpus"]] == ["busy", "drained"]
    assert not status["computing"] and status["tasks"]["cancelled"] == 1
    local.write("release", "")
    local.write("end", "")
    assert shown(program.wait(check=True)) == [["TaskCancelledError", "int", "int"]]
    assert "2 tasks done, 0 failed, 0 retried, 1 cancelled" in program.output


def test_users_chares_see_no_difference(local):
    """Their messages wait, in order, for the main thread to come back to Charm++."""
    top = """
        import threading
        received = []

        class Listener(Chare):
            def hear(self, number):
                received.append((number, threading.current_thread().name))

            @coro
            def nap(self):
                charm.sleep(0.01)
                self.hear("awake")

        class Talker(Chare):
            def talk(self, listener):
                Path("called").touch()
                until(Path("talk").exists)
                for number in range(200):
                    listener.hear(number)
                self.thisProxy.done()

            def done(self):
                Path("talked").touch()
    """
    body = """
        listener = Chare(Listener, onPE=0)
        pool.map(abs, [1])
        Chare(Talker, onPE=1).talk(listener)
        until(Path("called").exists, charm.sleep)  # The call leaves only while main() yields.
        listener.nap()
        future = pool.map_async(lambda name: until(Path("talked").exists) and touch(name), range(8))
        before = list(received)
        Path("talk").touch()
        until(lambda: have_run(8))
        assert received == before
        until(lambda: len(received) == 201, charm.sleep)
        show([number for number, _ in received if number != "awake"] == list(range(200)))
        show(sorted({thread for _, thread in received}))
    """
    assert shown(local.run(app(body, TOP + dedent(top)), 3)) == [True, ["MainThread"]]


def test_a_slow_state_dir_delays_no_task(local):
    top = """
        from charm_gpusched.base import files

        def write_when_released(*args, write=files.write_json):
            Path("writing").touch()
            until(Path("release").exists)
            write(*args)

        files.write_json = write_when_released
    """
    body = """
        pool.size
        until(Path("writing").exists)
        show(pool.map(touch, range(24)))
        Path("release").touch()
    """
    assert shown(local.run(app(body, TOP + dedent(top)), 3)) == [list(range(24))]
    assert json.loads(local.cli("status", "--json").output)["tasks"]["done"] == 24


def test_threads_may_be_the_first_to_use_the_pool_on_any_pe(local):
    top = """
        from concurrent.futures import ThreadPoolExecutor

        def from_threads():
            def work(n):
                mapped = pool.map(abs, [-n], isolate=charm.myPe() > 0 or n % 2 == 0)
                return [pool.apply_async(abs, [-n]).get(), *mapped, *pool.imap(abs, [-n])]

            with ThreadPoolExecutor(4) as threads:
                return list(threads.map(work, range(12)))

        class Elsewhere(Chare):
            def run(self):
                return from_threads()

            def block(self):
                with raises(ConfigError, "plain entry method", "@coro"):
                    pool.map(Path("ran").write_text, ["yes"])
    """
    body = """
        show(from_threads())
        elsewhere = Chare(Elsewhere, onPE=2)
        show(elsewhere.run(ret=True).get())
        elsewhere.block(awaitable=True).get()
        charm.waitQD()
        assert not Path("ran").exists()
    """
    assert shown(local.run(app(body, top), 3)) == [[[n] * 3 for n in range(12)]] * 2


def test_a_thread_of_a_task_in_a_pe_is_refused_rather_than_left_waiting(local):
    body = """
        from concurrent.futures import ThreadPoolExecutor

        def parent(_):
            with ThreadPoolExecutor(1) as threads:
                return threads.submit(pool.map, abs, [1]).result()

        with raises(ConfigError, "Wait in the task itself"):
            pool.map(parent, [0], isolate=False)
    """
    local.run(app(body), 2)


def test_optunas_threads_fill_four_gpus(local):
    require(importlib.util.find_spec("optuna"), "needs optuna")
    local.driver.set(4)
    body = """
        import optuna

        def train(number, rate):
            meet("trials", number, 4)
            return rate, context().gpu_ids[0]

        def objective(trial):
            suggested = trial.suggest_float("rate", 0, 1)
            rate, gpu = pool.apply_async(train, [trial.number, suggested]).get()
            trial.set_user_attr("gpu", gpu)
            return rate

        study = optuna.create_study()
        study.optimize(objective, n_trials=12, n_jobs=4)
        assert all(trial.value == trial.params["rate"] for trial in study.trials)
        show(sorted(trial.user_attrs["gpu"] for trial in study.trials[:4]))

        # What docs/trials.md says of a trial that is passed to a task.
        for sampler in study.sampler, optuna.samplers.TPESampler(seed=1):
            study = optuna.create_study(sampler=sampler)
            trials = [study.ask() for _ in range(4)]
            rates = pool.map(lambda trial: trial.suggest_float("rate", 0, 1), trials)
            assert len(set(rates)) == 4 and not any(trial.params for trial in study.trials)
    """
    assert shown(local.run(app(body), 5)) == [[0, 1, 2, 3]]


def test_a_thousand_open_calls_print_one_progress_line(local):
    body = """
        futures = [pool.map_async(hold, [0]) for _ in range(2)]
        futures += [pool.map_async(abs, [-n]) for n in range(1000)]
        show([future.get(timeout=86400)[0] for future in futures[2:]] == list(range(1000)))
        from charm_gpusched.base.loop import Loop
        import gc
        for n in range(300):
            pool.apply_async(abs, [n]).get(timeout=86400)
        show(max(len(loop._timers) for loop in gc.get_objects() if type(loop) is Loop) < 100)
    """
    program = local.start(app(body), 3)
    program.wait_for_output("1,002 calls open: 0 tasks done in all, 1,000 queued, 2/2 workers busy")
    local.write("release", "")
    assert shown(program.wait(check=True)) == [True, True]
    assert not re.search(r"(abs|hold): \d+/1 done", program.output)


ENDINGS = {
    "a signal handler": """
        signal.signal(signal.SIGALRM, lambda *_: charm.exit(3))
        future = pool.map_async(hold, "ab")
        until(lambda: list(Path().glob("started.*")), charm.sleep)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        future.get()
    """,
    "a chare, while main joins a thread": """
        Chare(Ender, onPE=1).end_soon()
        until(Path("called").exists, charm.sleep)  # The call leaves only while main() yields.
        with ThreadPoolExecutor(1) as threads:
            threads.submit(pool.map, hold, "ab").result()
    """,
    "a thread that is the first to use the pool": """
        def work():
            time.sleep(0.1)  # By then the PE is idle.
            pool.map(abs, [1])
            charm.exit(3)

        threading.Thread(target=work).start()
        charm.Future().get()
    """,
}


@pytest.mark.parametrize("ender", ENDINGS)
def test_the_program_can_be_ended_by(local, ender):
    top = """
        import signal, threading
        from concurrent.futures import ThreadPoolExecutor

        class Ender(Chare):
            @coro
            def end_soon(self):
                Path("called").touch()
                until(lambda: list(Path().glob("started.*")), charm.sleep)
                charm.exit(3)
    """
    program = local.run(app(ENDINGS[ender], top), 3, check=False)
    assert program.returncode == 3 and "Time in tasks" in program.output, program.output


def test_a_forked_child_is_refused_and_harms_nothing(local):
    body = """
        pool.size
        if not (child := os.fork()):
            with raises(ConfigError, "forked child"):
                pool.map(abs, [1])
            os._exit(0)
        show([os.waitpid(child, 0)[1], pool.map(abs, [-1])])
    """
    assert shown(local.run(app(body), 2)) == [[0, [1]]]
