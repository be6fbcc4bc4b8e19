"""Finding a sweep's best configuration in the report, and the reports of real runs gone wrong."""

import re
import signal

from support import roles
from support.apps import held, script, started
from support.conditions import wait_until
from support.driver import GPU_IS_LOST
from support.records import MadeUpRun
from support.simulation import Simulation


def test_only_parameters_that_differ_get_columns_and_name_the_tasks(report, tmp_path):
    run = MadeUpRun(tmp_path)
    same = {f"a_rather_long_option_{n}": "as_it_always_is" for n in range(12)}
    items = {n: {**same, "a_rather_long_option_5": 2**n} for n in range(3)}
    run.submitted(items)
    run.labels(dict.fromkeys(items, "all alike"))
    run.ran(["a:0"], {0: (0, 1), 1: (1, 3)}, [0.5, 0.25], gpu_memory=3 << 29)
    run.attempt("a:1", 2, 0, 3, "failed", "too large")
    run.end(3)
    report.open()
    assert report.text("#columns, #tasks tr").split(" | ") == [
        "Task Outcome a_rather_long_option_5 result Took GPU Peak memory",
        "1.0 done 1 0.5 1.00 s a:0 1.5 GiB",
        "1.1 done 2 0.25 2.00 s a:0",
        "1.2 failed 4 3.00 s a:1",
    ]
    assert report.text("#slowest .text") == " | ".join(
        f"a_rather_long_option_5={value}" for value in (4, 2, 1)
    )
    assert "a_rather_long_option_5=4" in report.hover(1, 0.5)
    report.click("#tasks button")
    assert report.text("#about").count("as_it_always_is") == 11


def test_long_commands_are_named_by_the_options_that_differ(report, tmp_path):
    run = MadeUpRun(tmp_path)
    command = "python train.py --config experiments/imagenet/resnet.yaml --amp --seed {} --epochs 1"
    run.labels({n: command.format(n) for n in range(2)})
    run.ran(["a:0"], {0: (0, 1), 1: (1, 2)})
    run.end(2)
    report.open()
    assert report.text("#tasks .text") == "… --seed 0 … | … --seed 1 …"
    report.search("resnet --seed 1")
    report.click("#tasks button")
    assert report.text("#details .trial") == command.format(1)


def test_the_best_is_one_click_away_and_is_a_task_that_succeeded(report, tmp_path):
    run = MadeUpRun(tmp_path)
    run.restored({0: ({"lr": 0.1}, {"score": 0.9})})
    run.submitted({n: {"lr": lr} for n, lr in enumerate([0.2, 0.3, 0.4, 0.5, 0.6, 0.7], 1)})
    for index, loss in (1, 3), (2, 2), (4, 1):
        run.report(index, 0, 0, loss=loss)
    scores = [{"score": score} for score in (0.5, 0.7, float("nan"))]
    run.ran(["a:0"], {1: (0, 1), 2: (1, 2), 3: (2, 3)}, scores)
    run.attempt("a:1", 4, 0, 1, "failed")
    run.ended(5, "failed", "no GPU is large enough")
    run.end(3)
    report.open()
    assert report.text("#extremes tr").split(" | ") == [
        "result.score 0.5 lr=0.2 0.9 lr=0.1",
        "loss 2 lr=0.3 3 lr=0.2",
    ]
    report.click("#extremes button", "0.9")
    assert report.listed()[:4] == ["1.0", "1.2", "1.1", "1.3"]
    assert (report.text("#chosen"), report.text("#go-to")) == ("Task 1.0 · train restored", "")
    assert report.text("#tasks tr").endswith("1.5 failed 0.6 | 1.6 unfinished 0.7")
    assert "times of 1 restored task are missing" in report.text("#notes")
    report.search("large")
    report.click("#tasks button")
    assert "no GPU is large enough" in report.text("#about")


