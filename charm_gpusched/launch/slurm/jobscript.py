"""Fills in the templates of jobscripts/, to which `templates` here is a link."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...base.errors import ConfigError

TEMPLATES = ("single_node", "multi_node", "multi_node_charmrun", "requeue", "mpi_build")

_PROGRAM_LINES = re.compile(r"^# The program .*\n(#.*\n)*\[ \$# -gt 0 \] .*\n", re.MULTILINE)
_USAGE_LINE = re.compile(r"^# +sbatch .*\n", re.MULTILINE)
_FORMS = {
    "time": (r"(\d+-)?\d+(:\d+){0,2}", "minutes, hours:minutes:seconds or days-hours:minutes"),
    "mem": (r"\d+[KMGT]?", "a whole number and one of K, M, G and T"),
    "array": (r"\d+(-\d+(:\d+)?)?(,\d+(-\d+(:\d+)?)?)*(%\d+)?", "indices such as 0-9 or 1,3%2"),
}
_LONGEST_REQUEUE_MARGIN = 120


@dataclass(frozen=True)
class JobScriptRequest:
    """The program and the resources that a job script is to ask for."""

    argv: Sequence[str]
    nodes: int = 1
    gpus_per_node: int = 1
    cpus_per_node: int | None = None
    options: Mapping[str, str | None] = field(default_factory=dict)
    """Further options of sbatch, without their dashes. None for one that takes no value."""
    gpu_type: str | None = None
    saved_code: Path | None = None
    """The file that runs the program's code as it is now: see job_code.py."""


def render(request: JobScriptRequest, python_folder: str, template: str | None = None) -> str:
    template = template or ("single_node" if request.nodes == 1 else "multi_node")
    if template == "single_node" and request.nodes > 1:
        raise ConfigError("The single_node template is for one node. Leave --template out.")
    script = (Path(__file__).with_name("templates") / f"{template}.sbatch").read_text()

    pes = request.gpus_per_node + 1
    cpus = request.cpus_per_node or 2 * request.gpus_per_node + 1
    task_for_each_pe = template == "mpi_build"
    name = request.argv[1] if request.argv[0] == "-m" else Path(request.argv[0]).stem
    options: dict[str, str | None] = {
        "job-name": re.sub(r"[^\w.-]", "_", name) or "app",
        "nodes": str(request.nodes),
        "gpus-per-node": ":".join(filter(None, [request.gpu_type, str(request.gpus_per_node)])),
        "ntasks-per-node": str(pes if task_for_each_pe else 1),
        "cpus-per-task": str(-(-cpus // pes) if task_for_each_pe else cpus),
        **request.options,
    }
    for name, value in options.items():
        script = _with_option(script, name, value)
    if template == "requeue" and "signal" not in options and (limit := options.get("time")):
        script = _with_option(script, "signal", f"B:USR1@{_requeue_margin(limit)}")
    program = (
        f'export PATH={shlex.quote(python_folder)}:"$PATH"\n'
        f'set -- {shlex.join(request.argv)} "$@"\n'
    )
    if request.saved_code:
        program += (
            "# This runs the code as it was at submission, if that followed within a minute.\n"
            f"code={shlex.quote(str(request.saved_code))}\n"
            f'[ ! -r "$code" ] || set -- "$code" "${{@:{3 if request.argv[0] == "-m" else 2}}}"\n'
        )
    return _PROGRAM_LINES.sub(lambda _: program, _USAGE_LINE.sub("", script, 1), 1)


def _requeue_margin(limit: str) -> int:
    """Return how many seconds before a time limit to requeue, leaving most of it for work."""
    days, dash, clock = limit.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if dash or len(parts) == 3 else (60, 1)
    seconds = int(days or 0) * 86400 + sum(map(int.__mul__, parts, units))
    minutes = -(-seconds // 60)  # SLURM rounds up, and takes 0 for no limit.
    return min(minutes * 60 // 4, _LONGEST_REQUEUE_MARGIN) or _LONGEST_REQUEUE_MARGIN


def _with_option(script: str, name: str, value: str | None) -> str:
    """Replace an #SBATCH line, or add one after the last."""
    if not re.fullmatch(r"[a-z][a-z\d-]+", name):
        raise ConfigError(f"{name!r} cannot go into a job script. Give a long option of sbatch.")
    line = (
        f"#SBATCH --{name}" + ("" if value is None else f"={_directive_value(name, value)}") + "\n"
    )
    if old := re.search(rf"^#SBATCH --{name}(=.*)?\n", script, re.MULTILINE):
        return script[: old.start()] + line + script[old.end() :]
    end = script.index("\n", script.rindex("\n#SBATCH") + 1) + 1
    return script[:end] + line + script[end:]


def _directive_value(name: str, value: str) -> str:
    """Check and quote a value for sbatch, which reads these lines by simpler rules than a shell."""
    form, description = _FORMS.get(name, (r"[^\"\\]+", "text without quotes or backslashes"))
    if not (re.fullmatch(form, value, re.IGNORECASE) and value.isprintable()):
        raise ConfigError(f"--{name}={value!r} cannot go into a job script. Give {description}.")
    return value if re.fullmatch(r"[\w.,:@-]+", value) else f'"{value}"'
