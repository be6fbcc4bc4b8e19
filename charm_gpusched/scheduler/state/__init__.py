"""What the scheduler knows: jobs, tasks, runners, free resources and the health of GPUs."""
