"""The program of every PE in the plain form. It has no work but the pool's."""

import os

from charm4py import charm

from ..launch.caller import Caller
from . import plugin


def main() -> None:
    plugin.install(Caller.decode(os.environ[Caller.VARIABLE]))
    type(charm).start(charm, lambda args: None)  # Past our own hook, which is for users' scripts.


if __name__ == "__main__":
    main()
