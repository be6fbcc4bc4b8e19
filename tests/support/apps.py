"""Short programs in either form, written inside the test that runs them."""

import json
import re
import textwrap

_HELPERS = """
import json, os, sys, time
from pathlib import Path
from charm_gpusched import *
from support import fake_cuda
from support.cases import meet, raises, until

def show(value):
    print("SHOWN", json.dumps(value))

def where(_):
    return context().host, os.environ["CUDA_VISIBLE_DEVICES"]

def hold(name):
    '''Run until the test creates the file `release`, or `release.NAME`.'''
    here = context()
    Path(f"started.{name}.{here.attempt}.{here.host}.{os.getpid()}").touch()
    until(lambda: Path("release").exists() or Path(f"release.{name}").exists(), timeout=200)
    return name
"""

_CHARM4PY_PROGRAM = """
from charm4py import Chare, Group, charm, coro
{helpers}
{top}

def main(args):
{body}
    charm.exit()

charm.start(main)
"""


def app(body, top=""):
    """A Charm4py program. `body` is that of main(), and `top` stands at its top level."""
    indented = textwrap.indent(textwrap.dedent(body), "    ")
    return _CHARM4PY_PROGRAM.format(helpers=_HELPERS, top=textwrap.dedent(top), body=indented)


def script(body, top=""):
    """A plain script with the same helpers."""
    return "\n".join([_HELPERS, textwrap.dedent(top), textwrap.dedent(body)])


def shown(program):
    """What the program has passed to `show`."""
    whole_lines = re.findall(r"^SHOWN (.*)\n", program.output, re.MULTILINE)
    return [json.loads(text) for text in whole_lines]


def started(machines, pattern="*"):
    """The `hold` tasks that have started, as name.attempt.host, each with its pid on that host."""
    names = [path.name.split(".", 1)[1] for path in machines.directory.glob(f"started.{pattern}")]
    return {name.rpartition(".")[0]: int(name.rpartition(".")[2]) for name in names}


def held(machines, pattern="*"):
    """The processes of those `hold` tasks, by name. It is an error if one of them has ended."""
    found = []
    for name, pid in sorted(started(machines, pattern).items()):
        host = next((host for host in machines.hosts if name.endswith(f".{host}")), None)
        found.append(machines.process(pid, host))
    assert found, f"No task that matches {pattern} has started."
    return found


def start_in(form, machines, body, top=""):
    """`form` is "plain" or "Charm4py", both under `run`, or "charmrun" for that alone."""
    if form == "plain":
        return machines.start_plain(script(body, top))
    if form == "charmrun":
        pes = sum(len(machines.driver.gpus(host)) + 1 for host in machines.hosts)
        return machines.start(app(body, top), pes)
    machines.write("app.py", app(body, top))
    where = ["--nodelist", machines.nodelist] if machines.hosts[1:] else []
    return machines.spawn("charm-gpusched", "run", *where, "app.py")
