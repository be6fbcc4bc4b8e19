import shutil
import subprocess

import pytest

from charm_gpusched.base.errors import ConfigError
from charm_gpusched.cli.main import main
from charm_gpusched.launch.slurm.jobscript import TEMPLATES, JobScriptRequest, render
from support.conditions import require
from support.machines import TESTS

SHIPPED = sorted((TESTS.parent / "jobscripts").iterdir())


def test_shipped_and_generated_scripts_pass_shellcheck(tmp_path):
    require(shutil.which("shellcheck"), "needs shellcheck")
    for name in TEMPLATES:
        (tmp_path / name).write_text(
            render(JobScriptRequest(["my app.py", "x"]), "/my env/bin", name)
        )
    command = ["shellcheck", *SHIPPED, *tmp_path.iterdir()]
    checked = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert checked.returncode == 0, checked.stdout


def test_every_template_requires_gpus_and_can_be_generated():
    assert all("CHARM_GPUSCHED_REQUIRE_GPUS=true" in path.read_text() for path in SHIPPED)
    assert {path.stem for path in SHIPPED if path.suffix == ".sbatch"} == set(TEMPLATES)


@pytest.mark.parametrize("template", [name for name in TEMPLATES if name != "single_node"])
def test_the_request_replaces_the_templates_own(template):
    options = {"time": "2-00:00", "partition": "big gpus"}
    lines = render(
        JobScriptRequest(["t.py", r"\1"], 3, 4, None, options), "/bin", template
    ).splitlines()
    directives = [line.removeprefix("#SBATCH --") for line in lines if line.startswith("#SBATCH")]
    wanted = {"job-name=t", "nodes=3", "gpus-per-node=4", "time=2-00:00", 'partition="big gpus"'}
    assert wanted <= set(directives)
    assert len({directive.split("=")[0] for directive in directives}) == len(directives)
    assert ("ntasks-per-node=5" in directives) == (template == "mpi_build")
    assert r"""set -- t.py '\1' "$@" """.strip() in lines
    assert not any("app.py" in line for line in lines)


@pytest.mark.parametrize(
    "options",
    [
        {"partition": "a\nrm x"},
        {"job-name": 'a"b'},
        {"time": "1h"},
        {"mem": "1.5G"},
        {"array": "a"},
        {"x\nid": None},
    ],
)
def test_text_that_sbatch_would_misread_is_refused(options):
    with pytest.raises(ConfigError, match="cannot go into a job script"):
        render(JobScriptRequest(["app.py"], options=options), "/bin")


@pytest.mark.parametrize(
    ("limit", "margin"),
    [
        ("2:00", 30),
        ("2", 30),
        ("0:30", 15),
        ("0:04:00", 60),
        ("0-0:4", 60),
        ("1-0", 120),
        ("0", 120),
    ],
)
def test_the_requeue_margin_fits_the_limit(limit, margin):
    script = render(JobScriptRequest(["app.py"], options={"time": limit}), "/bin", "requeue")
    assert f"#SBATCH --signal=B:USR1@{margin}\n" in script


def test_no_template_makes_slurm_load_a_login_environment():
    assert not any("#SBATCH --export" in path.read_text() for path in SHIPPED)


def test_sbatchs_options_are_passed_on_and_a_missing_script_is_refused(capsys):
    options = "--array=0-9%2 --qos=long --gpus-per-node=a100:2 --sbatch=exclusive --sbatch=nice=5"
    assert main(["jobscript", *options.split(), __file__]) == 0
    script = capsys.readouterr().out
    for line in 'array="0-9%2"', "qos=long", "gpus-per-node=a100:2", "exclusive", "nice=5":
        assert f"#SBATCH --{line}\n" in script
    assert main(["jobscript", "missing.py"]) == 1
    assert "no script missing.py" in capsys.readouterr().err
