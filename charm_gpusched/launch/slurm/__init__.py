"""Asks SLURM for an allocation, reads what it has granted, and starts processes in it."""
