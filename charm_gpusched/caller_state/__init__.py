"""Gives tasks their caller's globals, directory, environment, library settings and logging.

In the caller, carrying.py takes a `Snapshot` for each call. In a runner, mirror.py applies it.
"""
