"""Saves results as they arrive, so that a rerun computes only what is missing.

store.py is the entry for calls, and reading.py for other processes. docs/checkpoints.md describes
the files on disk.
"""
