#!/bin/bash
# Several nodes: a worker for each GPU that the job gets. The nodes may differ, as with --gpus=3.
#   sbatch multi_node.sbatch app.py [args]
#SBATCH --job-name=app
#SBATCH --nodes=2
#SBATCH --gpus-per-node=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=5
#SBATCH --time=01:00:00
#SBATCH --no-kill

# The program and its arguments are this script's. Submit with its Python environment active.
[ $# -gt 0 ] || set -- app.py

export CHARM_GPUSCHED_REQUIRE_GPUS=true
# No srun before it: the command runs once, and reaches the other nodes itself.
exec charm-gpusched run "$@"
