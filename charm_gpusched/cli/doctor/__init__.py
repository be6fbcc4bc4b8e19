"""The `doctor` command, which checks that a machine or a cluster can run the pool."""
