"""Everything goes wrong at random, on two hosts. `make chaos` runs it at full length."""

import contextlib
import os
import random
import time

import psutil

from support.apps import app, shown

TASKS = int(os.environ.get("CHAOS_TASKS", 1500))
KILLS = int(os.environ.get("CHAOS_KILLS", 2))
SEED = int(os.environ.get("CHAOS_SEED", 1))

TOP = """
    import random
    SEED, TASKS = map(int, sys.argv[1:3])

    def task(number):
        fate = random.Random(f"{SEED} {number} {context().attempt}").random()
        if fate < 0.002:
            os.abort()
        if fate < 0.003:
            time.sleep(600)
        if fate < 0.005:
            raise RuntimeError("CUDA out of memory. Tried to allocate 1 GiB")
        time.sleep(fate / 100)
        return number, number**2
"""
BODY = """
    options = {"timeout": 1, "retry_on": TaskTimeoutError, "retries": 20, "checkpoint": "saved"}
    results = []
    for result in pool.imap_unordered(task, range(TASKS), **options):
        results.append(result)
        if len(results) % 10 == 0:
            print("delivered", len(results))
    show([sorted(results), pool.status()["tasks"]])
"""


def delivered(program):
    return 10 * program.output.count("delivered ")


def kill_one(machines, chance, is_victim):
    with contextlib.suppress(psutil.Error, IndexError):
        chance.choice([p for p in machines.processes() if is_victim(p.cmdline())]).kill()


def test_every_result_is_right_and_delivered_once(two_hosts):
    two_hosts.driver.set(2)
    chance = random.Random(SEED)
    kill_points = sorted(chance.sample(range(TASKS // 10, TASKS * 7 // 10), KILLS))
    deadline = time.monotonic() + 120 + TASKS / 10
    before_last_kill = 0
    for kill_at in [*kill_points, None]:
        program = two_hosts.start(app(BODY, TOP), 6, args=[SEED, TASKS])
        next_runner_kill = 0
        while program.returncode is None:
            assert time.monotonic() < deadline, program.output[-3000:]
            count = delivered(program)
            if kill_at is not None and count >= kill_at:
                before_last_kill = count
                kill_one(two_hosts, chance, lambda command: "app.py" in command[:3])
                program.wait()
            elif count > next_runner_kill:
                next_runner_kill = count + chance.randrange(300)
                kill_one(
                    two_hosts,
                    chance,
                    lambda command: command[1:2] == ["-c"] and "runner" in command[2],
                )
            time.sleep(0.02)
        two_hosts.wait_until_no_process_is_left()
    assert program.returncode == 0, program.output[-3000:]
    ((results, counts),) = shown(program)
    assert results == [[number, number**2] for number in range(TASKS)]
    assert (
        counts["restored"] >= before_last_kill > 0 and counts["done"] + counts["restored"] == TASKS
    )
    print(f"{TASKS} tasks, {KILLS} kills of the job; its last run: {counts}")
