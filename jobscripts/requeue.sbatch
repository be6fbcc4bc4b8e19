#!/bin/bash
# For work that outlasts the time limit. Shortly before it the job requeues itself, at most
# MAX_REQUEUES times. The program must resume: give its map calls checkpoint=DIRECTORY.
# --signal says how many seconds before. Keep that to a quarter of the limit, or less.
#   sbatch requeue.sbatch app.py [args]
#SBATCH --job-name=app
#SBATCH --nodes=2
#SBATCH --gpus-per-node=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=5
#SBATCH --time=01:00:00
#SBATCH --no-kill
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# The program and its arguments are this script's. Submit with its Python environment active.
[ $# -gt 0 ] || set -- app.py

MAX_REQUEUES=${MAX_REQUEUES:-10}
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
if [ "$requeues" -ge "$MAX_REQUEUES" ]; then
    echo "Not finished after $requeues requeues. Submit the job again to go on." >&2
    exit 1
fi
echo "The time limit is near: requeue $((requeues + 1)) of at most $MAX_REQUEUES."
# One element of a job array has the array's own id, which would requeue them all.
job=$SLURM_JOB_ID
[ "$job" != "${SLURM_ARRAY_JOB_ID:-}" ] || job+=_$SLURM_ARRAY_TASK_ID
scontrol requeue "$job"
