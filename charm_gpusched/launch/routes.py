"""The ways to get a starter running on a host: directly, over ssh, or through srun."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..base.errors import ConfigError
from ..base.settings.fields import Settings
from ..hosts.binding.visible_devices import VISIBLE, gpus_granted_on_node, hides_all, in_slurm_job
from .nodelist import Node
from .slurm import steps
from .slurm.allocation import read_allocation

OWN_VISIBLE_DEVICES = "_CHARM_GPUSCHED_VISIBLE_DEVICES"
"""`host=value`: the launcher's CUDA_VISIBLE_DEVICES, for the starter on that host alone."""

_STARTER = ("-m", "charm_gpusched.launch.starter.main")
_GPU_LISTS = re.compile(r"\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK")
_CONTAINER_ADVICE = (
    "To start inside a container, set command_prefix, as to `apptainer exec --nv IMAGE`, and set "
    "python if its path differs there."
)
_OF_ONE_LOGIN = re.compile(
    r"HOME|USER|LOGNAME|SHELL|MAIL|HOST|HOSTNAME|DISPLAY|XAUTHORITY|TMPDIR|KRB5CCNAME|TMUX|STY"
    r"|XDG_RUNTIME_DIR|(XDG_SESSION|SSH|DBUS|CUDA_MPS|BASH)_\w+"
    r"|_|PWD|OLDPWD|SHLVL|SHELLOPTS|BASHOPTS|UID|EUID|PPID"
)


@dataclass(frozen=True)
class LaunchSite:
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
    warning: str = ""
    """What to tell the user before the command runs."""


def choose_routes(origin: LaunchSite, nodes: Sequence[Node], settings: Settings) -> list[Route]:
    """Routes to the nodes of a nodelist, or without any to the SLURM job's or to this host."""
    if not in_slurm_job(origin.environment):
        return [_to_node(origin, node, settings) for node in nodes] or [_direct(origin, settings)]
    if nodes:
        raise ConfigError(
            "ssh would leave this SLURM job, and could take other jobs' GPUs. "
            "Leave --nodelist out: the job's nodes are found without it."
        )
    allocation, warning = None, ""
    try:
        allocation = read_allocation(origin.environment)
        origin = replace(origin, environment=steps.as_granted(origin.environment, allocation))
    except ConfigError as error:
        warning = (
            f"Cannot tell which GPUs SLURM granted this job: {error}. The run may get only some "
            f"of them, unless they were asked for by the node:\n{steps.request(origin.environment)}"
        )
    if count := steps.nodes_to_reach(origin.environment, always_srun=bool(settings.srun_options)):
        sruns = steps.steps(allocation, count)
        return [replace(_through_srun(origin, step, settings), warning=warning) for step in sruns]
    return [_direct(origin, settings)]


def scheduler_only(origin: LaunchSite, settings: Settings) -> Route:
    """To this host, where it is not one of the run's: its GPUs are not ours to use."""
    return _direct(replace(origin, environment={**origin.environment, VISIBLE: ""}), settings)


def _starter(python: str, settings: Settings) -> tuple[str, ...]:
    return (*shlex.split(settings.command_prefix or ""), settings.python or python, *_STARTER)


def _direct(origin: LaunchSite, settings: Settings) -> Route:
    customised = settings.command_prefix or settings.python
    advice = "Check the settings command_prefix and python." if customised else ""
    return Route(origin.host, _starter(origin.python, settings), origin.environment, advice=advice)


def _through_srun(origin: LaunchSite, step: steps.JobStep, settings: Settings) -> Route:
    environment = steps.without_step_requests(_without_gpu_lists(origin.environment))
    if steps.on_allocated_node(origin.environment) and _user_narrowed_gpus(origin.environment):
        environment |= _own_visible_devices(origin)
    command = (
        *step.srun,
        *shlex.split(settings.srun_options or ""),
        *steps.restoring_command(origin.environment),
        *_starter(origin.python, settings),
    )
    advice = (
        f"The job must still be running, and every node must see {settings.python or origin.python}"
        f". {_CONTAINER_ADVICE} If srun needs more options at your site, as --container-image for "
        "Pyxis, set srun_options. "
        f"This request is known to work:\n{steps.request(origin.environment)}"
    )
    return Route(step.name, command, environment, step.nodes, advice=advice)


def _user_narrowed_gpus(environment: Mapping[str, str]) -> bool:
    """SLURM's own list is about the launcher's step, which may have less than the job has."""
    value = environment.get(VISIBLE, "")
    return hides_all(value) or len(value.split(",")) != gpus_granted_on_node(environment)


def _to_node(origin: LaunchSite, node: Node, settings: Settings) -> Route:
    own_names = "localhost", "127.0.0.1", origin.host.lower(), origin.host.lower().split(".")[0]
    if node == Node(node.name) and node.name.lower() in own_names:
        return _direct(origin, settings)

    shell = shlex.split(node.shell or origin.environment.get("CONV_RSH") or "ssh")
    options = {
        "BatchMode": "yes",
        "ConnectTimeout": 20,
        "NoHostAuthenticationForLocalhost": "yes",
        # ssh gives up a little after the pool would.
        "ServerAliveInterval": max(1, round(settings.host_timeout / 3)),
        "ServerAliveCountMax": 5,
    }
    # In charmrun's order, for which people have written their stand-ins for ssh.
    command = [*shell, node.name, *(("-l", node.login) if node.login else ())]
    command += [word for name, value in options.items() for word in ("-o", f"{name}={value}")]
    advice = (
        f"`{shlex.join([*shell, node.name])}` must log in without asking anything, and find "
        f"{node.path(origin.directory)} and {settings.python or node.path(origin.python)} there. "
        + _CONTAINER_ADVICE
    )
    script = _login_script(origin, node, settings)
    return Route(
        node.name, (*command, "/bin/bash"), origin.environment, 1, script, node=node, advice=advice
    )


def _login_script(origin: LaunchSite, node: Node, settings: Settings) -> str:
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
        f"exec {shlex.join([*nice, *_starter(node.path(origin.python), settings)])}",
    ]
    # As one compound command it is read to its end first, and the input is then the starter's.
    return "{\n" + "\n".join(steps) + "\n}\n"


def _without_gpu_lists(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not _GPU_LISTS.fullmatch(name)}


def _own_visible_devices(origin: LaunchSite) -> dict[str, str]:
    visible = origin.environment.get(VISIBLE)
    return {} if visible is None else {OWN_VISIBLE_DEVICES: f"{origin.host}={visible}"}
