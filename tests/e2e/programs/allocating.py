"""Holds an allocation as a launcher does, with only an srun in it, and prints the job's news.

Its arguments are salloc's options. It gives the job back when a file `release` appears, and fails
when a file `fail` appears or the srun ends.
"""

import json
import os
import signal
import subprocess
import sys
import time

from charm_gpusched.launch.slurm.salloc import allocated

# Like a worker that is busy, the step takes a moment to end.
STEP = "trap 'sleep 1; rm alive; exit' TERM; touch alive; while sleep 0.1 || :; do :; done"


def report(news):
    fields = {name: getattr(value, "value", value) for name, value in news._asdict().items()}
    print(json.dumps({"kind": type(news).__name__, "alive": os.path.exists("alive"), **fields}))


sys.stdout.reconfigure(line_buffering=True)
signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
with allocated(sys.argv[1:], report, float(os.environ.get("HOST_TIMEOUT", 60))):
    step = subprocess.Popen(["srun", "sh", "-c", STEP], stderr=subprocess.DEVNULL)
    while not os.path.exists("release"):
        if os.path.exists("fail") or step.poll() is not None:
            raise RuntimeError("The body has failed.")
        time.sleep(0.05)
