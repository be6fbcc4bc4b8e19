"""Works out and starts the right charmrun, on a workstation, over ssh or under SLURM."""
