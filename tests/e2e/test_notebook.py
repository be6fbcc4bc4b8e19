"""The pool in a real Jupyter kernel."""

import pytest

from support.driver import FakeGpu
from support.kernels import Kernel

SETUP = """
from pathlib import Path
from charm_gpusched import Pool, pool
from support.cases import until

def work(item):
    print("working on", item)
    if item == "bad":
        raise ValueError(item)
    until(lambda: not Path(f"hold.{item}").exists())
    return item
"""


@pytest.fixture
def kernel(local):
    local.driver.set([FakeGpu(name="<b>Card</b>")] * 2)
    with Kernel(local) as kernel:
        kernel.run(SETUP)
        yield kernel
    local.wait_until_no_process_is_left()


def bars(cell, kind="text/plain"):
    """As they look now. A cell has at most one display for all."""
    (versions,) = cell.displays.values() or [[{kind: ""}]]
    return versions[-1][kind]


def test_output_and_a_live_bar_appear_in_the_cell_of_the_call(local, kernel):
    first = kernel.run("pool.map(work, 'ab')")
    hold = local.write("hold.d", "")
    second = kernel.start("pool.map(work, ['c', 'd', 'bad'], return_exceptions=True)")
    kernel.read_until(lambda: "work: 1/3 done, 1 failed" in bars(second))
    assert '<progress value="2" max="3">' in bars(second, "text/html")
    hold.unlink()
    kernel.read_until(lambda: second.is_over)
    assert bars(first).startswith("work: 2/2 done") and "2/3 done, 1 failed" in bars(second)
    assert (first.text.count("working on"), second.text.count("working on")) == (2, 3)

    many = kernel.run("""
work.__name__ = "<i>"
[pool.apply(work, [n]) for n in range(5)]
list(pool.imap(abs, iter(range(7))))
with pool.executor() as executor:
    executor.map(str, range(30))
pool.map(int, "12", progress=False)
""")
    lines = [line.split(",")[0] for line in bars(many).splitlines()]
    assert lines == ["<i>: 5/5 done", "abs: 7 done", "str: 30/30 done"]
    assert "<i>" not in bars(many, "text/html")


def test_a_bar_goes_on_after_its_cell(local, kernel):
    hold = local.write("hold.a", "")
    cell = kernel.run("future = pool.map_async(work, 'a')")
    assert "0/1 done" in bars(cell)
    kernel.run("1")
    hold.unlink()
    kernel.read_until(lambda: "1/1 done" in bars(cell))


@pytest.mark.parametrize(
    "call",
    [
        "pool.map(work, 'xxxxxx')",
        "with pool.executor() as executor: list(executor.map(work, 'xxxxxx'))",
    ],
)
def test_an_interrupt_cancels_the_call_and_leaves_the_pool_usable(local, kernel, call):
    local.write("hold.x", "")
    cell = kernel.start(call)
    kernel.read_until(lambda: cell.text.count("working on x") == 2)
    kernel.interrupt()
    kernel.read_until(lambda: cell.is_over and "6 cancelled" in bars(cell))
    assert cell.error["ename"] == "KeyboardInterrupt"
    again = kernel.run("def work(item): return 2 * item\npool.map(work, 'ab')")
    assert again.result["text/plain"] == "['aa', 'bb']"


def test_a_displayed_pool_shows_its_gpus_and_is_not_started_by_that(local, kernel):
    assert "not running" in kernel.run("pool").result["text/html"]
    assert len(local.processes()) == 1
    shown = kernel.run("own = Pool()\nown").result
    assert shown["text/plain"] == f"<charm_gpusched pool: 2 GPUs on {local.hosts[0]}>"
    assert shown["text/html"].count("<td>&lt;b&gt;Card&lt;/b&gt;</td><td>idle</td>") == 2
    assert "not running" in kernel.run("own.terminate()\nown").result["text/html"]
