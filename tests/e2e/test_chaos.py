"""Everything goes wrong at random, on five hosts. `make chaos` runs it at full length.

Tasks, runners, PEs, links and hosts fail, and the whole job is killed and resumed. Every result
must be right and arrive once, no task may run twice at once, and no process may be left.
`make chaos SEED=2` picks another run.
"""

import contextlib
import os
import random
import re
import signal
import time
from collections import Counter

import psutil
import pytest

from support import roles
from support.apps import shown, start_in

TASKS = int(os.environ.get("CHAOS_TASKS", 3000))
KILLS = int(os.environ.get("CHAOS_KILLS", 1))
SEED = int(os.environ.get("CHAOS_SEED", 1))

TOP = f"""
    import fcntl, random
    configure(host_timeout=4)

    def right_value(number):
        return random.Random(number).randbytes(8 if number % 50 else 200_000)

    def task(number):
        fate = random.Random(f"{SEED} {{number}} {{context().attempt}}").random()
        with open("locks", "a") as locks:
            try:
                fcntl.lockf(locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)
            except OSError:
                Path("twice-at-once").touch()
            if fate < 0.002:
                Path("a task has aborted").touch()
                os.abort()
            if fate < 0.003:
                Path("a task has hung").touch()
                time.sleep(600)
            if fate < 0.005:
                Path("a task has run out of memory").touch()
                raise RuntimeError("CUDA out of memory. Tried to allocate 1 GiB")
            time.sleep(fate * {max(0.01, 150 / TASKS)})
        return number, right_value(number)
"""
BODY = f"""
    options = dict(timeout=1, retry_on=TaskTimeoutError, retries=20, checkpoint="saved")
    seen = set()
    for number, value in pool.imap_unordered(task, range({TASKS}), **options):
        assert number not in seen and value == right_value(number)
        seen.add(number)
        if len(seen) % 10 == 0:
            print("delivered", len(seen))
    counts = pool.status()["tasks"]
    until(Path("release").exists, timeout=200)
    show([seen == set(range({TASKS})), counts, pool.map(abs, [-1, -2])])
"""


class Chaos:
    """One run's faults. Each is a generator, which yields for as long as it has to wait."""

    def __init__(self, machines, program, chance, done):
        self._machines, self._network = machines, machines.network
        self._program, self._chance, self._done = program, chance, done

    @property
    def delivered(self):
        return 10 * self._program.output.count("delivered ")

    def steps(self, names):
        """Two at a time. More could put one task on three lost workers, which rightly fails it."""
        hosts = self._chance.sample(self._machines.hosts[1:], 4)
        names = self._chance.sample(names, len(names))
        faults = [getattr(self, name)(host) for name, host in zip(names, hosts, strict=False)]
        for pair in faults[:2], faults[2:]:
            yield from self._progress(self._chance.randrange(100, 300))
            yield from self.cut_briefly(self._chance.choice(hosts[2:]))
            while pair := [fault for fault in pair if next(fault, "over") != "over"]:
                yield

    def crash(self, host):
        assert self._machines.agent(host)
        self._network.crash(host)
        yield from self._loss(host, "crash")

    def cut(self, host):
        assert self._machines.agent(host)
        self._network.cut(host)
        yield from self._loss(host, "cut")

    def cut_and_mend(self, host):
        yield from self.cut(host)
        self._network.restore(host)
        self._done["cut_and_mend"] += 1

    def cut_briefly(self, host):
        self._network.cut(host)
        mend_at = time.monotonic() + self._chance.uniform(0, 2)
        while time.monotonic() < mend_at:
            yield
        self._network.restore(host)
        self._done["cut_briefly"] += 1

    def kill_pe(self, host):
        self._signal_pe(host, signal.SIGKILL)
        yield from self._loss(host, "kill_pe")

    def stop_pe(self, host):
        self._signal_pe(host, signal.SIGSTOP)
        yield from self._loss(host, "stop_pe")

    def kill_runner(self):
        if runners := roles.runners(self._machines.processes()):
            with contextlib.suppress(psutil.NoSuchProcess):  # Its task may have crashed it first.
                self._machines.kill(self._chance.choice(runners))
                self._done["kill_runner"] += 1

    def kill_job(self):
        self._machines.kill(self._machines.agent("hosta"))
        self._done["kill_job"] += 1

    def _signal_pe(self, host, number):
        pes = [self._machines.agent(host), *roles.workers(self._machines.processes(host))]
        self._machines.send_signal(self._chance.choice(pes), number)

    def _loss(self, host, kind):
        while not re.search(f"{host} (is|are) lost", self._program.output):
            yield
        self._done[kind] += 1

    def _progress(self, results):
        goal = min(self.delivered + results, TASKS)
        while self.delivered < goal:
            yield


@pytest.mark.parametrize(
    ("form", "faults"),
    [
        ("Charm4py", ["crash", "cut_and_mend", "kill_pe", "stop_pe"]),
        ("plain", ["crash", "cut_and_mend", "kill_pe", "stop_pe"]),
        ("charmrun", ["crash", "cut", "stop_pe"]),  # It ends the job when it hears of a death.
    ],
)
def test_every_result_is_right_and_delivered_once(five_hosts, form, faults):
    five_hosts.driver.set(2)
    chance, done = random.Random(f"{SEED} {form}"), Counter()
    share = TASKS * 6 // 10 // KILLS
    kill_points = [n * share + chance.randrange(share // 3, share) for n in range(KILLS)]
    deadline = time.monotonic() + 200 + TASKS / 20
    before_last_kill = 0
    for kill_at in [*kill_points, None]:
        program = start_in(form, five_hosts, BODY, TOP)
        chaos = Chaos(five_hosts, program, chance, done)
        restored, steps, next_runner_kill = before_last_kill, None, 0
        while program.returncode is None:
            assert time.monotonic() < deadline, program.output[-3000:]
            count = chaos.delivered
            if kill_at is not None and count >= kill_at:
                before_last_kill, kill_at = count, None
                chaos.kill_job()
                assert program.wait().returncode
                break
            if count > restored:
                steps = steps or chaos.steps(faults)
                if next(steps, "over") == "over" and kill_at is None:
                    (five_hosts.directory / "release").touch()
                if count > next_runner_kill:
                    next_runner_kill = count + chance.randrange(600)
                    chaos.kill_runner()
            time.sleep(0.02)
        assert kill_at is None, program.output[-3000:]
        five_hosts.wait_until_no_process_is_left(30)
        for host in five_hosts.hosts:
            five_hosts.network.restore(host)
    assert program.returncode == 0, program.output[-3000:]
    ((has_all, counts, last_call),) = shown(program)
    assert has_all and last_call == [1, 2]
    assert not (five_hosts.directory / "twice-at-once").exists()
    assert counts["restored"] >= before_last_kill > 0
    assert counts["done"] + counts["restored"] == TASKS
    assert all(done[fault] for fault in [*faults, "cut_briefly", "kill_runner"]), done
    assert done["kill_job"] == KILLS
    for mishap in "aborted", "hung", "run out of memory":
        assert (five_hosts.directory / f"a task has {mishap}").exists()
    print(f"\n{form}: {TASKS} tasks through {dict(done)}; the last run: {counts}")
