"""`add`, `queue` and `wait`. The `local` fixture ends each test's queue, by its processes' ids."""

import json
import os
import sqlite3
import stat
from pathlib import Path

from charm_gpusched.runs.records.record import stored_runs
from support.conditions import wait_until

BLOCK = "sh", "-c", "echo up; until [ -e go ]; do sleep 0.05; done"
STATES = "done", "failed", "cancelled", "running", "waiting", "held", "stranded"
THREADS = "OMP_NUM_THREADS", "MKL_NUM_THREADS"


def add(machines, *words, **where):
    return machines.cli("add", *words, **where).output.splitlines()[-1]


def note(name):
    return "--", "sh", "-c", f"echo {name} >> ran"


def listed(machines, *options):
    """Return each row's id and state."""
    rows = (line.split() for line in machines.cli("queue", *options).output.splitlines())
    return [" ".join(row[:2]) for row in rows if row[1] in STATES]


def refusal(machines, *words, **where):
    program = machines.cli(*words, check=False, **where)
    assert program.returncode == 1 and "Traceback" not in program.output, program.output
    return program.output


def test_a_day_with_the_queue(local):
    local.driver.set(1)
    first = {"FIRST_ONLY": 1, "OMP_NUM_THREADS": 7}
    assert add(local, "--", *BLOCK, env=first) == "q1"
    (local.directory / "sub").mkdir()
    show = "import json, os, sys; print(json.dumps([os.getcwd(), sys.argv[1:], dict(os.environ)]))"
    words = ["a b", "$HOME", "*", "; x", "--", "", "\udce9"]
    command = "env", "-C", "sub", "OWN=2", "charm-gpusched", "add", "python", "-c", show, *words
    assert local.spawn(*command).wait(check=True).output == "q2\n"
    add(local, "--", "sh", "-c", "echo q3 >> ran; exit 7")
    add(local, "--after", "q3", *note("q4"))
    add(local, "--after", "q2", "--after", "q1", *note("q5"))
    add(local, "--priority", "2", *note("q6"))
    add(local, *note("q7"))
    add(local, *note("q8"))
    add(local, "--after", "q1", *note("q9"))
    local.cli("priority", "q7", "3")
    local.cli("priority", "q5", "-1")
    local.cli("cancel", "q8")
    local.cli("cancel", "q9", "--run", "queue")
    assert ", ".join(listed(local)) == (
        "q8 cancelled, q9 cancelled, q1 running, q7 waiting, q6 waiting, q2 waiting, q3 waiting, "
        "q4 held, q5 held"
    )
    assert "q1 sh -c" in local.cli("status").output
    waiter, log = local.spawn("charm-gpusched", "wait", "q3"), local.cli("logs", "q1")
    assert log.output == "up\n" and waiter.returncode is None

    local.write("go", "")
    assert waiter.wait().returncode == 7
    assert "4 commands did not succeed" in refusal(local, "wait")
    assert (local.directory / "ran").read_text().split() == ["q7", "q6", "q3", "q5"]
    assert "q3 did not succeed" in refusal(local, "wait", "q4")
    directory, arguments, variables = json.loads(local.cli("logs", "q2", "-f").output)
    assert (directory, arguments) == (str(local.directory / "sub"), words)
    assert (variables["OWN"], variables["CUDA_VISIBLE_DEVICES"]) == ("2", "0")
    assert "FIRST_ONLY" not in variables and "7" not in map(variables.get, THREADS)

    assert "can never run" in refusal(local, "add", "--gpus", "2", "true")
    assert "No shell reads" in refusal(local, "add", "echo a > b")
    script = local.write("run.sh", "#!/bin/sh\r\ntrue\r\n")
    assert "is a file, but no program" in refusal(local, "add", script)
    script.chmod(0o700)
    assert "Unix line ends" in refusal(local, "wait", add(local, script))
    assert "server of tmux" in refusal(local, "add", "tmux", "new", "-d")
    assert "no command q99" in refusal(local, "add", "--after", "q99", "true")
    assert "chooses each" in refusal(local, "add", "true", env={"CUDA_VISIBLE_DEVICES": 0})
    assert (
        local.cli("wait", add(local, "--timeout", "1", "sleep", "60"), check=False).returncode
        == 124
    )
    local.cli("wait", add(local, "charm-gpusched", "add", "true"))
    local.cli("report")
    (database,) = local.state_dir.glob("queue-*/commands.sqlite")
    assert [stat.S_IMODE(p.stat().st_mode) for p in (database, database.parent)] == [0o600, 0o700]
    local.cli("queue", "--stop")
    local.wait_until_no_process_is_left()


