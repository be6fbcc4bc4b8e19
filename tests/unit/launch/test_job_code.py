"""Which text of each file a batch job runs. tests/e2e/test_slurm.py has it under SLURM itself."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from charm_gpusched.launch.slurm import job_code

APP = "import sys\nsys.path.insert(0, 'src')\nimport helper\nprint(helper.VERSION, sys.argv[1:])"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"pkg/__init__.py": "", "pkg/train.py": APP, "app.py": APP}.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    Path("src").mkdir()
    Path("src/helper.py").write_text("VERSION = 1")
    return tmp_path


def save(project, *argv, seconds_ago=0):
    starter = job_code.save(argv, True, project / "state")
    saved = json.loads((file := starter.with_name("code.json")).read_text())
    file.write_text(json.dumps(saved | {"time": saved["time"] - seconds_ago}))
    return starter


def job(starter, submitted_in, number=1):
    """Run a job whose `squeue` says that it is submitted so many seconds from now."""
    Path("squeue").write_text(f"#!/bin/sh\necho $(($(date +%s) + {submitted_in}))")
    Path("squeue").chmod(0o755)
    variables = {"SLURM_JOB_ID": str(number), "PATH": f"{os.getcwd()}:{os.environ['PATH']}"}
    command = [sys.executable, "-B", starter, "x"]
    return subprocess.check_output(command, env=variables, text=True, stderr=subprocess.STDOUT)


def test_an_edit_in_the_queue_changes_nothing_even_after_a_requeue(project):
    starter = save(project, "app.py")
    Path("src/helper.py").write_text("VERSION = 22")
    assert job(starter, -20).endswith("runs the earlier text.\n1 ['x']\n")
    assert job(starter, 20) == "1 ['x']\n"


def test_an_edit_before_the_submission_counts(project):
    starter = save(project, "app.py")
    Path("src/helper.py").write_text("VERSION = 22")
    assert job(starter, 20) == "22 ['x']\n"


def test_an_old_job_script_never_brings_old_code_back(project):
    starter = save(project, "app.py", seconds_ago=3600)
    Path("src/helper.py").write_text("VERSION = 22")
    output = job(starter, -20)
    assert "helper.py. The job runs the later text" in output and output.endswith("22 ['x']\n")


def test_a_module_is_pinned_like_a_script(project):
    starter = save(project, "-m", "pkg.train")
    Path("pkg/train.py").unlink()
    assert job(starter, -20).endswith("1 ['x']\n")
    assert job_code.save(["-m", "json.tool"], True, project / "state") is None
