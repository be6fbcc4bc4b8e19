"""What the launcher reads from a program's code about its start."""

import ast

import pytest

from charm_gpusched.launch.script_needs import may_choose_gpus, may_reload, needs_every_pe


@pytest.mark.parametrize(
    ("source", "needs"),
    [
        ("charm.start(main); charm.exit(); charm.sleep(charm.numPes())", False),
        ("charm.pool.map(f, items, scheduler='per_host')", False),
        ("from charm4py import Chare, coro", False),
        ("charm.pool.map(f, items)", True),
        ("pool = charm.pool", True),
        ("charm.start(main, modules=['mine'])", True),
        ("charm.thisProxy.updateGlobals({})", True),
        ("charm.options.profiling = True", True),
        ("from charm4py import coro as c\n@c\ndef f(): pass", True),
        ("from charm4py import Chare\nclass A(Chare): pass", True),
        ("from charm4py import *", True),
        ("import charm4py as c; c.Group(A)", True),
        ("from charm4py import charm as runtime; runtime.start(main)", True),
        ("pool.map(f, items, isolate=False)", True),
        ("options = {'isolate': False}", True),
        ("signal.signal(signal.SIGTERM, save)", True),
        ("os.environ['CmiMyNode']", True),
    ],
)
def test_workers_get_the_script_if_they_may_run_any_of_it(source, needs):
    assert needs_every_pe(ast.parse(source)) == needs


@pytest.mark.parametrize(
    ("source", "chooses"),
    [
        ("os.environ['CUDA_VISIBLE_DEVICES'], os.getenv('CUDA_VISIBLE_DEVICES')", False),
        ("'CUDA_VISIBLE_DEVICES' in os.environ", False),
        ("configure(retries=1); Trainer(devices=1)", False),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = '1'", True),
        ("os.environ.setdefault('CUDA_VISIBLE_DEVICES', '1')", True),
        ("os.environ.update(CUDA_VISIBLE_DEVICES='1')", True),
        ("charm_gpusched.configure(devices='1')", True),
        ("configure(**settings)", True),
    ],
)
def test_reading_the_gpus_is_not_choosing_them(source, chooses):
    assert may_choose_gpus(ast.parse(source)) == chooses


@pytest.mark.parametrize(
    ("source", "reloads"),
    [
        ("importlib.reload(model)", True),
        ("from importlib import reload as again", True),
        ("importlib.import_module('model'); reload = False", False),
    ],
)
def test_a_reload_is_seen_under_any_name(source, reloads):
    assert may_reload(ast.parse(source)) == reloads
