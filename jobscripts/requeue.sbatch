#!/bin/bash
# For work that outlasts the time limit. Two minutes before it the job requeues itself, at most
# MAX_REQUEUES times. The program must resume: give its map calls checkpoint=DIRECTORY.
#   sbatch requeue.sbatch app.py [args]
#SBATCH --job-name=app
#SBATCH --nodes=2
#SBATCH --gpus-per-node=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=5
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --export=ALL,MAX_REQUEUES=10
#SBATCH --requeue
#SBATCH --open-mode=append

# The program and its arguments are this script's. Submit with its Python environment active.
[ $# -gt 0 ] || set -- app.py

export CHARM_GPUSCHED_REQUIRE_GPUS=true

# The shell acts on a signal only between commands or in wait, so the program runs behind it.
time_is_up=false
trap 'time_is_up=true' USR1
charm-gpusched run "$@" &
program=$!
wait "$program"
code=$?
$time_is_up || exit "$code"

kill -TERM "$program"
wait "$program" && exit 0  # It finished just in time.
requeues=${SLURM_RESTART_COUNT:-0}
if [ "$requeues" -ge "${MAX_REQUEUES:-10}" ]; then
    echo "Not finished after $requeues requeues. Submit the job again to go on." >&2
    exit 1
fi
echo "The time limit is near: requeue $((requeues + 1)) of at most ${MAX_REQUEUES:-10}."
scontrol requeue "$SLURM_JOB_ID"
