"""One trial on each GPU at a time. Start it with `charm-gpusched run quickstart.py`."""

from charm4py import charm

from charm_gpusched import context, pool


def train(learning_rate):
    weight = 5.0
    for _ in range(100):
        weight -= learning_rate * 2 * weight  # Gradient descent on weight**2.
    return weight**2, context().host, context().gpu_ids


def main(args):
    rates = [0.1, 0.03, 0.01, 0.003, 0.001]
    for rate, (loss, host, gpus) in zip(rates, pool.map(train, rates), strict=True):
        print(f"learning rate {rate}: loss {loss:.3g} on {host}, GPUs {gpus}")
    charm.exit()


charm.start(main)
