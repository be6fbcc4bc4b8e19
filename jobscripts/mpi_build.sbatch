#!/bin/bash
# For Charm4py built from source on Charm++'s MPI layer, where srun starts the PEs itself.
# UNTRIED: it has not run with such a build. With Charm4py from PyPI, use multi_node.sbatch.
# Keep --ntasks-per-node at one more than --gpus-per-node.
#   sbatch mpi_build.sbatch app.py [args]
#SBATCH --job-name=app
#SBATCH --nodes=2
#SBATCH --gpus-per-node=2
#SBATCH --ntasks-per-node=3
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00

# The program and its arguments are this script's. Submit with its Python environment active.
[ $# -gt 0 ] || set -- app.py

export CHARM_GPUSCHED_REQUIRE_GPUS=true
export SLURM_OOM_KILL_STEP=0  # Or one task that runs out of memory could end all the others.
# srun uses the site's MPI plugin, or the one in SLURM_MPI_TYPE: see srun --mpi=list.
exec srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --cpu-bind=none python "$@"
