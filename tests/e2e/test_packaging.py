"""A wheel built from the sdist is complete, and works away from the checkout.

It borrows this environment's dependencies and needs no network. .ci/versions uses clean ones.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from support.conditions import require

ROOT = Path(__file__).parents[2]
LEFTOVERS = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")


def python(*args):
    subprocess.run([sys.executable, *args], check=True, timeout=240)


def files_in(directory):
    """Unlike rglob, this follows the link to the job scripts."""
    return {
        str(Path(folder, name).relative_to(directory))
        for folder, _, names in os.walk(directory, followlinks=True)
        for name in names
    }


def test_an_installed_wheel_has_every_file_and_runs_the_first_steps(local, tmp_path):
    require(find_spec("build"), "this test needs the build package")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=LEFTOVERS)
    expected = files_in(source / "charm_gpusched")
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, source)  # Through the sdist.
    (wheel,) = tmp_path.glob("*.whl")

    venv = tmp_path / "venv"
    python("-m", "venv", "--without-pip", venv)
    install = ["install", "--no-deps", "--no-index", "--no-compile", wheel]
    python("-m", "pip", "--python", venv / "bin" / "python", *install)
    (packages,) = venv.glob("lib/*/site-packages")
    assert files_in(packages / "charm_gpusched") == expected
    assets = {"launch/slurm/templates/multi_node.sbatch", "runs/report/assets/page.js"}
    assert {"py.typed", *assets} <= expected

    # A directory named in a .pth file has its own .pth files ignored, the editable install's too.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    def installed_command(*args):
        return local.spawn(venv / "bin" / "charm-gpusched", *args).wait(check=True).output

    quickstart = ROOT / "examples" / "quickstart.py"
    assert "learning rate 0.001: loss 16.8" in installed_command("run", quickstart)
    plain = "from charm_gpusched import Pool; print(Pool(1).map(abs, [-7]))"
    assert "[7]" in local.spawn(venv / "bin" / "python", "-c", plain).wait(check=True).output
    jobscript = installed_command("jobscript", "--nodes", 2, quickstart)
    assert "#SBATCH --nodes=2" in jobscript and str(venv) in jobscript
    installed_command("report")
    (report,) = local.directory.glob("*.html")
    assert (source / "charm_gpusched/runs/report/assets/page.css").read_text() in report.read_text()
