"""An ensemble of random walks that survives being stopped: a rerun computes only what is missing.

    charm-gpusched run ensemble.py [MEMBERS]

Results are kept in ./ensemble-results. Ask for more members later, and the earlier ones are reused.
It runs on NumPy, or on CuPy where that is installed and there is a GPU.
"""

from importlib.util import find_spec

import numpy as np
from charm4py import charm

from charm_gpusched import Resources, context, pool


def array_library():
    if context().gpu_ids and find_spec("cupy"):
        import cupy

        return cupy
    return np


def diffusion_constant(member):
    seed, walkers = member
    xp, steps = array_library(), 100
    random = xp.random.default_rng(seed)
    positions = xp.zeros(walkers)
    for _ in range(steps):
        positions += random.standard_normal(walkers)
    print(f"simulated member {seed}")
    return float(xp.mean(positions**2)) / (2 * steps)


def needs(member):
    """Large members declare more, so fewer of them run at once where memory is short."""
    _, walkers = member
    return Resources(memory=200 * 2**20 + 3 * 8 * walkers)  # Python, and three float64 arrays.


def main(args):
    count = int(args[1]) if args[1:] else 24
    members = [(seed, 20_000 * 4 ** (seed % 3)) for seed in range(count)]
    estimates = pool.map(
        diffusion_constant, members, resources=needs, checkpoint="ensemble-results"
    )
    mean = np.average(estimates, weights=[walkers for _, walkers in members])
    print(f"diffusion constant {mean:.4f} from {count} members (in theory 0.5)")
    charm.exit()


charm.start(main)