def test_a_stopped_trial_is_still_marked_after_a_resume(report, tmp_path):
    earlier, run = MadeUpRun(tmp_path, run_id="earlier"), MadeUpRun(tmp_path)
    earlier.submitted({0: "good", 1: "bad"})
    for index in 0, 1:
        earlier.report(index, 0, 3, loss=index)
    earlier.told_to_stop(1, step=3)
    earlier.ran(["a:0"], {0: (0, 1), 1: (1, 2)})
    earlier.end(2)
    run.restored({0: ("good", 0), 1: ("bad", 1)}, saved_by="earlier")
    run.end(1)
    report.open()
    assert report.text("#tasks .badge") == "restored | restored | stopped"
    report.search("stopped")
    assert report.listed() == list(report.curves(".curve.stopped")) == ["1.1"]


def test_a_note_says_when_the_best_may_be_missing(report, tmp_path):
    run = MadeUpRun(tmp_path)
    run.submitted({0: 0, 1: 1})
    run.ran(["a:0"], {n: (n, n + 1) for n in range(3)}, [5, 6, None])
    run.end(3)
    report.open()
    assert "results of only 2 tasks, so the best one may be missing" in report.text("#notes")


def test_parameters_are_shown_as_python_has_them(report, tmp_path):
    run = MadeUpRun(tmp_path)
    first = {"seed": 2**63 + 1, "clip": None, "amp": True, "lr": 0.123456789}
    run.submitted({0: first, 1: {"seed": 1, "clip": float("inf"), "amp": False, "lr": 1}})
    run.report(0, 0, None, lr=0.5)
    run.end(1)
    report.open()
    assert report.text("#columns") == "Task Outcome seed clip amp item.lr metric.lr"
    assert report.text("#tasks tr").split(" | ") == [
        "1.0 unfinished 9223372036854775809 None True 0.12346 0.5",
        "1.1 unfinished 1 inf False 1",
    ]
    for words in "clip=None", "amp=True", "lr=0.12346", "lr=0.123456789":
        report.search(words)
        assert report.listed() == ["1.0"]
    report.click("#tasks button")
    assert "All parameters seed=9223372036854775809" in report.text("#about")
    assert "item.lr=0.123456789" in report.text("#about")


def test_a_killed_plain_program_and_its_resume(local, report):
    top = """
        def train(config):
            for epoch in range(3):
                context().report(step=epoch, loss=config["lr"] / (epoch + 1))
            if config["lr"] > 0.2:
                hold(config["lr"] * 10 // 1)
            return {"score": 1 - config["lr"]}
    """
    body = """
        configs = [{"lr": lr, "epochs": 3} for lr in (0.1, 0.2, 0.3, 0.4)]
        pool.map(train, configs, checkpoint="saved")
    """
    local.driver.set(2)
    program = local.start_plain(script(body, top))
    wait_until(lambda: len(started(local)) == 2)
    wait_until(lambda: "2 done" in local.cli("status").output)
    local.send_signal(program, signal.SIGKILL)
    local.wait_until_no_process_is_left()
    report.open(local.state_dir)
    assert report.text("h1") == "app.py killed"
    assert report.text("#unfinished-title") == "Running when the run was killed"
    assert sorted(report.text("#unfinished .text").split(" | ")) == ["lr=0.3", "lr=0.4"]
    assert report.text("#tasks .badge") == "done | done | unfinished | unfinished"

    local.write("release", "")
    local.start_plain(script(body, top)).wait(check=True)
    report.open(local.state_dir)
    assert report.text("h1") == "app.py ended"
    assert report.text("#tasks .badge") == "restored | restored | done | done"
    assert report.text("#extremes tr").startswith("result.score 0.6 lr=0.4 0.9 lr=0.1 | loss")
    assert [len(line) for (line,) in report.curves().values()] == [3] * 4


