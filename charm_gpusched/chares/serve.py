"""The program that every PE runs in the plain form. It has no work but the pool's."""

import os

from charm4py import charm

from ..core.caller import Caller
from ..store.settings import configure
from . import plugin


def main() -> None:
    caller = Caller.decode(os.environ[Caller.VARIABLE])
    configure(**caller.settings)
    plugin.install(caller)
    type(charm).start(charm, lambda args: None)  # Past our own hook, which is for users' scripts.


if __name__ == "__main__":
    main()
