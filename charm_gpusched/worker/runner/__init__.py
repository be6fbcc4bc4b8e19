"""The code of the runner, the child process in which tasks run."""
