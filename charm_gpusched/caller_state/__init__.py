"""Gives a task what a plain call would have got: globals, surroundings and random numbers.

In the caller, carrying.py takes a snapshot for each call. In a runner, mirror.py applies it.
"""
