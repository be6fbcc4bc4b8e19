"""A job submitted to the test hosts' SLURM."""

import re

from .conditions import wait_until


def queue(cluster, *options):
    """The numbers of the jobs that squeue lists, in order."""
    listing = cluster.spawn("squeue", "--noheader", "--format=%i", *options).wait(check=True)
    return sorted(listing.output.split(), key=lambda job: (len(job), job))


class Job:
    def __init__(self, cluster, *sbatch_args, inside=""):
        """`inside` is an srun or salloc, from within whose job this one is submitted."""
        self._cluster = cluster
        said = self._ask(*inside.split(), "sbatch", "--parsable", *sbatch_args)
        self.id = re.search(r"^\d+$", said, re.MULTILINE)[0]

    @property
    def log(self) -> str:
        path = self._cluster.directory / f"slurm-{self.id}.out"
        return path.read_text() if path.exists() else ""

    def field(self, name: str) -> str:
        return re.search(rf"\b{name}=(\S*)", self._ask("scontrol", "show", "job", self.id))[1]

    def wait_for_log(self, text: str, count: int = 1) -> None:
        wait_until(lambda: self.log.count(text) >= count, 90, lambda: self.log)

    def wait(self, code: int | None = 0) -> "Job":
        ended = "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"
        wait_until(lambda: self.field("JobState") in ended, 90, lambda: self.log)
        assert code is None or self.field("ExitCode") == f"{code}:0", self.log
        return self

    def _ask(self, *command) -> str:
        return self._cluster.spawn(*command).wait(check=True).output
