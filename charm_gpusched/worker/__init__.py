"""Runs the tasks that the scheduler gives to one worker.

A task normally runs in a *runner*, a child process (runner/) that a `RunnerHandle` supervises
(handle.py). Otherwise an `InProcessRunner` runs it (in_process.py). Either way a `TaskExecutor`
loads the function and calls it (execution.py).
"""
