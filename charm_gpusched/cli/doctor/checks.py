"""The checks of `doctor`. Those that need a running pool are in charm/doctor/."""

import contextlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ...base import files
from ...base.model.cluster import Cluster, Survey
from ...base.model.finding import Finding
from ...base.processes import commands
from ...base.text import counted, format_size
from ...checkpoint import store
from ...hosts.binding import visible_devices
from ...launch.request import LaunchRequest
from ...launch.sequence import launch
from ...launch.supervisor import Console
from .. import hosts

_PACKAGES = (
    *("charm_gpusched", "cloudpickle", "numpy", "nvidia-ml-py", "psutil", "mpi4py"),
    *("torch", "jax", "jaxlib", "tensorflow", "lightning"),
)
_EXAMPLE_CHECKPOINT = "a-new-checkpoint"
_COMMAND_SECONDS = 60
_JOB_SECONDS = 400
_FINDING = re.compile(r"^finding (\[.*\])\n", re.MULTILINE)
_ASK_CHARM = (
    "from charm_gpusched.charm.internals import libcharm; "
    "print('uses charmrun:', libcharm.uses_charmrun())"
)
_ASK_MPI = (
    "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; "
    "print(*MPI.get_vendor()[:1], '.'.join(map(str, MPI.get_vendor()[1])))"
)


def check_versions() -> Finding:
    found = [platform.platform()]
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{name} {importlib.metadata.version(name)}")
    return Finding("ok", "Versions", ", ".join(found))


def check_python() -> Finding:
    detail = f"{platform.python_version()} at {sys.executable}"
    if platform.python_implementation() == "CPython" and sys.version_info < (3, 14):
        return Finding("ok", "Python", detail)
    return Finding("FAIL", "Python", detail, "Use CPython 3.10 to 3.13, as Charm4py needs.")


def check_charm4py() -> Finding:
    fix = "Run: pip install --force-reinstall 'charm4py>=1.1,<1.2'"
    if (answer := _try(commands.running_code(_ASK_CHARM))).returncode:
        return Finding("FAIL", "Charm4py", _last_line(answer), fix)
    try:
        version = importlib.metadata.version("charm4py")
    except importlib.metadata.PackageNotFoundError as error:
        return Finding("FAIL", "Charm4py", str(error), fix)
    if version.split(".")[:2] != ["1", "1"]:
        return Finding("FAIL", "Charm4py", f"version {version} is not supported", fix)
    if "uses charmrun: False" in answer.stdout:
        detail = f"{version}, built on MPI or OFI, so its PEs have no ports that need a guard"
        fix = "`run`, `Pool` and the test job cannot start it. See jobscript's mpi_build template."
        return Finding("note", "Charm4py", detail, fix)
    return Finding("ok", "Charm4py", version)


def check_mpi() -> Finding:
    fix = "Only groups with mpi=True need it. Load your cluster's MPI, or run: pip install mpich"
    if importlib.util.find_spec("mpi4py") is None:
        return Finding("note", "MPI", "mpi4py is not installed", f"{fix}\nThen: pip install mpi4py")
    if (answer := _try(commands.running_code(_ASK_MPI))).returncode:
        fix += "\nUntil then Lightning's Trainer fails here, unless you run: pip uninstall mpi4py"
        return Finding("note", "MPI", "mpi4py finds no MPI library", fix)
    if not (shutil.which("mpiexec") or shutil.which("mpiexec", path=Path(sys.executable).parent)):
        return Finding("note", "MPI", f"{_last_line(answer)}, but no mpiexec", fix)
    return Finding("ok", "MPI", _last_line(answer))


def check_slurm(environment: Mapping[str, str]) -> Finding:
    installed = shutil.which("srun")
    if not visible_devices.in_slurm_job(environment):
        if not installed:
            return Finding("ok", "SLURM", "not installed, and not needed")
        fix = "To check a cluster's GPUs: salloc --gpus-per-node=1 charm-gpusched doctor"
        return Finding("note", "SLURM", "installed, but this is not inside a job", fix)
    job = f"job {environment['SLURM_JOB_ID']}"
    if not installed:
        return Finding("note", "SLURM", f"{job}, but no srun", "Jobs of several nodes need it.")
    version = _last_line(_try(["srun", "--version"]))
    if (number := re.search(r"(\d+)\.\d+", version)) and int(number[1]) < 21:
        fix = "For several nodes, use jobscript's multi_node_charmrun template."
        return Finding("note", "SLURM", f"{job}, under {version}, which predates 21.08", fix)
    return Finding("ok", "SLURM", f"{job}, under {version}")


