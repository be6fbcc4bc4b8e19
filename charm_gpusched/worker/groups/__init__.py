"""Joins the runners of a placement group, for torch.distributed, JAX and mpi4py."""
