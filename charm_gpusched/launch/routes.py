"""The ways to get a starter running on a host: directly, over ssh, or through srun."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..core.errors import ConfigError
from ..core.visible_devices import VISIBLE, in_slurm_job
from . import slurm
from .nodelist import Node

OWN_VISIBLE_DEVICES = "_CHARM_GPUSCHED_VISIBLE_DEVICES"
"""`host=value`: the launcher's CUDA_VISIBLE_DEVICES, for the starter on that host alone."""

_STARTER = ("-m", "charm_gpusched.launch.starter")
_GPU_LISTS = re.compile(r"\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK")
_OF_ONE_LOGIN = re.compile(
    r"HOME|USER|LOGNAME|SHELL|MAIL|HOST|HOSTNAME|DISPLAY|XAUTHORITY|TMPDIR|KRB5CCNAME|TMUX|STY"
    r"|XDG_RUNTIME_DIR|(XDG_SESSION|SSH|DBUS|CUDA_MPS|BASH)_\w+"
    r"|_|PWD|OLDPWD|SHLVL|SHELLOPTS|BASHOPTS|UID|EUID|PPID"
)


@dataclass(frozen=True)
class Origin:
    """Where the launcher runs."""

    host: str
    directory: str
    python: str
    environment: Mapping[str, str]


@dataclass(frozen=True)
class Route:
    name: str
    """For messages."""
    command: tuple[str, ...]
    environment: Mapping[str, str]
    hosts: int = 1
    script: str = ""
    """Goes to the command's standard input first."""
    node: Node | None = None
    """Set for a route over ssh."""
    advice: str = ""
    """What to check if the command fails."""


def choose_routes(origin: Origin, nodes: Sequence[Node], silence_seconds: float) -> list[Route]:
    """Routes to the nodes of a nodelist, or without any to the SLURM job's or to this host."""
    if nodes and in_slurm_job(origin.environment):
        raise ConfigError(
            "ssh would leave this SLURM job, and could take other jobs' GPUs. "
            "Leave --nodelist out: the job's nodes are found without it."
        )
    if nodes:
        return [_to_node(origin, node, silence_seconds) for node in nodes]
    if count := slurm.nodes_to_reach(origin.environment):
        return [_through_srun(origin, step) for step in slurm.steps(origin.environment, count)]
    return [_direct(origin)]


def _direct(origin: Origin) -> Route:
    return Route(origin.host, (origin.python, *_STARTER), origin.environment)


def _through_srun(origin: Origin, step: slurm.Step) -> Route:
    environment = slurm.without_task_layout(_without_gpu_lists(origin.environment))
    if slurm.on_allocated_node(origin.environment):
        environment |= _own_visible_devices(origin)
    # srun must not see this one, but people's programs read it.
    cpus = origin.environment.get("SLURM_CPUS_PER_TASK")
    restore = ("env", f"SLURM_CPUS_PER_TASK={cpus}") if cpus else ()
    command = (*step.srun, *restore, origin.python, *_STARTER)
    advice = (
        f"The job must still be running, and every node must see {origin.python}. "
        f"This request is known to work:\n{slurm.request(origin.environment)}"
    )
    return Route(step.name, command, environment, step.nodes, advice=advice)


def _to_node(origin: Origin, node: Node, silence_seconds: float) -> Route:
    own_names = "localhost", "127.0.0.1", origin.host.lower(), origin.host.lower().split(".")[0]
    if node == Node(node.name) and node.name.lower() in own_names:
        return _direct(origin)

    shell = shlex.split(node.shell or origin.environment.get("CONV_RSH") or "ssh")
    options = {
        "BatchMode": "yes",
        "ConnectTimeout": 20,
        "NoHostAuthenticationForLocalhost": "yes",
        # ssh gives up a little after the pool would.
        "ServerAliveInterval": max(1, round(silence_seconds / 3)),
        "ServerAliveCountMax": 5,
    }
    # In charmrun's order, for which people have written their stand-ins for ssh.
    command = [*shell, node.name, *(("-l", node.login) if node.login else ())]
    command += [word for name, value in options.items() for word in ("-o", f"{name}={value}")]
    advice = (
        f"`{shlex.join([*shell, node.name])}` must log in without asking anything, and find "
        f"{node.path(origin.directory)} and {node.path(origin.python)} there."
    )
    script = _login_script(origin, node)
    return Route(
        node.name, (*command, "/bin/bash"), origin.environment, 1, script, node=node, advice=advice
    )


def _login_script(origin: Origin, node: Node) -> str:
    """The environment travels in here because a command line would show its secrets in `ps`."""
    carried = {
        name: value
        for name, value in _without_gpu_lists(origin.environment).items()
        if name.isascii() and name.isidentifier() and not _OF_ONE_LOGIN.fullmatch(name)
    } | _own_visible_devices(origin)
    nice = () if node.nice is None else ("nice", "-n", str(node.nice))
    steps = [
        *(f"export {name}={shlex.quote(value)}" for name, value in carried.items()),
        f"cd {shlex.quote(node.path(origin.directory))} || exit",
        f"eval {shlex.quote(node.setup)} </dev/null || exit" if node.setup else "",
        f"exec {shlex.join([*nice, node.path(origin.python), *_STARTER])}",
    ]
    # As one compound command it is read to its end first, and the input is then the starter's.
    return "{\n" + "\n".join(steps) + "\n}\n"


def _without_gpu_lists(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not _GPU_LISTS.fullmatch(name)}


def _own_visible_devices(origin: Origin) -> dict[str, str]:
    visible = origin.environment.get(VISIBLE)
    return {} if visible is None else {OWN_VISIBLE_DEVICES: f"{origin.host}={visible}"}
