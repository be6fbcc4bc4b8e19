"""Fills in the templates of jobscripts/, to which `templates` here is a link."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..core.errors import ConfigError

TEMPLATES = ("single_node", "multi_node", "multi_node_charmrun", "requeue", "mpi_build")

_PROGRAM_LINES = re.compile(r"^# The program .*\n(#.*\n)*\[ \$# -gt 0 \] .*\n", re.MULTILINE)
_USAGE_LINE = re.compile(r"^# +sbatch .*\n", re.MULTILINE)
_FORMS = {
    "time": (r"(\d+-)?\d+(:\d+){0,2}", "minutes, hours:minutes:seconds or days-hours:minutes"),
    "mem": (r"\d+[KMGT]?", "a whole number and one of K, M, G and T"),
}


@dataclass(frozen=True)
class Request:
    argv: Sequence[str]
    nodes: int = 1
    gpus_per_node: int = 1
    cpus_per_node: int | None = None
    options: Mapping[str, str] = field(default_factory=dict)
    """Further options of sbatch, without their dashes."""


def render(request: Request, python_folder: str, template: str | None = None) -> str:
    template = template or ("single_node" if request.nodes == 1 else "multi_node")
    if template == "single_node" and request.nodes > 1:
        raise ConfigError("The single_node template is for one node. Leave --template out.")
    script = (Path(__file__).with_name("templates") / f"{template}.sbatch").read_text()

    pes = request.gpus_per_node + 1
    cpus = request.cpus_per_node or 2 * request.gpus_per_node + 1
    task_for_each_pe = template == "mpi_build"
    options = {
        "job-name": re.sub(r"[^\w.-]", "_", Path(request.argv[0]).stem) or "app",
        "nodes": str(request.nodes),
        "gpus-per-node": str(request.gpus_per_node),
        "ntasks-per-node": str(pes if task_for_each_pe else 1),
        "cpus-per-task": str(-(-cpus // pes) if task_for_each_pe else cpus),
        **request.options,
    }
    for name, value in options.items():
        script = _with_option(script, name, value)
    program = (
        f'export PATH={shlex.quote(python_folder)}:"$PATH"\n'
        f'set -- {shlex.join(request.argv)} "$@"\n'
    )
    return _PROGRAM_LINES.sub(lambda _: program, _USAGE_LINE.sub("", script, 1), 1)


def _with_option(script: str, name: str, value: str) -> str:
    """Replace an #SBATCH line, or add one after the last."""
    line = f"#SBATCH --{name}={_directive_value(name, value)}\n"
    if old := re.search(rf"^#SBATCH --{name}=.*\n", script, re.MULTILINE):
        return script[: old.start()] + line + script[old.end() :]
    end = script.index("\n", script.rindex("\n#SBATCH") + 1) + 1
    return script[:end] + line + script[end:]


def _directive_value(name: str, value: str) -> str:
    """sbatch reads these lines itself, by simpler rules than a shell's."""
    form, description = _FORMS.get(name, (r"[^\"\\]+", "text without quotes or backslashes"))
    if not (re.fullmatch(form, value, re.IGNORECASE) and value.isprintable()):
        raise ConfigError(f"--{name}={value!r} cannot go into a job script. Give {description}.")
    return value if re.fullmatch(r"[\w.,:-]+", value) else f'"{value}"'