def check_driver(survey: Survey) -> Iterator[Finding]:
    subject = f"Driver on {survey.host}"
    if survey.driver_fault:
        fix = "See what nvidia-smi says there. After a driver update, reboot."
        yield Finding("FAIL", subject, survey.driver_fault, fix)
    elif not survey.gpus:
        fix = "If it has one, install the NVIDIA driver, or start the container with its GPUs."
        yield Finding("note", subject, "no NVIDIA GPU", fix)
    elif working := [gpu for gpu in survey.gpus if not gpu.fault]:
        models = ", ".join(dict.fromkeys(gpu.name for gpu in working))
        yield Finding("ok", subject, f"{counted(len(working), 'GPU')} ({models})")
    for gpu in survey.gpus:
        if gpu.fault:
            fix = "Runs skip it. See what nvidia-smi says there."
            yield Finding("note", f"GPU {survey.host}:{gpu.label}", gpu.fault, fix)


def check_state_folder(folder: Path) -> Finding:
    """Write and read a file as a run does, in a folder that is removed again."""
    subject = "State folder"
    try:
        with tempfile.TemporaryDirectory(prefix=".", dir=nearest_existing(folder)) as name:
            probe = files.private_folder(Path(name)) / "probe"
            files.write_json(probe, {})
            files.read_json(probe)
    except OSError as error:
        fix = "Set state_dir to a folder in which you can keep private files."
        return Finding("FAIL", subject, f"{folder} cannot be used: {error}", fix)
    return Finding("ok", subject, _with_free_space(folder))


def check_checkpoint_folder(folder: Path | None, trusted_folders: Sequence[str]) -> Finding:
    """Check the given folder, or else whether one could be made in the current directory."""
    subject = "Checkpoint folder"
    problem = store.check_folder(folder or _EXAMPLE_CHECKPOINT, trusted_folders)
    if problem is None:
        return Finding("ok", subject, _with_free_space(folder or Path.cwd()))
    if folder:
        return Finding("FAIL", subject, problem)
    return Finding("note", subject, problem, "To check another place, give --checkpoint DIR.")


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.lexists(path))


def _with_free_space(folder: Path) -> str:
    return f"{folder}, with {format_size(shutil.disk_usage(nearest_existing(folder)).free)} free"


def check_job(
    request: LaunchRequest, cluster: Cluster, folder: Path, has_mpi: bool
) -> Iterator[Finding]:
    """Run the job of charm/doctor/, and collect its findings. Every host should see `folder`."""
    settings = request.settings
    plan = {
        "gpus": {device.id: device.gpu.uuid for device in cluster.devices if device.gpu},
        "hosts": {host.name: host.pes[-1] for host in cluster.hosts},
        # What this Python lacks, a container may have.
        "mpi": has_mpi or bool(settings.python or settings.command_prefix or settings.srun_options),
        "folder": str(folder),
        # Less than it takes the run to give a silent host up, with a message that says less.
        "transfer_seconds": settings.host_timeout / 3,
    }
    # The job takes little GPU memory, and briefly, so it need not wait for others' jobs.
    os.environ.update(CHARM_GPUSCHED_GPU_POLICY="any", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    # `report` must not take it for the user's latest run.
    os.environ.update(CHARM_GPUSCHED_STATE_DIR=str(settings.state_dir / "doctor"))

    argv = "-m", "charm_gpusched.charm.doctor.job", json.dumps(plan)
    printed = bytearray()
    console = Console(lambda _, data: printed.extend(data), hosts.tell)
    code = launch(replace(request, argv=argv, time_limit=_JOB_SECONDS), console)
    output = printed.decode(errors="replace")
    findings = [Finding(*json.loads(line)) for line in _FINDING.findall(output)]
    yield from findings
    # After a step that hangs, the job reports that and aborts.
    if not findings or (code and "A step hung." not in output):
        said = _FINDING.sub("", output)[-4000:].strip()
        fix = (
            "Look its message up in docs/launching.md. Hosts must reach each other by TCP and UDP."
        )
        yield Finding("FAIL", "Test job", f"it failed:\n{said}", fix)


def _try(command: list[str]) -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_COMMAND_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, str(error))


def _last_line(result: "subprocess.CompletedProcess[str]") -> str:
    return result.stdout.strip().rpartition("\n")[2]
