"""The starter's first steps: it describes its host to the launcher, and then takes orders."""

import os
import socket
import sys
from dataclasses import replace

from ...base.errors import ConfigError
from ...base.processes import ulimits
from ...hosts import nvml
from ...hosts.survey import survey
from ..messages import Hello, Introduction, MessageDecoder, write_to_launcher


def main() -> None:
    introduction = _read_introduction()
    is_launchers_host = introduction.launcher_host == socket.gethostname()
    if is_launchers_host and introduction.visible_devices is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = introduction.visible_devices
    for name in [name for name in os.environ if name.startswith(("PMI_", "PMIX_"))]:
        del os.environ[name]  # They describe one rank, which the PEs cannot share.

    seen = replace(survey(), granted_gpus=introduction.granted_gpus)
    free = {gpu.uuid: nvml.free_memory(gpu.uuid) or 0 for gpu in seen.gpus if not gpu.fault}
    write_to_launcher(Hello(seen, free))

    # Only now, as there is time to import asyncio while the launcher counts the PEs.
    import asyncio

    from .pes import HostPes

    try:
        with ulimits.naming_limits():
            asyncio.run(HostPes().run(sends_pulses=not is_launchers_host))
    except ConfigError as error:
        sys.exit(str(error))


def _read_introduction() -> Introduction:
    decoder = MessageDecoder()
    while data := os.read(0, 65536):
        for message in decoder.feed(data):
            assert isinstance(message, Introduction)
            return message
    sys.exit("The launcher's messages do not arrive. Standard input must be passed on to Python.")
