"""Programs for the tests of launching."""

import json
import re

from .machines import Machines

# Every worker has a task at the same time, and says what CUDA gives it.
ALL_AT_ONCE = """
    import json, os, socket, time
    from pathlib import Path
    from charm4py import charm
    from charm_gpusched import pool
    from support import fake_cuda

    def meet(index, size, folder):
        (folder / str(index)).touch()
        while len(os.listdir(folder)) < size:
            time.sleep(0.02)
        return socket.gethostname(), *fake_cuda.visible_uuids()

    def main(args):
        folder = Path(f"meeting-{os.getpid()}")
        folder.mkdir()
        used = pool.starmap(meet, [(i, pool.size, folder) for i in range(pool.size)], chunksize=1)
        print("result", json.dumps(sorted(used)))
        charm.exit()

    charm.start(main)
"""

# Without the pool. Each PE evaluates the first argument.
ASK_EVERY_PE = """
    import json, os, socket, sys
    from charm4py import Chare, Group, charm

    class Witness(Chare):
        def answer(self, question):
            return eval(question)

    def main(args):
        print("result", json.dumps(Group(Witness).answer(args[1], ret=True).get()))
        charm.exit()

    charm.start(main)
"""

# Its tasks never end, and each has a child that has left their session and ignores SIGTERM.
ENDLESS = """
    import subprocess, time
    from charm4py import charm
    from charm_gpusched import pool

    def stay(_):
        subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 600"], start_new_session=True)
        print("working", flush=True)
        time.sleep(600)

    def main(args):
        pool.map(stay, range(pool.size), chunksize=1)

    charm.start(main)
"""


def result(output: str):
    """What a program printed as JSON after the word `result`."""
    match = re.search(r"^result (.*)", output, re.MULTILINE)
    assert match, output
    return json.loads(match[1])


def gpus(machines: Machines, **indices: list[int]) -> list[list[str]]:
    """What ALL_AT_ONCE gives on these GPUs of these hosts."""
    uuids = {host: [gpu.uuid for gpu in machines.driver.gpus(host)] for host in indices}
    return sorted([host, uuids[host][index]] for host in indices for index in indices[host])
