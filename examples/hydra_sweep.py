"""A sweep whose grid comes from Hydra, with one trial on each GPU at a time.

    python hydra_sweep.py 'learning_rates=[0.1,0.01]' 'momenta=[0,0.5]' steps=50

Needs hydra-core. With `--multirun steps=50,100`, Hydra repeats the sweep over the same workers.
"""

import itertools
import logging
from dataclasses import dataclass, field

import hydra
from hydra.core.config_store import ConfigStore

from charm_gpusched import context, pool

log = logging.getLogger(__name__)


@dataclass
class Sweep:
    learning_rates: list[float] = field(default_factory=lambda: [0.1, 0.01, 0.001])
    momenta: list[float] = field(default_factory=lambda: [0.0, 0.5])
    steps: int = 100


ConfigStore.instance().store("sweep", Sweep)


def train(config, learning_rate, momentum):
    weight, velocity = 5.0, 0.0
    for _ in range(config.steps):
        velocity = momentum * velocity + 2 * weight  # Gradient descent on weight**2.
        weight -= learning_rate * velocity
    loss, gpus = weight**2, context().gpu_ids
    # A task's records reach Hydra's handlers, and so the run's log file.
    log.info("rate %g, momentum %g: loss %.3g on GPUs %s", learning_rate, momentum, loss, gpus)
    return loss, learning_rate, momentum


@hydra.main(config_name="sweep", version_base=None)
def main(config):
    grid = itertools.product([config], config.learning_rates, config.momenta)
    log.info("best: loss %.3g with rate %g, momentum %g", *min(pool.starmap(train, grid)))


if __name__ == "__main__":
    main()
