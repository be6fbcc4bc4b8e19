"""One model trained by every GPU together, with mpi4py averaging the gradients.

    charm-gpusched run data_parallel.py

Needs torch, mpi4py and an MPI library: your cluster's, or `pip install mpich`.
"""

import torch
from charm4py import charm

from charm_gpusched import PlacementGroup, Resources, context, pool


def fit(learning_rate):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    comm = context().comm

    # Each rank draws its own shard of y = 2a - 3b + noise.
    torch.manual_seed(comm.rank)
    inputs = torch.randn(1000, 2, device=device)
    targets = 2 * inputs[:, 0] - 3 * inputs[:, 1] + torch.randn(1000, device=device) / 2

    weights = torch.zeros(2, device=device, requires_grad=True)
    for _ in range(50):
        loss = torch.nn.functional.mse_loss(inputs @ weights, targets)
        (gradient,) = torch.autograd.grad(loss, weights)
        total = comm.allreduce(gradient.cpu().numpy())  # Not every MPI can read a GPU's memory.
        with torch.no_grad():
            weights -= learning_rate * torch.tensor(total, device=device) / comm.size
    return context().host, context().gpu_ids, weights.tolist()


def main(args):
    every_worker = PlacementGroup([Resources()] * pool.size, mpi=True)
    ranks = pool.apply_async(fit, (0.1,), resources=every_worker).get()
    for rank, (host, gpus, (a, b)) in enumerate(ranks):
        print(f"rank {rank} on {host}, GPUs {gpus}: weights {a:.4f} {b:.4f}")
    charm.exit()


charm.start(main)
