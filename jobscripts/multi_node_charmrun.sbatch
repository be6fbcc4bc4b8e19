#!/bin/bash
# Several equal nodes, under plain charmrun. Submit from a directory that all of them share.
# charmrun splits arguments at spaces and takes those that start with +; multi_node.sbatch does not.
#   sbatch multi_node_charmrun.sbatch app.py [args]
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
export SLURM_OOM_KILL_STEP=0  # Or one task that runs out of memory could end all the others.
export NODES=$SLURM_JOB_NUM_NODES GPUS=${SLURM_GPUS_ON_NODE:?ask for GPUs with --gpus-per-node}

# charmrun writes a script that starts one PE, and passes its name here as $0.
start_pes() {
    trap 'rm -f "$0"' EXIT
    # A node's PEs share all that the job has there, whatever it, or a job around it, asked for.
    unset SLURM_{CPUS,TRES,GPUS}_PER_TASK SLURM_GPUS{,_PER_NODE} SLURM_{GPU,TRES}_BIND
    srun --ntasks=$(((GPUS + 1) * NODES)) --ntasks-per-node=$((GPUS + 1)) --gres=gpu:"$GPUS" \
        --mem=0 --overcommit --whole --cpu-bind=none --mpi=pmi2 --no-kill "$0"
}
export -f start_pes

# A PE for each GPU, and one more on each node. charmrun ends before srun does: cat waits for both.
set -o pipefail
charmrun +p$(((GPUS + 1) * NODES)) "$@" \
    ++mpiexec ++mpiexec-no-n ++remote-shell "bash -c start_pes" | cat
