"""Carries all of the caller's state but its globals: its code, settings, variables and logging.

table.py lists the settings. The caller's end is reading.py, and the runner's following.py.
"""