def test_a_killed_worker_and_the_attempt_that_was_lost_with_it(local, report):
    local.driver.set(2)
    program = local.start_plain(script("pool.map(hold, ['lost', 'spared'])"))
    wait_until(lambda: len(started(local)) == 2)
    local.kill(roles.worker_of(*held(local, "lost.*")))
    program.wait_for_output("is lost")
    local.write("release", "")
    program.wait(check=True)

    report.open(local.state_dir)
    loss = r"lost at .* is lost: .* Out of service: (\S+) Lost attempts: 1\.0"
    (gpu,) = re.fullmatch(loss, report.text("#losses li")).groups()
    assert report.hover(int(gpu[-1]), 0.999).startswith(f"{gpu} lost for ")
    assert report.text("#tasks .badge") == "done | done" and gpu not in report.text("#tasks")
    report.click("#losses button", "1.0")
    assert f"Attempt 0 on {gpu}" in report.text("#about")


def test_a_lost_host_as_the_scheduler_records_it(report, tmp_path):
    simulation = Simulation({"a": 1, "b": 2})
    simulation.submit(3)
    simulation.settle()
    on_b = [f"1.{n}" for n in range(3) if simulation.devices_of(1, n)[0].startswith("b")]
    simulation.lose(2, 3, 4)
    simulation.run()
    run = MadeUpRun(tmp_path, gpus=["a:0", "b:0", "b:1"])
    run.replay(simulation.log)
    run.end(3)
    report.open()
    message = "Host b is lost: it was unplugged"
    assert report.text("#losses li") == (
        f"lost at 0.0 s {message} Out of service: b:0 b:1 Lost attempts: {' '.join(on_b)}"
    )
    assert report.hover(2, 0.8) == f"b:1 lost for 3.00 s {message}"
    assert report.text("#tasks .badge, #tasks .gpu") == " | ".join(["done | a:0"] * 3)


def test_groups_and_a_quarantine_among_thirteen_gpus(local, report):
    top = """
        def ranks(item):
            rank = context().rank
            context().report(step=0, loss=item["size"] + rank)
            meet(f"group{item['size']}", rank, 2)
            if item["size"] == 2:
                if rank:
                    raise ValueError("rank 1 gives up")
                hold("bystander")
            return item["size"] * 10 + rank
    """
    body = """
        group = PlacementGroup([Resources(gpus=1)] * 2)
        pool.map(ranks, [{"size": 1}, {"size": 2}], resources=group, return_exceptions=True)
        pool.map(hold, ["alone"])
    """
    local.driver.set(13)
    program = local.start_plain(script(body, top))
    wait_until(lambda: started(local, "alone.*"), 120)
    (gpu,) = re.findall(r":(\d+) .* busy .* hold", wait_until(lambda: status_with("hold", local)))
    local.driver.update(int(gpu), error=GPU_IS_LOST)
    program.wait_for_output("is quarantined")
    local.write("release.alone", "")
    program.wait(check=True)

    report.open(local.state_dir)
    assert len(report.all(".crowded canvas")) == 13 and report.too_wide() == []
    assert re.match(rf"quarantined \S+:{gpu} at .*, until the end .*lost", report.text("#outages"))
    assert " quarantined for " in report.hover(int(gpu), 0.999)
    two_gpus = r"\S+:\d+, \S+:\d+"
    succeeded, failed, moved = report.text("#tasks tr").split(" | ")
    assert re.fullmatch(rf"1.0 done ranks 1 10 11 .* {two_gpus}", succeeded)
    assert re.fullmatch(rf"1.1 failed ranks 2 .* {two_gpus}", failed)
    assert moved.startswith("2.0 done hold") and not moved.endswith(f":{gpu}")
    assert list(report.curves()) == ["1.0", "1.1"]
    report.click("#tasks button", "1.1")
    assert "rank 1 gives up" in report.text("#about")
    assert "another rank failed" in report.text("#about")


def status_with(text, machines):
    output = machines.cli("status").output
    return text in output and output