def test_fifty_at_once_make_one_queue_which_ends_when_idle_and_starts_again(local):
    local.driver.set(2)
    local.write("charm-gpusched.toml", "idle_timeout = 1")
    # Forked after the imports, so that all fifty meet at the same moment.
    script = """
        import os, sys
        from charm_gpusched.cli.main import main
        from charm_gpusched.cli.queue import adding
        for _ in range(50):
            if not os.fork():
                os._exit(main(["add", "--", *sys.argv[1:]]))
        sys.exit(any(os.wait()[1] for _ in range(50)))
        """
    adders = local.spawn("python", local.write("adders.py", script), *BLOCK).wait(check=True)
    assert sorted(adders.output.split()) == sorted(f"q{n}" for n in range(1, 51))
    local.write("go", "")
    local.cli("wait")
    assert len(stored_runs(local.state_dir)) == 1
    local.wait_until_no_process_is_left()
    assert (len(listed(local)), len(listed(local, "--all"))) == (20, 50)
    local.cli("wait", add(local, "--after", "q50", "true"))
    assert local.cli("logs", "q1").output == "up\n"
    local.wait_until_no_process_is_left()


def test_nothing_is_lost_when_every_process_is_killed(local):
    local.driver.set(1)
    add(local, "--", *BLOCK)
    add(local, *note("q2"))
    add(local, *note("q3"))
    add(local, "--after", "q2", *note("q4"))
    local.cli("priority", "q3", "1")
    local.close()

    assert "4 commands unfinished" in local.cli("queue").output
    assert "--resume" in refusal(local, "wait", "q2")
    again = local.cli("add", *note("q5")).output
    assert "4 commands unfinished" in again and "q2 sh -c 'echo q2 >> ran'" in again
    local.cli("wait", "q5")
    local.write("go", "")
    assert local.cli("queue", "--resume").output == "Resumed 4 commands.\n"
    local.cli("wait")
    assert (local.directory / "ran").read_text().split() == ["q5", "q3", "q2", "q4"]

    add(local, "sleep", "600")
    local.kill(local.agent())
    local.wait_until_no_process_is_left()
    assert listed(local)[-1] == "q6 stranded"
    local.cli("cancel", "q6")
    assert "unfinished" not in local.cli("queue").output


def test_a_queue_that_cannot_start_says_why_and_a_stored_one_is_taken_up(local):
    folder = local.state_dir / f"queue-{os.uname().nodename}"
    folder.mkdir(0o700, parents=True)
    sample = (Path(__file__).parents[1] / "data" / "queue-format-1.sql").read_text()
    database = sqlite3.connect(folder / "commands.sqlite")
    database.executescript(sample.replace("/home/me", str(local.directory)))
    database.close()
    local.driver.set(0)
    said = refusal(local, "add", *note("q4"), env={"CHARM_GPUSCHED_REQUIRE_GPUS": 1})
    assert "keeps q4" in said and "require_gpus" in said
    assert listed(local) == ["q1 failed", "q2 stranded", "q3 stranded", "q4 stranded"]
    local.driver.set(1)
    local.cli("queue", "--resume")
    local.cli("wait")
    assert sorted((local.directory / "ran").read_text().split()) == ["q2", "q3", "q4"]
    local.cli("queue", "--stop")


def test_queue_and_wait_serve_any_run(local):
    local.driver.set(1)
    local.write("sweep.txt", f"{BLOCK[2]}\nsh -c 'exit 5'\ntrue\necho last")
    run = local.spawn("charm-gpusched", "exec", "sweep.txt")
    run.wait_for_output("] up")
    local.cli("priority", "last", "1")
    local.cli("cancel", "1.2")
    expected = ["1.2 cancelled", "1.0 running", "1.3 waiting", "1.1 waiting"]
    wait_until(lambda: listed(local) == expected)
    waiter = local.spawn("charm-gpusched", "wait", "exit 5")
    local.write("go", "")
    assert waiter.wait().returncode == 5
    assert "2 tasks did not succeed" in refusal(local, "wait")
    assert listed(local) == ["1.0 done", "1.1 failed", "1.2 cancelled", "1.3 done"]
    local.cli("wait", "1.3")
    assert "no end of a task 1.9" in refusal(local, "wait", "1.9")


def test_wait_gives_the_status_of_a_python_task_whatever_its_error_says(local):
    local.driver.set(1)
    source = """
        import os, subprocess
        from charm_gpusched import Pool

        def fail(_):
            raise RuntimeError("the solver exited with code 256")

        with Pool() as pool:
            options = {"retries": 0, "return_exceptions": True}
            pool.map(fail, [0], **options)
            pool.map(os._exit, [3], **options)
            pool.map(subprocess.check_call, [["sh", "-c", "kill -34 $$"]], **options)
    """
    local.spawn("python", local.write("app.py", source)).wait(check=True)
    statuses = [local.cli("wait", f"{job}.0", check=False).returncode for job in (1, 2, 3)]
    assert statuses == [1, 3, 128 + 34]
