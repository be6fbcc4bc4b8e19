#!/bin/bash
# One node: a worker for each GPU that the job gets.
#   sbatch single_node.sbatch app.py [args]
#SBATCH --job-name=app
#SBATCH --nodes=1
#SBATCH --gpus-per-node=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=5
#SBATCH --time=01:00:00

# The program and its arguments are this script's. Submit with its Python environment active.
[ $# -gt 0 ] || set -- app.py

export CHARM_GPUSCHED_REQUIRE_GPUS=true
exec charm-gpusched run "$@"
