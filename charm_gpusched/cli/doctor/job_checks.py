"""Runs `doctor`'s job, programs/doctor_job.py, and judges what it reports."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...base.settings.fields import Settings
from ...base.text import counted, format_size
from ...launch.fleet import Fleet
from ...launch.layout import Layout
from ...launch.supervisor import Supervisor
from ...runs.records.record import new_run_id
from .checks import Finding, compare_with_cuda

_JOB = "-m", "charm_gpusched.cli.doctor.doctor_job"
"""By name, as a container has the package at a path of its own."""
_REPORT = re.compile(r"^doctor (\{.*\})\n", re.MULTILINE)
_FRAMEWORKS = {"torch": "PyTorch", "jax": "JAX", "cupy": "CuPy"}
_STEP_SECONDS = 120
"""For a runner to start and import a framework, perhaps from a slow shared file system."""
_JOB_SECONDS = 400
_LEAST_DESCRIPTORS = 4096
_FRAGMENTS = (
    "The likely cause is a firewall or a virtual network that drops fragments of UDP datagrams. "
    "Set datagram_size to at most the MTU less 28, as in CHARM_GPUSCHED_DATAGRAM_SIZE=1200. "
    "If that does not help, check that UDP passes between the hosts at all."
)


class _Transcript:
    merged = True

    def __init__(self) -> None:
        self.data = bytearray()

    def write(self, descriptor: int, data: bytes) -> None:
        self.data += data


def check_job(
    fleet: Fleet, layout: Layout, settings: Settings, folder: Path, mpi: bool
) -> Iterator[Finding]:
    """`folder` is where checkpoints go, which every host should see."""
    assigned = {device.id: device.gpu.uuid for device in layout.cluster.devices if device.gpu}
    plan = {
        "gpus": list(assigned),
        "hosts": {host: pes[-1] for host, pes in layout.pes.items()},
        "frameworks": list(_FRAMEWORKS),
        # What this Python lacks, a container may have.
        "mpi": mpi or bool(settings.python or settings.command_prefix or settings.srun_options),
        "folder": str(folder),
        "seconds": _STEP_SECONDS,
        # Less than it takes the run to give a silent host up, with a message that says less.
        "transfer_seconds": settings.host_timeout / 3,
    }
    variables = {
        "_CHARM_GPUSCHED_RUN_ID": new_run_id(),
        # It takes little GPU memory, and briefly, so it need not wait for others' jobs.
        "CHARM_GPUSCHED_GPU_POLICY": "any",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        # Nor should `report` take it for the user's latest run.
        "CHARM_GPUSCHED_STATE_DIR": str(settings.state_dir / "doctor"),
    }
    transcript = _Transcript()
    supervisor = Supervisor(fleet, layout, [*_JOB, json.dumps(plan)], transcript)
    code = supervisor.run(variables, _JOB_SECONDS)
    output = transcript.data.decode(errors="replace")
    reports = [json.loads(line) for line in _REPORT.findall(output)]
    for report in reports:
        yield from _judge(report, layout, assigned, folder)
    if not reports or (code and not reports[-1].get("hung")):
        said = _REPORT.sub("", output)[-4000:].strip()
        yield _job_failed(f"it failed:\n{said}")


def _job_failed(detail: str) -> Finding:
    fix = "Look its message up in docs/launching.md. Hosts must reach each other by TCP and UDP."
    return Finding("FAIL", "Test job", detail, fix)


def _judge(
    report: Mapping[str, Any], layout: Layout, assigned: Mapping[str, str], folder: Path
) -> Iterator[Finding]:
    subject, answer, error = report["subject"], report.get("answer", {}), report.get("error")
    match report["step"]:
        case "host" if error:
            detail = f"a large value did not get there and back: {error}"
            yield Finding("FAIL", f"Network to {subject}", detail, _FRAGMENTS)
        case "host":
            yield from _judge_host(subject, answer, folder)
        case "pool" | "cuda" if error:
            yield _job_failed(error)
        case "pool":
            yield Finding(
                "ok",
                "Test job",
                f"{counted(answer, 'worker')} on {counted(len(layout.pes), 'host')}",
            )
        case "cuda":
            yield from (compare_with_cuda(gpu, assigned[gpu], seen) for gpu, seen in answer.items())
        case "build" | "allocate" if error:
            fix = f"Check that `import {subject}` works on every host, or reinstall it."
            yield Finding("FAIL" if assigned else "note", _FRAMEWORKS[subject], error, fix)
        case "build" if answer["has_cuda"]:
            yield Finding("ok", _FRAMEWORKS[subject], f"{answer['version']}, built for CUDA")
        case "build":
            fix = "Tasks that use it will leave their GPUs idle." if assigned else ""
            detail = f"{answer['version']} is a CPU-only build"
            yield Finding("note" if assigned else "ok", _FRAMEWORKS[subject], detail, fix)
        case "allocate":
            for gpu, seen in answer.items():
                yield _judge_allocation(f"{_FRAMEWORKS[subject]} on GPU {gpu}", assigned[gpu], seen)
        case "mpi" if error:
            fix = (
                "Only groups with mpi=True need this. MPICH (pip install mpich) and Open MPI work."
            )
            yield Finding("note", "MPI group", f"it could not be joined: {error}", fix)
        case "mpi":
            hosts = counted(len(layout.pes), "host")
            yield Finding("ok", "MPI group", f"{counted(answer[0], 'rank')} on {hosts} joined")


def _judge_host(host: str, facts: Mapping[str, Any], folder: Path) -> Iterator[Finding]:
    subject, size = f"Network to {host}", format_size(facts["bytes"])
    if facts["intact"]:
        yield Finding("ok", subject, f"{size} went there from PE 0, and back")
    else:
        yield Finding("FAIL", subject, f"{size} came back changed", "Do not use this network.")
    if facts["driver"]:
        yield Finding("ok", f"Driver version on {host}", facts["driver"])

    subject, (soft, hard) = f"Open files on {host}", facts["descriptors"]
    detail = f"the limit is {soft:,}, and may be raised to {hard:,}"
    if hard >= _LEAST_DESCRIPTORS:
        yield Finding("ok", subject, detail)
    else:
        fix = (
            "That limits how many tasks run at once, and how many large values are shared. "
            f"Have `ulimit -Hn` raised to {_LEAST_DESCRIPTORS} or more."
        )
        yield Finding("note", subject, detail, fix)
    if not facts["sees"]:
        fix = "Results are still saved, but context().directory needs a shared file system."
        yield Finding("note", "Checkpoint folder", f"{host} does not have {folder}", fix)


def _judge_allocation(subject: str, assigned: str, seen: list[str] | str | None) -> Finding:
    if seen is None or "busy or unavailable" in seen:  # As in exclusive-process mode.
        return Finding("note", subject, "not tried, since others leave no room on that GPU")
    if isinstance(seen, str):
        fix = "Its build must suit the GPU and the driver's CUDA version, which nvidia-smi shows."
        return Finding("FAIL", subject, seen, fix)
    if seen == [assigned.partition("-")[2]]:
        return Finding("ok", subject, f"it computes on {assigned}")
    detail = f"it should compute on {assigned}, but does on {', '.join(seen) or 'another'}"
    fix = "Look for a plugin or a start-up file that changes CUDA_VISIBLE_DEVICES."
    return Finding("FAIL", subject, detail, fix)
