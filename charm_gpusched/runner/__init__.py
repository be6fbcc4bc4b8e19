"""The child process that runs tasks, the handle that supervises it, and serialisation."""
