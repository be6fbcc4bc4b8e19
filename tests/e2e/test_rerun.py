"""A task that starts the user's script again."""

from importlib.util import find_spec

import pytest

from support.apps import app, shown
from support.conditions import require

RECIPE = "PlacementGroup", "devices=1, num_nodes=context().world_size"
TOP = """
    import subprocess

    if sys.argv[1:] == ["--helper"]:
        sys.exit(7)

    def call(command):
        Path(f"attempt.{context().task_id}.{context().attempt}").touch()
        return subprocess.run(command, shell=True).returncode

    def fit_on_two_devices(_):
        import lightning
        from lightning.pytorch.demos.boring_classes import BoringModel

        lightning.Trainer(devices=2, max_steps=1, barebones=True).fit(BoringModel())
"""
COUNT_MAINS = 'Path(f"main.{os.getpid()}").touch()\n'


def run(local, body, **options):
    local.driver.set(2)
    program = local.run(app(COUNT_MAINS + body, TOP), 3, **options)
    assert len(list(local.directory.glob("main.*"))) == 1
    assert "out of memory" not in program.output
    return program


def test_lightning_on_two_devices_gets_the_recipe(local):
    require(find_spec("lightning"), "this test needs lightning")
    body = f"""
with raises(ConfigError, *{RECIPE}):
    pool.map(fit_on_two_devices, [0], resources=Resources(gpus=2))
show(pool.map(abs, [-1]))
"""
    assert shown(run(local, body, timeout=180)) == [[1]]


@pytest.mark.parametrize("resources", ["None", "PlacementGroup([Resources()], mpi=True)"])
def test_any_way_to_start_it_again_fails_that_task_once(local, resources):
    body = f"""
for command in "python app.py", "cd / && python $OLDPWD/app.py":
    with raises(ConfigError, *{RECIPE}):
        pool.map(call, [command], resources={resources})
"""
    run(local, body)
    assert len(list(local.directory.glob("attempt.*"))) == 2


def test_a_branch_before_the_start_and_another_program_still_run(local):
    local.write("other.py", app("charm.exit(5)"))
    body = 'show(pool.map(call, ["python app.py --helper", "python other.py"]))'
    assert shown(run(local, body)) == [[7, 5]]


def test_from_a_pe_the_subprocess_prints_the_recipe_and_fails(local):
    program = run(local, 'show(pool.map(call, ["python app.py"], isolate=False))')
    assert shown(program) == [[1]] and all(words in program.output for words in RECIPE)
