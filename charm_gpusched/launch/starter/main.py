"""The starter's first steps: it describes its host to the launcher, and then takes orders."""

import contextlib
import os
import socket
import sys
from dataclasses import replace

from ...base.errors import ConfigError
from ...base.processes import ulimits
from ...hosts import nvml
from ...hosts.survey import survey
from ..charmrun import announced_address
from ..messages import Hello, Introduction, MessageDecoder, encode


def main() -> None:
    introduction = _read_introduction()
    is_launchers_host = introduction.launcher_host == socket.gethostname()
    if is_launchers_host and introduction.visible_devices is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = introduction.visible_devices
    for name in [name for name in os.environ if name.startswith(("PMI_", "PMIX_"))]:
        del os.environ[name]  # They describe one rank, which the PEs cannot share.

    seen = replace(survey(), granted_gpus=introduction.granted_gpus)
    free = {gpu.uuid: nvml.free_memory(gpu.uuid) or 0 for gpu in seen.gpus if not gpu.fault}
    _send(Hello(seen, announced_address(), free))

    # Only now, as there is time to import asyncio while the launcher starts charmrun.
    import asyncio

    from .pes import HostPes

    try:
        with ulimits.naming_limits():
            asyncio.run(HostPes(_send).run())
    except ConfigError as error:
        sys.exit(str(error))


def _read_introduction() -> Introduction:
    decoder = MessageDecoder()
    while data := os.read(0, 65536):
        for message in decoder.feed(data):
            assert isinstance(message, Introduction)
            return message
    sys.exit("The launcher's messages do not arrive. Standard input must be passed on to Python.")


def _send(message: object) -> None:
    data = encode(message)
    with contextlib.suppress(OSError):  # A lost launcher also closes our input.
        while data:
            data = data[os.write(1, data) :]
