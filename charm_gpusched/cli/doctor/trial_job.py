"""Runs `doctor`'s job, charm/doctor/job.py, and collects the findings that it prints."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...base.model.cluster import Cluster
from ...base.model.finding import Finding
from ...launch.request import LaunchRequest
from ...launch.sequence import launch
from ...launch.supervisor import Console
from .. import hosts

_FINDING = re.compile(r"^finding (\[.*\])\n", re.MULTILINE)
_JOB_SECONDS = 400


def run(request: LaunchRequest, cluster: Cluster, folder: Path, has_mpi: bool) -> Iterator[Finding]:
    """Check the cluster that `request` gives. Every host should see `folder`, for checkpoints."""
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
