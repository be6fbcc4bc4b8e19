"""The checks that `doctor` makes."""

import importlib.metadata
import json
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..core import visible_devices
from ..core.cluster import Survey
from ..core.errors import ConfigError
from ..core.settings import Settings
from ..core.text import counted
from ..store.runs import new_run_id
from . import charmrun
from .fleet import Fleet
from .layout import Layout
from .supervisor import Supervisor

_JOB = Path(__file__).with_name("programs") / "ask_cuda.py"
_COMMAND_SECONDS = 60
_JOB_SECONDS = 180
_ASK_MPI = (
    "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; "
    "print(*MPI.get_vendor()[:1], '.'.join(map(str, MPI.get_vendor()[1])))"
)


@dataclass(frozen=True)
class Finding:
    verdict: Literal["ok", "note", "FAIL"]
    subject: str
    detail: str
    fix: str = ""


def check_python() -> Finding:
    detail = f"{platform.python_version()} at {sys.executable}"
    if platform.python_implementation() == "CPython" and sys.version_info < (3, 14):
        return Finding("ok", "Python", detail)
    return Finding("FAIL", "Python", detail, "Use CPython 3.10 to 3.13, as Charm4py needs.")


def check_charm4py() -> Finding:
    fix = "Run: pip install --force-reinstall 'charm4py>=1.1,<1.2'"
    if (failure := _try([sys.executable, "-c", "import charm4py"])).returncode:
        return Finding("FAIL", "Charm4py", _last_line(failure), fix)
    try:
        binary = charmrun.find_binary()
        version = importlib.metadata.version("charm4py")
    except (ConfigError, importlib.metadata.PackageNotFoundError) as error:
        return Finding("FAIL", "Charm4py", str(error), fix)
    if version.split(".")[:2] != ["1", "1"]:
        return Finding("FAIL", "Charm4py", f"version {version} is not supported", fix)
    return Finding("ok", "Charm4py", f"{version}, with {binary}")


def check_mpi() -> Finding:
    fix = "Only groups with mpi=True need it. Load your cluster's MPI, or run: pip install mpich"
    if (answer := _try([sys.executable, "-c", _ASK_MPI])).returncode:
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


class _Transcript:
    merged = True

    def __init__(self) -> None:
        self.data = bytearray()

    def write(self, descriptor: int, data: bytes) -> None:
        self.data += data


def check_real_job(fleet: Fleet, layout: Layout, settings: Settings) -> Iterator[Finding]:
    assigned = {device.id: device.gpu.uuid for device in layout.cluster.devices if device.gpu}
    variables = {
        "_CHARM_GPUSCHED_RUN_ID": new_run_id(),
        # It takes no GPU memory, so it need not wait for others' jobs.
        "CHARM_GPUSCHED_GPU_POLICY": "any",
        # Nor should `report` take it for the user's latest run.
        "CHARM_GPUSCHED_STATE_DIR": str(settings.state_dir / "doctor"),
    }
    transcript = _Transcript()
    code = Supervisor(fleet, layout, [str(_JOB), *assigned], transcript).run(
        variables, _JOB_SECONDS
    )
    output = transcript.data.decode(errors="replace")
    answers = re.search(r"^answers (\{.*\})$", output, re.MULTILINE)
    if code or not answers:
        fix = (
            "Look its message up in docs/launching.md. Hosts must reach each other by TCP and UDP."
        )
        yield Finding("FAIL", "Test job", f"it failed:\n{output[-4000:].strip()}", fix)
        return
    workers = counted(len(layout.cluster.devices), "worker")
    yield Finding("ok", "Test job", f"{workers} on {counted(len(layout.pes), 'host')}")
    for gpu, seen in json.loads(answers[1]).items():
        yield compare_with_cuda(gpu, assigned[gpu], seen)


def compare_with_cuda(gpu: str, assigned: str, seen: Sequence[str] | str) -> Finding:
    subject = f"GPU {gpu}"
    if isinstance(seen, str):
        fix = "Put the driver's libcuda.so.1 on the library path, and check /dev/nvidia-uvm."
        return Finding("FAIL", subject, f"its worker cannot use CUDA: {seen}", fix)
    if list(seen) == [assigned.partition("-")[2]]:
        return Finding("ok", subject, f"CUDA gives its worker {assigned}")
    detail = f"its worker should have {assigned}, but CUDA gives it {', '.join(seen) or 'none'}"
    fix = "Name the GPUs by UUID in CUDA_VISIBLE_DEVICES. An MPS daemon, for one, renumbers them."
    return Finding("FAIL", subject, detail, fix)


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
