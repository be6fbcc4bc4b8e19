"""Writes and reads a run's folder: its status, events, logs and commands."""
