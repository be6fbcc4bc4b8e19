"""The ways to get a starter running on a host: directly, over ssh, or through srun."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from ..base.errors import ConfigError
from ..base.processes import commands
from ..base.settings.fields import Settings
from ..hosts.binding.visible_devices import VISIBLE, gpus_granted_on_node, hides_all, in_slurm_job
from .messages import Introduction
from .nodelist import Node
from .slurm import steps
from .slurm.allocation import read_allocation

_GPU_LISTS = re.compile(r"\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK")
_CONTAINER_ADVICE = (
    "To start inside a container, set command_prefix, as to `apptainer exec --nv IMAGE`, and set "
    "python if its path differs there."
)
_LOGIN_VARIABLES = re.compile(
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
    granted_gpus: int | None = None
    """The number of GPUs that SLURM granted its job, once scontrol has told."""
    needs_directory: bool = True
    """False for a plain program, whose code travels with its calls."""


@dataclass(frozen=True)
class Route:
    """A command that starts a starter on one host, or through srun on several."""

    name: str
    """What messages call its hosts."""
    command: Sequence[str]
    environment: Mapping[str, str]
    introduction: Introduction
    advice: str
    """What to check if the command fails."""
    host_count: int = 1
    script: str = ""
    """Text for the command's standard input, before any message."""
    node: Node | None = None
    """The nodelist's entry, for a route over ssh."""


def choose_routes(
    site: LaunchSite, nodes: Sequence[Node], settings: Settings, warn: Callable[[str], None]
) -> list[Route]:
    """Choose routes to a nodelist's hosts, or else to the SLURM job's nodes, or to this host."""
    if not in_slurm_job(site.environment):
        return [_to_node(site, node, settings) for node in nodes] or [_direct(site, settings)]
    if nodes:
        raise ConfigError(
            "ssh would leave this SLURM job, and could take other jobs' GPUs. "
            "Leave --nodelist out: the job's nodes are found without it."
        )
    allocation, warning = None, ""
    try:
        allocation = read_allocation(site.environment)
        environment = steps.as_granted(site.environment, allocation)
        site = replace(site, environment=environment, granted_gpus=sum(allocation.gpus.values()))
    except ConfigError as error:
        warning = (
            f"Cannot tell which GPUs SLURM granted this job: {error}. The run may get only some "
            "of them, unless they were asked for by the node:\n"
        )
    count = steps.nodes_to_reach(site.environment, always_srun=bool(settings.srun_options))
    if not count:
        return [_direct(site, settings)]
    if warning:
        warn(warning + steps.working_request(site.environment))
    return [_through_srun(site, step, settings) for step in steps.plan_steps(allocation, count)]


def scheduler_only(site: LaunchSite, settings: Settings) -> Route:
    """Return a route to this host that hides its GPUs, for when they are not the run's to use."""
    return _direct(replace(site, environment={**site.environment, VISIBLE: ""}), settings)


def needs_ssh(node: Node, own_host: str) -> bool:
    own_names = "localhost", "127.0.0.1", own_host.lower(), own_host.lower().split(".")[0]
    return node != Node(node.name) or node.name.lower() not in own_names


def _starter(python: str, settings: Settings) -> list[str]:
    starter = commands.running_main("charm_gpusched.launch.starter.main", settings.python or python)
    return [*shlex.split(settings.command_prefix or ""), *starter]


def _direct(site: LaunchSite, settings: Settings) -> Route:
    is_customised = settings.command_prefix or settings.python
    advice = "Check the settings command_prefix and python." if is_customised else ""
    introduction = Introduction(site.host, granted_gpus=site.granted_gpus)
    return Route(site.host, _starter(site.python, settings), site.environment, introduction, advice)


def _through_srun(site: LaunchSite, step: steps.JobStep, settings: Settings) -> Route:
    inherited = site.environment
    is_narrowed = steps.on_allocated_node(inherited) and _user_narrowed_gpus(inherited)
    visible = inherited.get(VISIBLE) if is_narrowed else None
    command = (
        *step.srun,
        *shlex.split(settings.srun_options or ""),
        *steps.restoring_command(inherited),
        *_starter(site.python, settings),
    )
    advice = (
        f"The job must still be running, and every node must see {settings.python or site.python}"
        f". {_CONTAINER_ADVICE} If srun needs more options at your site, as --container-image for "
        "Pyxis, set srun_options. "
        f"This request is known to work:\n{steps.working_request(inherited)}"
    )
    environment = steps.for_srun(_without_gpu_lists(inherited))
    introduction = Introduction(site.host, visible, site.granted_gpus)
    return Route(step.name, command, environment, introduction, advice, step.nodes)


def _user_narrowed_gpus(environment: Mapping[str, str]) -> bool:
    """Return False for the GPU list that SLURM wrote. The job may have more than this step."""
    value = environment.get(VISIBLE, "")
    return hides_all(value) or len(value.split(",")) != gpus_granted_on_node(environment)


def _to_node(site: LaunchSite, node: Node, settings: Settings) -> Route:
    if not needs_ssh(node, site.host):
        return _direct(site, settings)
    shell = shlex.split(node.shell or site.environment.get("CONV_RSH") or "ssh")
    options = {
        "BatchMode": "yes",
        "ConnectTimeout": 20,
        "NoHostAuthenticationForLocalhost": "yes",
        # These keep an idle connection open through firewalls. Whether a silent host is lost is
        # for the launcher and the watchdogs to say, so ssh is never to give up on it.
        "ServerAliveInterval": 30,
        "ServerAliveCountMax": 1_000_000,
    }
    # In charmrun's order, for which people have written their stand-ins for ssh.
    command = [*shell, node.name, *(("-l", node.login) if node.login else ())]
    command += [word for name, value in options.items() for word in ("-o", f"{name}={value}")]
    advice = (
        f"`{shlex.join([*shell, node.name])}` must log in without asking anything, and find "
        f"{node.path(site.directory)} and {settings.python or node.path(site.python)} there. "
        + _CONTAINER_ADVICE
    )
    introduction = Introduction(site.host, site.environment.get(VISIBLE))
    script = _login_script(site, node, settings)
    command.append("/bin/bash")
    return Route(node.name, command, site.environment, introduction, advice, 1, script, node)


def _login_script(site: LaunchSite, node: Node, settings: Settings) -> str:
    """Write the script that bash reads. On a command line, `ps` would show our variables."""
    carried = {
        name: value
        for name, value in _without_gpu_lists(site.environment).items()
        if name.isascii() and name.isidentifier() and not _LOGIN_VARIABLES.fullmatch(name)
    }
    nice = () if node.nice is None else ("nice", "-n", str(node.nice))
    if_missing = "|| exit" if site.needs_directory else "2>/dev/null"
    lines = [
        *(f"export {name}={shlex.quote(value)}" for name, value in carried.items()),
        f"cd {shlex.quote(node.path(site.directory))} {if_missing}",
        f"eval {shlex.quote(node.setup)} </dev/null || exit" if node.setup else "",
        f"exec {shlex.join([*nice, *_starter(node.path(site.python), settings)])}",
    ]
    # As one compound command it is read to its end first, and the input is then the starter's.
    return "{\n" + "\n".join(lines) + "\n}\n"


def _without_gpu_lists(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not _GPU_LISTS.fullmatch(name)}
