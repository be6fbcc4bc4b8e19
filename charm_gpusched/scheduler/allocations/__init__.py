"""SLURM jobs that come and go. Each is an *allocation* here, since a job is a call to the pool."""
