"""The setting `debug` on a real terminal, in both forms."""

import sys

import pytest

from support.terminal import Terminal

TASKS = """
import os, time
from charm_gpusched import Pool, context, pool

SCALE = 1

def setup():
    global SCALE
    SCALE = 10

def train(rate):
    if rate == 2:
        breakpoint()
    if rate == 3:
        rate = int(input("which rate? "))
    if rate == 4:
        print("sleeping", flush=True)
        time.sleep(60)
    return rate * SCALE

def work(pool):
    print("results", pool.map(train, [1, 2, 3], initializer=setup))
    try:
        pool.map(train, [4, 2])
    except KeyboardInterrupt:
        print("goes on", pool.apply(os.getpid) == os.getpid())
    pool.map(train, [2, 3])
"""
FORMS = {
    "Pool": "with Pool() as own: work(own)",
    "default pool": "work(pool)",
    "Charm4py": "from charm4py import charm\ncharm.start(lambda args: work(pool))",
}


@pytest.mark.parametrize("form", FORMS)
def test_breakpoint_input_ctrl_c_and_quit(local, form, request):
    local.driver.set(2)
    local.write("app.py", TASKS + FORMS[form])
    settings = {"CHARM_GPUSCHED_DEBUG": "1", "CHARM_GPUSCHED_DEVICES": "1"}
    terminal = Terminal(local, sys.executable, "app.py", **settings)
    request.addfinalizer(terminal.close)

    terminal.answer("(Pdb)", "p rate, context().index, context().gpu_ids\n")
    terminal.expect("(2, 1, [1])")
    terminal.answer("(Pdb)", "p 'sees', os.environ['CUDA_VISIBLE_DEVICES']\n")
    terminal.expect("('sees', '1')")
    assert len(local.processes()) == 1
    # pdb would take Ctrl-C for itself after `continue`.
    terminal.answer("(Pdb)", "import pdb, signal; signal.signal = lambda *_: None\n")
    terminal.answer("(Pdb)", "continue\n")
    terminal.answer("which rate? ", "7\n")
    terminal.expect("results [10, 20, 70]")
    terminal.answer("sleeping", "\x03")
    terminal.expect("goes on True")
    terminal.answer("(Pdb)", "quit\n")
    terminal.expect("BdbQuit")
    assert terminal.process.wait(30) != 0
