import shutil
import subprocess

import pytest

from charm_gpusched.core.errors import ConfigError
from charm_gpusched.launch.jobscript import TEMPLATES, Request, render
from support.conditions import require
from support.machines import TESTS

SHIPPED = sorted((TESTS.parent / "jobscripts").iterdir())


def test_shipped_and_generated_scripts_pass_shellcheck(tmp_path):
    require(shutil.which("shellcheck"), "needs shellcheck")
    for name in TEMPLATES:
        (tmp_path / name).write_text(render(Request(["my app.py", "x"]), "/my env/bin", name))
    command = ["shellcheck", *SHIPPED, *tmp_path.iterdir()]
    checked = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert checked.returncode == 0, checked.stdout


def test_every_template_requires_gpus_and_can_be_generated():
    assert all("CHARM_GPUSCHED_REQUIRE_GPUS=true" in path.read_text() for path in SHIPPED)
    assert {path.stem for path in SHIPPED if path.suffix == ".sbatch"} == set(TEMPLATES)


@pytest.mark.parametrize("template", [name for name in TEMPLATES if name != "single_node"])
def test_the_request_replaces_the_templates_own(template):
    options = {"time": "2-00:00", "partition": "big gpus"}
    lines = render(Request(["t.py", r"\1"], 3, 4, None, options), "/bin", template).splitlines()
    directives = [line.removeprefix("#SBATCH --") for line in lines if line.startswith("#SBATCH")]
    wanted = {"job-name=t", "nodes=3", "gpus-per-node=4", "time=2-00:00", 'partition="big gpus"'}
    assert wanted <= set(directives)
    assert len({directive.split("=")[0] for directive in directives}) == len(directives)
    assert ("ntasks-per-node=5" in directives) == (template == "mpi_build")
    assert r"""set -- t.py '\1' "$@" """.strip() in lines
    assert not any("app.py" in line for line in lines)


@pytest.mark.parametrize(
    "options", [{"partition": "a\nrm x"}, {"job-name": 'a"b'}, {"time": "1h"}, {"mem": "1.5G"}]
)
def test_text_that_sbatch_would_misread_is_refused(options):
    with pytest.raises(ConfigError, match="cannot go into a job script"):
        render(Request(["app.py"], options=options), "/bin")
