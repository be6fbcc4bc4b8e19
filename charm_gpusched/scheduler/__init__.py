"""The scheduler, which decides everything and does no I/O: events go in, and commands come out.

A call to the pool is a *job*, each of its items is a *task*, and a *runner* is a process that runs
tasks on a GPU. A task goes this way:

1. `engine` gets `TasksSubmitted`, and `state.jobs` queues the task by the resources it asks for.
2. `placement.dispatch` picks the next queue, and `placement.fitting` finds it a free GPU.
3. `placement.starting` books that GPU for a warm or a new runner, which is sent `RunTasks`.
4. `policy.outcomes` gets `TasksFinished`, and the caller is sent `DeliverResults`. After a failure,
   `policy.retries` decides whether the task is queued again.

With `Pool(allocations=...)`, `allocations` also asks for SLURM jobs, which bring the hosts.
`messages` lists every event and command, and `state.states` every change of state.
"""
