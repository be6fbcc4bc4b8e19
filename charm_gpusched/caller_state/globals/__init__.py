"""Carries the globals that a call can reach, with the attributes of its classes and functions.

In the caller, search.py finds them, groups.py pickles them and sending.py sends what is new.
In a runner, placing.py sets them, and loading.py unpickles each task's function and item.
"""
