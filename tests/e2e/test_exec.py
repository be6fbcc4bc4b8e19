"""`charm-gpusched exec`. unit/cli/test_command_file.py has the syntax of its file."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

from charm_gpusched import read_checkpoint
from charm_gpusched.runs.records.record import stored_runs
from support.conditions import wait_until
from support.driver import GIB, FakeGpu

DATA = Path(__file__).parents[1] / "data"
WAIT_FOR = "until [ -e {} ]; do sleep 0.05; done".format


def status(machines, **where):
    return json.loads(machines.cli("status", "--json", **where).output)


def test_each_command_has_a_gpu_a_label_and_a_log_on_two_hosts(two_hosts):
    two_hosts.driver.set(1)
    lines = [
        f'echo "{name} $RATE $(hostname) $CUDA_VISIBLE_DEVICES"; {WAIT_FOR("go")}'
        for name in ("first", "second")
    ]
    text = "\ufeff# A sweep\r\n\r\n" + "\r\n".join(lines).replace("; until", "; \\\r\nuntil")
    two_hosts.write("sweep.txt", text)
    command = "charm-gpusched", "exec", "--nodelist", two_hosts.nodelist, "sweep.txt"
    queue = two_hosts.spawn(*command, env={"RATE": 0.5})
    queue.wait_for_output("] first")
    queue.wait_for_output("] second")

    def both_running():
        running = status(two_hosts, host="hostb")["running"]
        return len(running) == 2 and running

    rows = sorted(wait_until(both_running), key=lambda row: row["task"])
    assert [row["label"] for row in rows] == lines
    assert sorted(row["gpus"] for row in rows) == [["hosta:0"], ["hostb:0"]]
    two_hosts.write("go", "")
    assert "2 tasks done, 0 failed" in queue.wait(check=True).output
    assert two_hosts.cli("logs", "second").output == f"second 0.5 {rows[1]['host']} 0\n"


def test_a_lost_hosts_command_runs_again_and_the_report_says_so(two_hosts, report):
    two_hosts.driver.set(1)
    two_hosts.write("sweep.txt", f"echo on $(hostname); {WAIT_FOR('go')}\n" * 2)
    command = "charm-gpusched", "exec", "--nodelist", two_hosts.nodelist, "sweep.txt"
    queue = two_hosts.spawn(*command, env={"CHARM_GPUSCHED_HOST_TIMEOUT": 3})
    queue.wait_for_output("] on hostb")
    (task,) = re.findall(r"\[(\S+) hostb:0\]", queue.output)
    wait_until(lambda: "hostb" in two_hosts.cli("logs", task, check=False).output)
    two_hosts.network.crash("hostb")
    queue.wait_for_output("Host hostb is lost")
    two_hosts.write("go", "")
    assert "2 tasks done, 0 failed" in queue.wait(check=True).output

    report.open(two_hosts.state_dir)
    loss = rf"lost at .* Host hostb is lost: .* Out of service: hostb:0 Lost attempts: {task}"
    assert re.fullmatch(loss, report.text("#losses li"))
    assert report.text("#tasks .gpu, #tasks .badge") == "done | hosta:0 | done | hosta:0"
    assert (report.text("#setbacks .badge"), report.text("#setbacks .log")) == ("lost", "on hostb")


def test_failures_are_listed_at_the_end_and_a_rerun_does_only_those(local):
    local.driver.set(1)
    local.write(
        "sweep.txt",
        r"""
        echo good >> ran
        echo bad >> ran; test -e fixed || { seq 9; printf '\033]0;title\007' >&2; exit 3; }
        echo good >> ran
        echo slow >> ran; test -e fixed || python -c 'print("loading"); import time; time.sleep(99)'
        """,
    )
    command = "exec", "--timeout", "4", "--checkpoint", "saved", "sweep.txt"
    first = local.cli(*command, check=False)
    heading, bad, slow, advice = first.output.split("\n\n")[1:]
    assert (first.returncode, heading) == (1, "2 of 4 commands did not succeed:")
    assert re.match(r"line 2, task 1.1: echo bad .*: the command exited with code 3\n", bad)
    assert bad.split()[-5:] == ["6", "7", "8", "9", r"\x1b]0;title\x07"]
    assert re.fullmatch(r"line 4, task 1.3: [^:]*: it was killed after [^\n]*\n    loading", slow)
    assert "only these" in advice

    local.write("fixed", "")
    local.cli(*command)
    assert (local.directory / "ran").read_text() == "good\nbad\ngood\nslow\n" + "bad\nslow\n"


def test_only_a_command_that_runs_out_of_memory_is_retried_and_on_a_larger_card(local):
    local.driver.set([FakeGpu(total=8 * GIB), FakeGpu(total=8 * GIB), FakeGpu(total=32 * GIB)])
    message = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
    local.write("train.sh", f'[ $CUDA_VISIBLE_DEVICES = 2 ] || ! echo "{message}" >&2')
    local.write("sweep.txt", "sh train.sh\n" * 3 + "echo once >> ran; false")
    output = local.cli("exec", "sweep.txt", check=False).output
    assert message in output and re.search(r"3 tasks done, 1 failed, [2-4] retried", output), output
    assert (local.directory / "ran").read_text() == "once\n"


def test_resources_and_retries(local):
    local.driver.set(2)
    local.write("flaky.txt", "echo $CUDA_VISIBLE_DEVICES >> ran; [ $(wc -l < ran) = 2 ]")
    options = "--gpus", "2", "--gpu-memory", "1G", "--cpus", "1", "--retries", "1"
    local.cli("exec", *options, "flaky.txt")
    assert (local.directory / "ran").read_text().split() == ["0,1", "0,1"]

    refused = local.cli("exec", "--gpu-memory", "1T", "flaky.txt", check=False)
    assert refused.returncode == 1 and refused.output.count("can never run") == 1


def test_standard_input_is_run_as_it_comes_until_a_bad_line(local):
    local.driver.set(2)
    os.mkfifo(local.directory / "queue")
    queue = local.spawn("sh", "-c", "charm-gpusched exec - < queue")
    with open(local.directory / "queue", "w", buffering=1) as lines:
        print(f"echo one; {WAIT_FOR('go')}; echo late", file=lines)
        queue.wait_for_output("] one")
        print("cat; echo it's two\nfor x in 3 4; do\n  /bin/echo $x\ndone", file=lines)
        queue.wait_for_output("Line 2 (cat; echo it's two) is not a whole command")
        queue.wait_for_output("] 4")
        print("cd nowhere\ntouch body", file=lines)
        queue.wait_for_output("Line 6 (cd nowhere) has failed")
        local.write("go", "")
        assert queue.wait().returncode == 1
    assert "] late" in queue.output and "3 tasks done, 0 failed" in queue.output
    assert not (local.directory / "body").exists()


def test_ctrl_c_ends_the_commands_and_still_lists_failures(local, report):
    local.driver.set(1)
    local.write("sweep.txt", "echo why; false\nsleep 600 & echo up; sleep 600\ntouch never &")
    queue = local.spawn("env", "--default-signal=INT", "charm-gpusched", "exec", "sweep.txt")
    queue.wait_for_output("] up")
    queue.wait_for_output("exited with code 1")
    local.signal_group(queue, signal.SIGINT)
    assert queue.wait().returncode == -signal.SIGINT
    local.wait_until_no_process_is_left()
    assert "3 of 3 commands did not succeed" in queue.output, queue.output
    assert "code 1\n    why\n" in queue.output and "Traceback" not in queue.output
    assert "2 commands did not run to the end (lines 2, 3)" in queue.output
    assert not (local.directory / "never").exists()

    report.open(local.state_dir)
    assert report.text("#unfinished .text") == "sleep 600 & echo up; sleep 600"
    assert (report.text("#setbacks .badge"), report.text("#setbacks .log")) == ("failed", "why")


def test_a_bad_file_or_option_starts_nothing(local):
    local.write("sweep.txt", "touch ran\necho 'open")
    local.write("lost.txt", "sh -c 'touch ran'\ncd nowhere")
    local.write("good.txt", "touch ran")
    for arguments, complaint in [
        (["sweep.txt"], "Line 2 (echo 'open) is not a whole command"),
        (["lost.txt"], "Line 2 (cd nowhere) has failed"),
        (["missing.txt"], "missing.txt cannot be read"),
        (["--retries", "-1", "good.txt"], "retries"),
        (["--gpu-memory", "lots", "good.txt"], "lots"),
    ]:
        refused = local.cli("exec", *arguments, check=False)
        assert refused.returncode == 1 and complaint in refused.output
        assert "Traceback" not in refused.output
    assert local.cli("exec", "--dry-run", "good.txt").output == "wait\ntouch ran\nwait\n"
    assert not stored_runs(local.state_dir) and not (local.directory / "ran").exists()


def test_a_command_keeps_its_bytes_in_any_locale(local):
    local.driver.set(1)
    (local.directory / "sweep.txt").write_bytes(b"if :; then echo \xc3\xa9 \xe9 | tee ran; fi")
    env = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    assert r"echo \xe9 \udce9 |" in local.cli("exec", "--dry-run", "sweep.txt", env=env).output
    local.cli("exec", "--checkpoint", "saved", "sweep.txt", env=env)
    assert (local.directory / "ran").read_bytes() == b"\xc3\xa9 \xe9\n"
    assert local.cli("logs", "1.0", env=env).output == "\\xe9 \\ufffd\n"
    local.cli("report", env=env)


def test_a_leftover_keeps_the_gpu_and_status_says_so_and_a_kill_is_no_success(local):
    local.driver.set(1)
    local.write("sweep.txt", "sleep 600 & true\ntouch next &")
    run = local.spawn("charm-gpusched", "exec", "--checkpoint", "saved", "sweep.txt")
    run.wait_for_output("it keeps its GPU until these have ended: sleep (pid")
    wait_until(lambda: "only_leftovers_remain=sleep" in local.cli("status").output)
    assert not (local.directory / "next").exists()
    local.cli("cancel", "sleep")
    assert run.wait().returncode == 1 and (local.directory / "next").exists()
    local.wait_until_no_process_is_left()
    assert len(read_checkpoint(local.directory / "saved")) == 1


def test_a_sweep_script_runs_again_only_where_something_has_changed(local):
    def newly_run(rates="1 2", name="sweep.sh"):
        local.write(name, script.replace("RATES", rates))
        local.write("ran", "")
        output = local.cli("exec", "--checkpoint", "saved", name).output
        return sorted((local.directory / "ran").read_text().split()), output

    local.driver.set(2)
    script = f"""
        RAN={local.directory}/ran STARTED=$(date +%N)
        export SEED=1
        rates="RATES"
        cd "$(dirname "$0")"
        for rate in $rates; do
            sh train.sh --config=$rate.yaml $rate.json >> $RAN &
        done
        wait
        cat *.json > all; echo summary >> $RAN
        """
    for folder in ".", "other":
        local.write(f"{folder}/train.sh", "sleep 0.2; date +%N > $2; echo $2")
    local.write("1.yaml", "a: 1")
    assert newly_run()[0] == ["1.json", "2.json", "summary"]
    assert len((local.directory / "all").read_text().split()) == 2
    assert newly_run() == ([], "charm_gpusched: The checkpoint had 3 commands done already.\n")

    local.write("1.yaml", "a: 2")
    ran, output = newly_run("1 2 3")
    assert ran == ["1.json", "3.json", "summary"] and "1.yaml run again, because it" in output
    assert "Line 9 runs again, because a command before its `wait` ran again" in output
    local.write("train.sh", "date +%N > $2; echo $2")
    assert newly_run("2")[0] == ["2.json", "summary"]
    assert newly_run("2", "other/sweep.sh")[0] == ["2.json", "summary"]
    script = script.replace("SEED=1", "SEED=2")
    ran, output = newly_run("2")
    assert ran == ["2.json", "summary"] and "depend on $SEED run again" in output


def test_lines_that_handle_files_keep_their_place_also_in_a_rerun(local):
    local.driver.set(2)
    local.write("out/old", "")
    local.write("train.sh", "sleep 0.2; [ -e fixed -o $1 = 1 ] && cp rate.yaml out/$1")
    script = """
        [ -d none ] && rm -r none
        rm -r out
        mkdir out
        for rate in 1 2 3; do
            echo $rate > rate.yaml
            sh train.sh $rate rate.yaml
        done
        """
    command = "exec", "--checkpoint", "saved", local.write("sweep.sh", script)
    output = local.cli(*command, check=False).output
    assert output.count("Line 5 (echo $rate > rate.yaml) handles files") == 1
    local.write("fixed", "")
    local.cli(*command)
    written = {path.name: path.read_text() for path in (local.directory / "out").iterdir()}
    assert written == {rate: f"{rate}\n" for rate in "123"}


def test_what_release_0_2_0_has_saved_stays_done(local):
    local.driver.set(1)
    shutil.copytree(DATA / "checkpoint-exec-0.2.0", local.directory / "saved")
    subprocess.run(["chmod", "-R", "go-w", local.directory / "saved"], check=True)
    local.write("sweep.txt", "echo a >> ran\ntrue &&\n  echo \\\n  b >> ran\necho a >> ran")
    for _ in range(2):
        local.cli("exec", "--checkpoint", "saved", "sweep.txt")
    assert (local.directory / "ran").read_text() == "a\n"


def test_a_second_run_takes_the_gpu_that_the_first_has_not(local):
    local.driver.set(2)
    local.write("sweep.txt", f"echo on $CUDA_VISIBLE_DEVICES; {WAIT_FOR('go')}")
    first = local.spawn("charm-gpusched", "exec", "sweep.txt")
    first.wait_for_output("] on 0")
    second = local.spawn("charm-gpusched", "exec", "sweep.txt")
    second.wait_for_output("] on ")
    local.write("go", "")
    assert "] on 1" in second.wait(check=True).output and first.wait(check=True)


def test_sigterm_lists_failures_with_the_error_behind_a_burst_of_output(local):
    local.driver.set(1)
    lines = "seq 30000; echo THE ERROR >&2; exit 1", "echo up; sleep 600", "sleep 600"
    queue = local.spawn("charm-gpusched", "exec", local.write("sweep.txt", "\n".join(lines)))
    queue.wait_for_output("] up")
    assert "job 1 has 3" in local.cli("logs", "1.3", "--follow", check=False).output
    local.send_signal(queue, signal.SIGTERM)
    assert queue.wait().returncode == 128 + signal.SIGTERM
    assert "    THE ERROR\n" in queue.output.partition("did not succeed")[2]
    local.wait_until_no_process_is_left()


def test_it_does_not_wait_for_more_input_once_its_pool_has_died(local):
    local.driver.set(1)
    os.mkfifo(local.directory / "input")
    queue = local.spawn("sh", "-c", "exec charm-gpusched exec - <input")
    with (local.directory / "input").open("w") as commands:
        print("echo up; sleep 600", file=commands, flush=True)
        queue.wait_for_output("] up")
        local.kill(local.agent())
        assert queue.wait().returncode == 1 and "The pool has ended" in queue.output
