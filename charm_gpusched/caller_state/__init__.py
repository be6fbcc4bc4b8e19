"""Carries the caller's globals, variables, settings and logging to the process of a task."""
