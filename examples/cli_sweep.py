"""Sweep a training script that knows nothing of the pool, one run on each GPU at a time.

    charm-gpusched run cli_sweep.py [LEARNING_RATE ...]

Needs torch, for train.py.
"""

import json
import subprocess
import sys
from pathlib import Path

from charm4py import charm

from charm_gpusched import pool

SCRIPT = Path(__file__).with_name("train.py")


def run_script(learning_rate):
    # The script inherits CUDA_VISIBLE_DEVICES, so it sees this task's GPU and no other.
    command = [sys.executable, SCRIPT, "--learning-rate", learning_rate]
    output = subprocess.check_output(command, text=True)
    return json.loads(output.splitlines()[-1])


def main(args):
    rates = args[1:] or ["0.0001", "0.001", "0.01", "0.1"]
    results = pool.map(run_script, rates, timeout=600, return_exceptions=True)
    for rate, result in zip(rates, results, strict=True):
        if isinstance(result, Exception):
            print(f"learning rate {rate}: failed. {result}")
        else:
            print(f"learning rate {rate}: loss {result['loss']:.4f} on {result['device']}")
    charm.exit()


charm.start(main)
