"""Models that stay loaded, pipelines and priorities, with real runners."""

import re

import pytest

from support.apps import shown, start_in, started
from support.conditions import wait_until

TOP = """
    def load(name, others=1):
        print("loads", name)
        meet(f"loading.{others}", os.getpid(), others)
        return name

    def mark(item):
        return [*item, context().state]

    def fail():
        raise OSError("no such weights")
"""


@pytest.mark.parametrize("form", ["plain", "charmrun"])
def test_models_stay_loaded_and_stages_load_side_by_side(local, form):
    local.driver.set(2)
    body = """
        half = {"initializer": load, "resources": Resources(gpus=0.5)}
        for name in "ab" * 6:
            assert pool.map(mark, [[], []], initargs=[name], **half) == [[name]] * 2

        # Neither initializer returns until the other has begun.
        first = pool.imap(mark, [[n] for n in range(3)], initializer=load, initargs=["c", 2])
        show(list(pool.imap(mark, first, initializer=load, initargs=["d", 2])))

        with raises(OSError, "no such weights", "initializer failed"):
            first = pool.imap(mark, [[0]], initializer=load, initargs=["e"])
            list(pool.imap(mark, first, initializer=fail, retries=0))
    """
    program = start_in(form, local, body, TOP).wait(check=True)
    assert shown(program) == [[[n, "c", "d"] for n in range(3)]]
    loads = "".join(sorted(re.findall(r"\] loads (\w)", program.output)))
    assert re.fullmatch("aabbc+d+e", loads), program.output


def test_a_pipeline_that_is_resumed_at_its_end_loads_nothing(local):
    local.driver.set(2)
    body = """
        items = [[n] for n in range(3)]
        for name in "ab":
            items = pool.imap(mark, items, initializer=load, initargs=[name], checkpoint=name)
        show(list(items))
    """
    first, second = (start_in("plain", local, body, TOP).wait(check=True) for _ in range(2))
    assert shown(first) == shown(second) == [[[n, "a", "b"] for n in range(3)]]
    assert "] loads " in first.output and "] loads " not in second.output


def test_the_closing_lines_say_that_initializers_took_much_of_the_run(local):
    local.driver.set(1)
    body = """
        pool.map(abs, [0])
        seconds = pool.status()["time"] - pool.status()["started"]
        for extra in 1.0, 1.1:
            pool.map(abs, [0], initializer=time.sleep, initargs=[seconds + extra])
    """
    output = start_in("plain", local, body).wait(check=True).output
    assert re.search(r"Initializers took \d+% of the run, in 2 loads. A model stays", output)


def test_the_priority_command_reorders_a_run(local):
    local.driver.set(1)
    body = """
        futures = [pool.apply_async(hold, ["first"])]
        futures += [pool.apply_async(show, [n], priority=-n, label=f"job {n}") for n in range(3)]
        until(lambda: Path("moved").exists())
        print("ORDER", *[row["label"] for row in connect().waiting()], sep=", ")
        Path("release").touch()
        [future.get() for future in futures]
    """
    program = start_in("plain", local, body)
    wait_until(lambda: started(local) and "3 queued" in local.cli("status").output)
    assert "(job 0) now has priority -5" in local.cli("priority", "job 0", "-5").output
    local.write("moved", "")
    output = program.wait(check=True).output
    assert "ORDER, job 1, job 2, job 0" in output
    assert re.findall(r"SHOWN (\d)", output) == ["1", "2", "0"]
